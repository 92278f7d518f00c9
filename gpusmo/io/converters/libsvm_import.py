"""The reader for the text model that LIBSVM's svm-train writes.

A header of `key values` lines ends with the line `SV`. Each later line is a support vector: its
coefficients, one fewer than there are classes, and then index:value pairs.
"""

import io
from codecs import BOM_UTF8
from dataclasses import dataclass
from math import comb
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gpusmo.estimators.base import Estimator
from gpusmo.estimators.classifiers import Classifier
from gpusmo.estimators.feature_padding import describe_index_base, enable_feature_padding
from gpusmo.estimators.parameters import check_parameters
from gpusmo.estimators.regressors import Regressor
from gpusmo.imports import load_module
from gpusmo.io.converters.imported_state import build_imported_state
from gpusmo.io.converters.libsvm_export import KERNEL_TYPES, SVM_TYPES
from gpusmo.io.model_file.container import ModelFormatError, make_corruption_error
from gpusmo.io.model_file.estimator_fields import ESTIMATOR_BY_SVM_TYPE
from gpusmo.io.readers.libsvm_text import MAX_FEATURE_INDEX
from gpusmo.kernels.formula import KERNELS
from gpusmo.model.model import Model

_HEADER_KEYS = {
    "svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv", "rho", "label",
    "nr_sv", "probA", "probB", "prob_density_marks",
}  # fmt: skip


@dataclass(frozen=True)
class ColumnOptions:
    """The properties of the training data that a LIBSVM model does not record."""

    feature_count: int | None = None
    zero_based: bool | None = None

    def __post_init__(self) -> None:
        count = self.feature_count
        if count is not None and not (isinstance(count, Integral) and count > 0):
            raise ValueError(f"n_features must be a positive integer; got {count!r}.")


DEFAULT_COLUMN_OPTIONS = ColumnOptions()


class LibsvmModel(NamedTuple):
    """An imported model, and how its file numbers the features."""

    estimator: Estimator  # fitted, and ready to predict
    index_base: int  # the index of the first feature: 0 or 1
    is_base_assumed: bool  # whether neither the file nor the options determine `index_base`
    labels: np.ndarray | None  # of a classifier, in the file's order
    laplace_scale: float | None  # of the residuals of a regression that was trained with `-b 1`


def is_libsvm_model(start: bytes) -> bool:
    """Return whether a file that begins with `start` is a LIBSVM model.

    LIBLINEAR's models count too, so that the reader can name them in its error.
    """
    return start.removeprefix(BOM_UTF8).lstrip().startswith((b"svm_type", b"solver_type"))


def read_libsvm_model(content: bytes, options: ColumnOptions) -> LibsvmModel:
    """Parse the `content` of a model file.

    Without `options.feature_count`, the estimator also accepts rows with more features than its
    support vectors use.
    """
    lines = [line for line in content.removeprefix(BOM_UTF8).splitlines() if line.strip()]
    header = _Header(lines)
    estimator = ESTIMATOR_BY_SVM_TYPE[header.parse_choice("svm_type", SVM_TYPES)]()
    kernel_class = KERNELS[header.parse_choice("kernel_type", KERNEL_TYPES)]
    kernel_parameters = {name: header.parse_scalar(name) for name in kernel_class.parameters}
    check_parameters(estimator.set_params(kernel=kernel_class.name, **kernel_parameters))

    vector_count = header.parse_scalar("total_sv")
    vector_lines = lines[header.line_count :]
    if len(vector_lines) != vector_count:
        raise make_corruption_error(
            f"it has {len(vector_lines):,} support vectors where total_sv says {vector_count:,}"
        )
    if not content.endswith((b"\n", b"\r")):
        raise make_corruption_error("its last line has no line break, as when a file is truncated")
    classes = sigmoids = None
    counts = np.array([vector_count])
    if isinstance(estimator, Classifier):
        classes, counts, sigmoids = _parse_classes(header, vector_count)
        estimator.set_params(probability=sigmoids is not None)
    dual_coef, entries = _parse_support_vectors(vector_lines, max(1, len(counts) - 1))

    if kernel_class.is_precomputed:
        index_base = 1
        is_base_assumed = False
        support = _parse_training_row_indices(entries)
        sample_count = feature_count = _resolve_feature_count(support, options)
        vectors = np.empty((0, 0))
    else:
        index_base = 0 if options.zero_based or (entries.indices == 0).any() else 1
        is_base_assumed = options.zero_based is None and index_base == 1 and entries.nnz > 0
        column_indices = entries.indices - index_base
        support = np.arange(vector_count)
        sample_count = vector_count
        feature_count = _resolve_feature_count(column_indices, options)
        if is_base_assumed and feature_count > (max_index := int(entries.indices.max())):
            raise ModelFormatError(describe_index_base(max_index, feature_count))
        vectors = sparse.csr_matrix(
            (entries.data, column_indices, entries.indptr), (vector_count, feature_count)
        )

    model = Model(
        kernel_class(**kernel_parameters),
        support=support,
        vectors=vectors,
        counts=counts,
        dual_coef=dual_coef,
        intercept=-header.parse_array("rho", max(1, comb(len(counts), 2))),
        accuracy=0.0,
        sigmoids=sigmoids,
    )
    estimator.n_features_in_ = feature_count
    estimator.set_fitted_state(
        build_imported_state(estimator, model, (sample_count, feature_count), classes)
    )
    if options.feature_count is None:
        enable_feature_padding(estimator, is_base_assumed)
    laplace_scale = None
    if isinstance(estimator, Regressor) and "probA" in header.values:
        laplace_scale = header.parse_array("probA", 1).item()
    return LibsvmModel(estimator, index_base, is_base_assumed, classes, laplace_scale)


class _Header:
    """The `key values` lines of a model, up to and including the line `SV`."""

    def __init__(self, lines: list[bytes]) -> None:
        self.values: dict[str, list[str]] = {}
        for index, line in enumerate(lines):
            key, *values = (token.decode("ascii", "replace") for token in line.split())
            if key == "SV":
                self.line_count = index + 1
                return
            if key == "solver_type":
                raise ModelFormatError(
                    "is a LIBLINEAR model. gpusmo reads only its own and LIBSVM's."
                )
            if key not in _HEADER_KEYS:
                raise ModelFormatError(
                    f"has the field {key[:40]!r}, which LIBSVM's models do not have."
                )
            self.values[key] = values
        raise make_corruption_error("it ends before the line 'SV'")

    def parse_choice(self, key: str, libsvm_names: dict[str, str]) -> str:
        """Return gpusmo's name for the value of `key`. `libsvm_names` maps those to LIBSVM's."""
        value = " ".join(self.values.get(key, []))
        for name, libsvm_name in libsvm_names.items():
            if value == libsvm_name:
                return name
        supported = ", ".join(libsvm_names.values())
        raise ModelFormatError(f"has the {key} {value[:40]!r}, and gpusmo reads only {supported}.")

    def parse_array(self, key: str, length: int, dtype: type = np.float64) -> np.ndarray:
        """Return the values of `key`, which must be `length` finite numbers."""
        try:
            values: np.ndarray = np.array(self.values[key], dtype)
            if len(values) == length and np.isfinite(values).all():
                return values
        except (KeyError, ValueError, OverflowError):
            pass
        raise make_corruption_error(f"it needs a line {key!r} with {length:,} number(s)")

    def parse_scalar(self, key: str) -> Any:
        """Return the single value of `key`, as a Python float or int."""
        dtype = np.float64 if key in ("gamma", "coef0") else np.int32
        return self.parse_array(key, 1, dtype).item()


def _parse_classes(
    header: _Header, vector_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the labels, the support vector count of each class, and the sigmoids, if any."""
    class_count = header.parse_scalar("nr_class")
    if class_count < 2:
        raise ModelFormatError("is a classifier with only one class. Train it on at least two.")
    labels = header.parse_array("label", class_count, np.int32)
    counts = header.parse_array("nr_sv", class_count, np.int32)
    if len(set(labels.tolist())) < class_count:
        raise make_corruption_error("a label is repeated")
    if counts.min() < 0 or counts.sum() != vector_count:
        raise make_corruption_error("nr_sv does not add up to total_sv")
    sigmoids = None
    if header.values.keys() & {"probA", "probB"}:
        pair_count = comb(class_count, 2)
        sigmoids = np.stack([header.parse_array(key, pair_count) for key in ("probA", "probB")])
    return labels.astype(np.int64), counts, sigmoids


def _parse_support_vectors(
    lines: list[bytes], coef_count: int
) -> tuple[np.ndarray, sparse.csr_matrix]:
    """Return the `coef_count` rows of coefficients, and the vectors with the file's own indices."""
    split_lines = [line.split(None, coef_count) for line in lines]
    # With only its first coefficient, a line has the syntax of a data file's label and features.
    data_text = b"\n".join(b" ".join([parts[0], *parts[coef_count:]]) for parts in split_lines)
    try:
        dual_coef = np.array([parts[:coef_count] for parts in split_lines], np.float64)
        dual_coef = dual_coef.reshape(len(lines), coef_count)
        load_svmlight_file = load_module("sklearn.datasets").load_svmlight_file
        entries = load_svmlight_file(io.BytesIO(data_text), zero_based=True)[0]
    except (ValueError, OverflowError) as error:
        raise make_corruption_error(
            f"a support vector is not {coef_count} coefficient(s) and then index:value pairs "
            f"({str(error).rstrip('.')[:100]})"
        ) from error
    if not (np.isfinite(dual_coef).all() and np.isfinite(entries.data).all()):
        raise make_corruption_error("a support vector has a value that is NaN or infinite")
    return np.ascontiguousarray(dual_coef.T), entries


def _parse_training_row_indices(entries: sparse.csr_matrix) -> np.ndarray:
    """Return the zero-based row indices of a precomputed kernel's vectors, each `0:ROW` from 1."""
    rows = entries[:, [0]].toarray().ravel()
    if not ((rows >= 1) & (rows <= MAX_FEATURE_INDEX) & (rows % 1 == 0)).all():
        raise make_corruption_error("its kernel is precomputed, and a support vector is not 0:ROW")
    return rows.astype(np.int64) - 1


def _resolve_feature_count(column_indices: np.ndarray, options: ColumnOptions) -> int:
    """Return `options.feature_count`, or else the fewest features that cover `column_indices`."""
    min_count = int(column_indices.max(initial=0)) + 1
    if min_count > MAX_FEATURE_INDEX + 1:
        raise ModelFormatError(f"has an index over the limit of {MAX_FEATURE_INDEX:,}.")
    if options.feature_count is None:
        return min_count
    if options.feature_count < min_count:
        raise ModelFormatError(
            f"uses {min_count:,} features, so it cannot have {options.feature_count:,}."
        )
    return int(options.feature_count)
