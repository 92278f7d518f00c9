"""Resolves `--scale auto`, and warns if unscaled data has one dominant column."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn.base import clone
from sklearn.utils import gen_batches

from gpusmo.cli.console import print_note
from gpusmo.cli.options import Scaling
from gpusmo.cli.preprocessing import Features, get_numeric_features, needs_encoding, take_rows
from gpusmo.io.encoding import MIN_PIXEL_COLUMN_COUNT
from gpusmo.io.readers.cell_parsing import quote_cell
from gpusmo.io.readers.dataset import Dataset
from gpusmo.io.readers.formats import is_builtin_dataset

_DOMINANT_VARIANCE_FRACTION = 0.99
_SAMPLE_ROW_COUNT = 5000
_MAX_PIXEL_LEVEL_COUNT = 256
_LEVEL_BATCH_ROW_COUNT = 1000  # most tables have too many levels within their first batch
_NONNEGATIVE_KERNELS = ("chi2", "minmax", "tanimoto")


class ScalingChoice(NamedTuple):
    scaling: Scaling  # never AUTO
    reason: str


def select_scaling(train: Dataset, requested: Scaling, kernel: str) -> ScalingChoice:
    """Return the scaling for `train` and `kernel`, where `requested` is the value of `--scale`."""
    if requested != Scaling.AUTO:
        return ScalingChoice(requested, "as given")
    if is_builtin_dataset(train.source):
        return ScalingChoice(Scaling.UNIT, "a named set")
    if train.schema.encoder is None:
        return ScalingChoice(Scaling.NONE, "the data is not a table")
    if kernel in _NONNEGATIVE_KERNELS:
        return ScalingChoice(Scaling.NONE, f"the {kernel} kernel needs non-negative values")
    if _is_pixel_table(train.X):
        return ScalingChoice(Scaling.NONE, "the columns have one range and few levels, like pixels")
    return ScalingChoice(Scaling.STANDARD, "a table")


def describe_scaling(train: Dataset, choice: ScalingChoice) -> None:
    print_note(f"Scaling: {choice.scaling} ({choice.reason})")
    if choice.scaling in (Scaling.NONE, Scaling.UNIT):
        _warn_if_column_dominates(train)


def _is_pixel_table(X: Features) -> bool:
    """Return whether `X` has many columns and few levels, and most columns span half its range."""
    if isinstance(X, pa.Table) or X.shape[1] < MIN_PIXEL_COLUMN_COUNT:
        return False
    if X.dtype != np.uint8:
        levels = np.empty(0)
        for rows in gen_batches(len(X), _LEVEL_BATCH_ROW_COUNT):
            levels = np.union1d(levels, pc.unique(X[rows].ravel()))
            if np.isfinite(levels).sum() > _MAX_PIXEL_LEVEL_COUNT:
                return False
    minima = np.fmin.reduce(X).astype(float)
    maxima = np.fmax.reduce(X).astype(float)
    is_varying = maxima > minima
    if not is_varying.any():
        return False
    total_range = maxima[is_varying].max() - minima[is_varying].min()
    return bool(2 * np.median(maxima[is_varying] - minima[is_varying]) > total_range)


def _warn_if_column_dominates(train: Dataset) -> None:
    sample = _sample_numeric_features(train)
    features = get_numeric_features(train)
    with np.errstate(over="ignore", invalid="ignore"):
        if sparse.issparse(sample):
            # Only the columns that occur: the matrix may have billions of empty ones.
            column_indices, inverse = np.unique(sample.indices, return_inverse=True)
            means = np.bincount(inverse, sample.data) / sample.shape[0]
            variances = np.bincount(inverse, sample.data**2) / sample.shape[0] - means**2
            features = (column_indices + train.schema.index_base).tolist()
        else:
            variances = sample.var(axis=0)
        has_dominant_column = (
            np.count_nonzero(variances) >= 2
            and variances.max() > _DOMINANT_VARIANCE_FRACTION * variances.sum()
        )
    if has_dominant_column and features:
        warnings.warn(
            f"Feature {quote_cell(features[variances.argmax()])} holds nearly all the variance, so "
            "the others have little effect. If it is an ID, --ignore it; otherwise use "
            "--scale standard.",
            stacklevel=2,
        )


def _sample_numeric_features(train: Dataset) -> Any:
    """Return evenly spaced rows of the numeric features of `train`, with missing values imputed."""
    row_count = train.X.shape[0]
    sample = take_rows(train.X, np.arange(0, row_count, max(1, row_count // _SAMPLE_ROW_COUNT)))
    if needs_encoding(sample):
        numeric_count = len(get_numeric_features(train))
        sample = clone(train.schema.encoder).fit_transform(sample)[:, :numeric_count]
    return sample.astype(np.float64)
