"""gpusmo svm-train"""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import typer
from sklearn.base import is_classifier, is_regressor

from gpusmo.cli.console import is_progress_enabled
from gpusmo.cli.libsvm.arguments import (
    WEIGHT_OPTION,
    Arguments,
    parse_arguments,
    use_libsvm_exit_status,
)
from gpusmo.cli.libsvm.data import TrainingData, read_training_data
from gpusmo.cli.libsvm.held_out import estimate_laplace_scale, predict_held_out
from gpusmo.cli.libsvm.scores import format_regression_scores
from gpusmo.cli.libsvm.training_log import format_training_log
from gpusmo.cli.output_paths import check_output_path
from gpusmo.estimators.parameters import check_parameter
from gpusmo.io.atomic_write import atomic_write
from gpusmo.io.converters.libsvm_export import format_libsvm_model
from gpusmo.io.model_file.estimator_fields import ESTIMATOR_BY_SVM_TYPE

_SVM_TYPES = ("c-svc", "nu-svc", "one-class", "svr", "nu-svr")  # by the value of -s
_KERNELS = ("linear", "poly", "rbf", "sigmoid", "precomputed")  # by the value of -t
_PARAMETER_BY_OPTION = {
    "-d": "degree",
    "-g": "gamma",
    "-r": "coef0",
    "-c": "C",
    "-n": "nu",
    "-p": "epsilon",
    "-e": "tol",
}
_OPTIONS = (*_PARAMETER_BY_OPTION, "-s", "-t", "-m", "-h", "-v", WEIGHT_OPTION)


def train_libsvm_model(context: typer.Context) -> None:
    """Train as LIBSVM's svm-train does, on unscaled LIBSVM text.

    MODEL_FILE defaults to the name of TRAINING_FILE plus .model, in the current directory.

    \b
    -s TYPE      0 C-SVC (default), 1 nu-SVC, 2 one-class, 3 epsilon-SVR, 4 nu-SVR
    -t KERNEL    0 linear, 1 polynomial, 2 RBF (default), 3 sigmoid, 4 precomputed
    -d DEGREE    Default: 3
    -g GAMMA     Default: 1 / the largest feature index
    -r COEF0     Default: 0
    -c COST      For types 0, 3 and 4. Default: 1
    -n NU        For types 1, 2 and 4. Default: 0.5
    -p EPSILON   For type 3. Default: 0.1
    -e TOL       The largest KKT gap. Default: 0.001
    -b 0|1       Fit probabilities; not for type 2. Default: 0
    -wN WEIGHT   Multiply the cost of the label N, for type 0
    -v FOLDS     Print a cross-validation score, and write no model
    -q           Print nothing but that score, warnings and errors
    -m MB        No effect: the cache follows the free memory
    -h 0|1       No effect
    --device DEVICE, --threads N, --encoding NAME, --debug
                 As for gpusmo train
    """
    with use_libsvm_exit_status(context):
        arguments = parse_arguments(context, _OPTIONS, path_counts=(1, 2))
        svm_type = arguments.get_choice("-s", _SVM_TYPES, default_index=0)
        estimator = _create_estimator(svm_type, arguments)
        fold_count = arguments.get_integer("-v", minimum=2)
        data_path, *model_paths = arguments.paths
        model_path = model_paths[0] if model_paths else f"{Path(data_path).name}.model"
        if fold_count is None:
            check_output_path(model_path, [data_path], replaceable_formats=("LIBSVM",))
        data = read_training_data(
            data_path,
            arguments.encoding,
            has_classes=is_classifier(estimator),
            is_precomputed=estimator.kernel == "precomputed",
        )
        if estimator.gamma == 0:
            estimator.set_params(gamma=1 / max(1, data.X.shape[1] - 1))  # column 0 does not count
        if svm_type == "c-svc":
            estimator.set_params(class_weight=_index_class_weights(arguments, data))

        if fold_count is not None:
            _print_cross_validation_score(estimator, data, fold_count)
            return
        laplace_scale = None
        if arguments.has_probabilities and is_regressor(estimator):
            laplace_scale = estimate_laplace_scale(estimator, data)
        estimator.fit(data.X, data.y)
        _write_model(model_path, svm_type, estimator, data, laplace_scale)
        if not arguments.is_quiet:
            print(*format_training_log(svm_type, estimator, data), sep="\n")


def _create_estimator(svm_type: str, arguments: Arguments) -> Any:
    """Return an estimator with valid parameters. As in LIBSVM, gamma=0 means the default."""
    estimator = ESTIMATOR_BY_SVM_TYPE[svm_type]().set_params(
        kernel=arguments.get_choice("-t", _KERNELS, default_index=2),
        gamma=0,
        shrinking=arguments.get_choice("-h", (False, True), default_index=1),
        verbose=is_progress_enabled(),
        **arguments.get_device_parameters(),
    )
    if "-m" in arguments.values:
        check_parameter("svm-train (-m)", "cache_size", arguments.get_number("-m"))
    for option, name in _PARAMETER_BY_OPTION.items():
        if option in arguments.values:
            value = arguments.get_number(option)
            if hasattr(estimator, name):  # LIBSVM ignores the options of other types
                check_parameter(f"svm-train ({option})", name, value)
                estimator.set_params(**{name: value})
    if is_classifier(estimator):
        estimator.set_params(probability=arguments.has_probabilities, random_state=0)
    elif arguments.has_probabilities and svm_type == "one-class":
        raise ValueError("-b 1 is not supported for a one-class SVM (-s 2). Drop it.")
    return estimator


def _index_class_weights(arguments: Arguments, data: TrainingData) -> dict[int, float]:
    """Return the weights of `-wN` by class index, and warn of labels that `data` lacks."""
    labels = data.labels or []
    for label in sorted(arguments.class_weights.keys() - set(labels)):
        warnings.warn(f"-w{label} has no effect, since no row has that label.", stacklevel=1)
    return {index: arguments.class_weights.get(label, 1) for index, label in enumerate(labels)}


def _print_cross_validation_score(estimator: Any, data: TrainingData, fold_count: int) -> None:
    if fold_count > len(data.y):
        warnings.warn(
            f"-v {fold_count} exceeds the {len(data.y):,} rows, so each row is one fold.",
            stacklevel=1,
        )
    y_pred = predict_held_out(estimator, data, fold_count)
    if is_regressor(estimator):
        for score in format_regression_scores(data.y, y_pred):
            print(f"Cross Validation {score}")
    else:
        print(f"Cross Validation Accuracy = {100 * np.mean(y_pred == data.y):g}%")


def _write_model(
    path: str, svm_type: str, estimator: Any, data: TrainingData, laplace_scale: float | None
) -> None:
    model = estimator.get_fitted_state().model
    if data.serial_numbers is not None:
        model = replace(model, support=data.serial_numbers[model.support] - 1)
    lines = format_libsvm_model(
        svm_type, model, estimator.tol, data.labels, index_base=0, laplace_scale=laplace_scale
    )
    with atomic_write(path) as file:
        file.writelines(line.encode() for line in lines)
