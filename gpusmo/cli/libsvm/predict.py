"""gpusmo svm-predict"""

from pathlib import Path
from typing import Any

import numpy as np
import typer
from scipy import sparse
from sklearn.base import is_regressor

from gpusmo.cli.libsvm.arguments import parse_arguments, use_libsvm_exit_status
from gpusmo.cli.libsvm.data import read_data_file
from gpusmo.cli.libsvm.scores import format_regression_scores
from gpusmo.cli.output_paths import check_output_path
from gpusmo.io.atomic_write import atomic_write
from gpusmo.io.converters.libsvm_import import (
    ColumnOptions,
    LibsvmModel,
    is_libsvm_model,
    read_libsvm_model,
)
from gpusmo.io.model_file.serializer import add_path_to_errors


def predict_libsvm_file(context: typer.Context) -> None:
    """Predict as LIBSVM's svm-predict does, with a model in LIBSVM's format.

    \b
    -b 0|1       Write probabilities, and predict the likeliest class. Default: 0
    -q           Print no score
    --device DEVICE, --threads N, --encoding NAME, --debug
                 As for gpusmo predict
    """
    with use_libsvm_exit_status(context):
        arguments = parse_arguments(context, options=(), path_counts=(3,))
        data_path, model_path, output_path = arguments.paths
        check_output_path(output_path, [data_path, model_path])
        model = _read_model(model_path)
        estimator = model.estimator.set_params(**arguments.get_device_parameters())
        log_lines = _describe_probabilities(model, model_path, arguments.has_probabilities)
        X, y_true = read_data_file(data_path, arguments.encoding)
        if estimator.kernel == "precomputed":
            X = _select_kernel_values(X, estimator.n_features_in_, data_path)

        if arguments.has_probabilities and model.labels is not None:
            y_pred, lines = _predict_probabilities(estimator, model.labels, X)
        else:
            y_pred = estimator.predict(X)
            lines = [f"{value:.17g}" for value in y_pred.tolist()]
        with atomic_write(output_path) as file:
            file.writelines(f"{line}\n".encode() for line in lines)
        if not arguments.is_quiet:
            print(*log_lines, *_format_scores(estimator, y_true, y_pred), sep="\n")


def _read_model(path: str) -> LibsvmModel:
    content = Path(path).read_bytes()
    if not is_libsvm_model(content):
        raise ValueError(
            f"{path} is not a model in LIBSVM's format. For a model of gpusmo train, use "
            "gpusmo predict."
        )
    with add_path_to_errors(path):
        return read_libsvm_model(content, ColumnOptions(zero_based=True))


def _describe_probabilities(model: LibsvmModel, path: str, is_requested: bool) -> list[str]:
    """Return the lines that precede the score, or raise if `model` lacks what `-b 1` needs."""
    is_available = hasattr(model.estimator, "predict_proba") or model.laplace_scale is not None
    if not is_requested:
        note = "Model supports probability estimates, but disabled in prediction."
        return [note] if is_available else []
    if model.labels is None and not is_regressor(model.estimator):
        raise ValueError("-b 1 is not supported for a one-class SVM. Drop it.")
    if not is_available:
        raise ValueError(f"{path} has no probabilities. Train it with -b 1, or drop -b 1 here.")
    if model.laplace_scale is None:
        return []
    return [
        "Prob. model for test data: target value = predicted value + z,",
        f"z: Laplace distribution e^(-|z|/sigma)/(2sigma),sigma={model.laplace_scale:g}",
    ]


def _select_kernel_values(X: sparse.csr_matrix, value_count: int, path: str) -> np.ndarray:
    """Return the first `value_count` kernel values of each row, which start at index 1."""
    if X.shape[1] <= value_count:
        raise ValueError(
            f"The model needs precomputed kernel values up to index {value_count:,}, and the last "
            f"index in {path} is {X.shape[1] - 1:,}."
        )
    return X[:, 1 : value_count + 1].toarray()


def _predict_probabilities(
    estimator: Any, labels: np.ndarray, X: Any
) -> tuple[np.ndarray, list[str]]:
    """Return each row's likeliest label, and the output's lines, with columns as in `labels`."""
    probabilities = estimator.predict_proba(X)[:, np.searchsorted(estimator.classes_, labels)]
    y_pred = labels[probabilities.argmax(axis=1)]
    lines = [" ".join(["labels", *map(str, labels)])]
    for label, row in zip(y_pred.tolist(), probabilities.tolist(), strict=True):
        lines.append(" ".join([str(label), *(f"{value:g}" for value in row)]))
    return y_pred, lines


def _format_scores(estimator: Any, y_true: np.ndarray, y_pred: np.ndarray) -> list[str]:
    if is_regressor(estimator):
        return [f"{score} (regression)" for score in format_regression_scores(y_true, y_pred)]
    correct_count = np.count_nonzero(y_pred == y_true)
    percentage = 100 * correct_count / len(y_true)
    return [f"Accuracy = {percentage:g}% ({correct_count}/{len(y_true)}) (classification)"]
