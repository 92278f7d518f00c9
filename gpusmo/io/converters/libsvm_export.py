"""Writes a model in the text formats that LIBSVM's svm-predict and svm-scale read."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from gpusmo.io.scaling import FeatureScaler
from gpusmo.model.class_order import get_tie_break_order, reorder_classes
from gpusmo.model.linear_export import collapse_if_ill_conditioned
from gpusmo.model.model import Model, list_class_pairs

# LIBSVM's names, by gpusmo's.
SVM_TYPES = {
    "c-svc": "c_svc",
    "nu-svc": "nu_svc",
    "svr": "epsilon_svr",
    "nu-svr": "nu_svr",
    "one-class": "one_class",
}
KERNEL_TYPES = {
    "poly": "polynomial",
    "linear": "linear",
    "rbf": "rbf",
    "sigmoid": "sigmoid",
    "precomputed": "precomputed",
}
_MAX_LABEL = 2**31 - 1  # LIBSVM stores labels in a C int


def get_libsvm_labels(classes: np.ndarray) -> list[int]:
    """Return LIBSVM's label for each of the `classes`: its integer value, or else its index."""
    return parse_integer_labels(classes) or list(range(len(classes)))


def parse_integer_labels(classes: Iterable[Any]) -> list[int] | None:
    """Return the `classes` as distinct C ints, or None if they do not all convert to such."""
    try:
        values = [float(label) for label in classes]
    except (TypeError, ValueError):
        return None
    if len(set(values)) < len(values):
        return None
    if not all(value.is_integer() and abs(value) <= _MAX_LABEL for value in values):
        return None
    return [int(value) for value in values]


def format_libsvm_model(
    svm_type: str,
    model: Model,
    tol: float,
    labels: list[int] | None,
    index_base: int,
    laplace_scale: float | None = None,
) -> Iterator[str]:
    """Return the lines of the model file.

    `labels` has an integer for each class, and `index_base` is the index of the first feature.
    `laplace_scale` describes a regression's residuals, for `svm-predict -b 1`.
    """
    kernel = model.kernel
    if kernel.name not in KERNEL_TYPES:
        raise ValueError(
            f"LIBSVM has no {kernel.name} kernel, so this model cannot be exported. "
            f"It has {', '.join(sorted(KERNEL_TYPES))}."
        )
    if labels is not None:
        class_indices = _select_exported_classes(model)
        model = reorder_classes(model, class_indices)
        labels = [labels[index] for index in class_indices]
    model = collapse_if_ill_conditioned(model, tol)

    header = [f"svm_type {SVM_TYPES[svm_type]}\n", f"kernel_type {KERNEL_TYPES[kernel.name]}\n"]
    header += [_format_line(name, [getattr(kernel, name)]) for name in kernel.parameters]
    header.append(_format_line("nr_class", [max(2, len(model.counts))]))
    header.append(_format_line("total_sv", [len(model.support)]))
    header.append(_format_line("rho", -model.intercept))
    if laplace_scale is not None:
        header.append(_format_line("probA", [laplace_scale]))
    if labels is not None:
        header.append(_format_line("label", labels))
        if model.sigmoids is not None:
            header += map(_format_line, ("probA", "probB"), model.sigmoids)
        header.append(_format_line("nr_sv", model.counts))

    vectors: Iterable[Iterable[str]]
    if kernel.is_precomputed:
        vectors = ([f"0:{row + 1}"] for row in model.support.tolist())
    else:
        vectors = _format_vectors(model.vectors, index_base)
    body = (
        " ".join([*map(repr, coefficients.tolist()), *pairs]) + "\n"
        for coefficients, pairs in zip(model.dual_coef.T, vectors, strict=True)
    )
    return chain(header, ["SV\n"], body)


def format_range_file(scaler: Any, feature_count: int, index_base: int) -> Iterator[str]:
    """Yield the lines of the file with which `svm-scale -r` scales as `scaler` does.

    svm-scale maps each feature's (low, high) linearly to (-1, 1), and drops it if they are equal.
    """
    if getattr(scaler, "clip", False):
        raise ValueError("This model's scaler clips, and svm-scale cannot. Fit with clip=False.")
    center, spread = get_center_and_spread(scaler, feature_count)
    spread = np.where(np.isinf(spread), 0, spread)
    yield "x\n-1 1\n"
    ranges = zip((center - spread).tolist(), (center + spread).tolist(), strict=True)
    for index, (low, high) in enumerate(ranges, index_base):
        yield f"{index} {low!r} {high!r}\n"


def get_center_and_spread(scaler: Any, feature_count: int) -> np.ndarray:
    """Return the two rows for which `scaler` maps x to (x - center) / spread."""
    result = np.empty((2, feature_count))
    if isinstance(scaler, StandardScaler):
        result[0] = scaler.mean_ if scaler.with_mean else 0
        result[1] = scaler.scale_ if scaler.with_std else 1
    elif isinstance(scaler, MinMaxScaler):
        scale = scaler.scale_.astype(np.float64)
        result[0], result[1] = -scaler.min_ / scale, 1 / scale
    elif isinstance(scaler, FeatureScaler):
        result[0], result[1] = scaler.center_, scaler.spread_
    else:  # MaxAbsScaler
        result[0], result[1] = 0, scaler.scale_
    return result


def _format_line(key: str, values: ArrayLike) -> str:
    return " ".join([key, *map(repr, np.asarray(values).tolist())]) + "\n"


def _format_vectors(vectors: Any, index_base: int) -> Iterator[Iterable[str]]:
    """Yield each support vector's index:value pairs, in the shortest form that round-trips."""
    vectors = sparse.csr_matrix(vectors, dtype=np.float64)
    for start, stop in pairwise(vectors.indptr):
        indices = vectors.indices[start:stop] + index_base
        yield map("{}:{!r}".format, indices.tolist(), vectors.data[start:stop].tolist())


def _select_exported_classes(model: Model) -> np.ndarray:
    """Return the indices of the classes to write, in their order.

    LIBSVM gives a tied vote to the first class, and probability 0 only to a class that it lacks.
    """
    order = get_tie_break_order(model)
    is_exported = model.counts > 0
    if is_exported.sum() < 2:
        return order
    first, second = list_class_pairs(len(is_exported)).T
    # A fit that was stopped early can leave a class that has no vectors and yet wins votes.
    winners = np.where(model.intercept > 0, first, second)
    is_exported[winners[is_exported[first] != is_exported[second]]] = True
    return order[is_exported[order]]
