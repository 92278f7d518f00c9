"""The data of each fold after the transformers of a pipeline, which are fitted within the fold."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import _safe_indexing as take_rows  # public, in spite of its name
from sklearn.utils import check_array, get_tags

from gpusmo.devices import to_numpy
from gpusmo.estimators.cross_val.chunks import FoldChunk
from gpusmo.estimators.cross_val.job import CrossValidationJob
from gpusmo.estimators.cross_val.splits import PermutedFold
from gpusmo.estimators.search.candidates import group_by_key
from gpusmo.estimators.search.folds import preprocess_folds
from gpusmo.estimators.validation import check_rows
from gpusmo.training.folds.fold_solver import FoldData

# The transformers of these packages read y only if their tags say that they require it.
_UNSUPERVISED_PACKAGES = "sklearn.preprocessing.", "sklearn.decomposition.", "sklearn.impute."


def is_unsupervised(step: Any) -> bool:
    """Return whether the transformer `step` is known to ignore y."""
    if step is None or isinstance(step, str):
        return True
    if type(step) is Pipeline:
        return all(is_unsupervised(nested) for _, nested in step.steps)
    if type(step) is ColumnTransformer:
        nested_steps = [step.remainder, *(nested for _, nested, _ in step.transformers)]
        return all(map(is_unsupervised, nested_steps))
    is_known = type(step).__module__.startswith(_UNSUPERVISED_PACKAGES)
    return is_known and not get_tags(step).target_tags.required


def generate_fold_data(job: CrossValidationJob, chunk: FoldChunk) -> Iterator[FoldData]:
    """Yield the transformed rows for the regular folds of `chunk`.

    Permutations with the same split share the result of unsupervised transformers. A fold is left
    out if a row is in it twice, or if its transformers fail; its ordinary fit then reports why.
    """
    fold_indices = np.flatnonzero(chunk.is_regular).tolist()
    groups = [[index] for index in fold_indices]
    if is_unsupervised(job.preprocessor):
        groups = group_by_key(fold_indices, lambda index: _make_split_key(chunk.folds[index]))
    standardizable_rows = _get_standardizable_rows(job)
    for group in groups:
        fold = chunk.folds[group[0]]
        if standardizable_rows is not None:
            transform = partial(standardize_rows, train_indices=fold.train_indices)
            yield FoldData(standardizable_rows, np.array(group), transform)
            continue
        if np.bincount(np.concatenate([fold.train_indices, fold.test_indices])).max() > 1:
            continue
        try:
            data = _transform_rows(job, fold)
        except Exception:
            continue
        yield FoldData(data, np.array(group))


def standardize_rows(X: np.ndarray, train_indices: np.ndarray) -> np.ndarray:
    """Return `StandardScaler().fit(X[train_indices]).transform(X)` for a finite `X`.

    It is the most common step, and its validation takes ten times as long as solving a small fold.
    """
    fractions = np.bincount(train_indices, minlength=len(X)) / len(train_indices)
    means = fractions @ X
    deviations = X - means
    variances = np.einsum("i,ij,ij->j", fractions, deviations, deviations)
    # As in scikit-learn, a column is constant if its variance is within the error of its mean.
    is_constant = variances <= (len(train_indices) * np.finfo(np.float64).eps * means) ** 2
    deviations /= np.where(is_constant, 1.0, np.sqrt(variances))
    return deviations


def _get_standardizable_rows(job: CrossValidationJob) -> np.ndarray | None:
    """Return the job's rows in float64 if `standardize_rows` can replace its preprocessor."""
    assert job.preprocessor is not None
    scaler = job.preprocessor[0]
    is_standard = type(scaler) is StandardScaler and scaler.with_mean and scaler.with_std
    if not is_standard or len(job.preprocessor) > 1:
        return None
    try:
        return check_array(to_numpy(job.X), dtype=np.float64, order="C")
    except (ValueError, TypeError):
        return None


def _make_split_key(fold: PermutedFold) -> tuple[bytes, bytes]:
    return fold.train_indices.tobytes(), fold.test_indices.tobytes()


def _transform_rows(job: CrossValidationJob, fold: PermutedFold) -> Any:
    """Return a transformed row for every row of the job. Those outside `fold` are placeholders."""
    y = take_rows(job.y, fold.permutation)
    split = fold.train_indices, fold.test_indices
    ((X, row_indices, _),) = preprocess_folds(job.preprocessor, job.X, y, [split])
    X = check_rows(clone(job.estimator), X, reset=True)
    if len(row_indices) == job.row_count:
        return X
    return X[np.searchsorted(row_indices[:-1], np.arange(job.row_count))]
