"""The folds of a search, and their data after preprocessing."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing as take_rows  # public, in spite of its name

from gpusmo.devices import is_on_gpu, to_numpy, unwrap_array
from gpusmo.estimators.parameters import ParameterError
from gpusmo.estimators.search.candidates import PREPROCESSOR
from gpusmo.training.distributed.dask_arrays import is_dask_matrix

Split = tuple[np.ndarray, np.ndarray]  # the indices of the training rows and of the test rows


class CachedPreprocessor(FrozenEstimator):
    """A fitted preprocessor with its fold's transformed test rows, which all candidates reuse.

    A scorer passes only a matrix to its estimator, so `X_test` is recognised by identity.
    """

    def __init__(self, estimator: Any, X_test: Any, X_test_transformed: Any) -> None:
        super().__init__(estimator)
        self.X_test = X_test
        self.X_test_transformed = X_test_transformed

    def transform(self, X: Any) -> Any:
        return self.X_test_transformed if X is self.X_test else self.estimator.transform(X)


class Fold(NamedTuple):
    fold_index: int
    train_indices: np.ndarray  # into `FoldGroup.X`
    test_indices: np.ndarray  # into `FoldGroup.X`
    preprocessor: CachedPreprocessor | None = None
    preprocessing_seconds: float = 0.0


class FoldGroup(NamedTuple):
    """Folds whose preprocessed data is equal, and which can therefore share kernel values."""

    X: Any
    row_indices: np.ndarray  # the index of each row of `X` in the search's data
    folds: list[Fold]


def make_indexable(X: Any) -> Any:
    """Return `X` in a container that supports row indexing; unchanged if it already does."""
    if sparse.issparse(unwrapped := unwrap_array(X)):
        return unwrapped.tocsr()
    if is_dask_matrix(X):  # every worker gets all the data of a search
        return np.asarray(X)
    return np.asarray(X) if hasattr(X, "__array__") and not hasattr(X, "__getitem__") else X


def generate_splits(splitter: Any, X: Any, y: np.ndarray, groups: Any) -> list[Split]:
    """Return the splits of `splitter` as arrays of indices, even if it yields boolean masks."""
    if is_on_gpu(unwrap_array(X)):  # splitters run on the host, and need only the shape
        X = np.broadcast_to(0.0, X.shape)
    indices = np.arange(len(y))
    splits = [
        (indices[train], indices[test]) for train, test in splitter.split(X, y, to_numpy(groups))
    ]
    if not splits or not all(len(test) for _, test in splits):
        raise ValueError("cv must give at least one split, each with some test rows.")
    return splits


def clone_preprocessor(preprocessor: Any, params: dict[str, Any]) -> Pipeline | None:
    """Return an unfitted `preprocessor` with a candidate's `params`, or None if there is none.

    It is wrapped in a one-step pipeline, which accepts "passthrough" and supplies `fit_transform`.
    """
    if params.get(PREPROCESSOR, preprocessor) is None:
        if nested_names := params.keys() - {PREPROCESSOR}:
            raise ParameterError(
                f"params names {min(nested_names)!r}, but there is no preprocessor."
            )
        return None
    pipeline = clone(Pipeline([(PREPROCESSOR, preprocessor)]))
    pipeline.set_params(**{name: clone(value, safe=False) for name, value in params.items()})
    if not (pipeline[0] == "passthrough" or hasattr(pipeline[0], "transform")):
        raise ParameterError(f"preprocessor must be a transformer; got {pipeline[0]!r}.")
    return pipeline


def build_pipeline(preprocessor: Any, estimator: Any) -> Pipeline:
    return Pipeline([(PREPROCESSOR, preprocessor), ("svm", estimator)])


def preprocess_folds(
    preprocessor: Pipeline | None, X: Any, y: np.ndarray, splits: list[Split]
) -> Iterator[FoldGroup]:
    """Fit a clone of `preprocessor` on each of `splits`, and yield the transformed data.

    Successive folds form one group if their data is equal, as it is under `Normalizer`.
    """
    if preprocessor is None:
        folds = [Fold(index, *split) for index, split in enumerate(splits)]
        yield FoldGroup(X, np.arange(len(y)), folds)
        return
    group = _preprocess_fold(clone(preprocessor), X, y, 0, splits[0])
    for fold_index, split in enumerate(splits[1:], 1):
        next_group = _preprocess_fold(clone(preprocessor), X, y, fold_index, split)
        has_same_rows = np.array_equal(group.row_indices, next_group.row_indices)
        if has_same_rows and _are_matrices_equal(group.X, next_group.X):
            group.folds.extend(next_group.folds)
        else:
            yield group
            group = next_group
    yield group


def _preprocess_fold(
    pipeline: Pipeline, X: Any, y: np.ndarray, fold_index: int, split: Split
) -> FoldGroup:
    """Return a group of one fold, in host memory, where most preprocessors and scorers work."""
    start_time = perf_counter()
    train, test = split
    # `fit_transform` may differ from `fit` and `transform`: TargetEncoder cross-validates in it.
    X_train = to_numpy(pipeline.fit_transform(take_rows(X, train), take_rows(y, train)))
    X_test = to_numpy(pipeline.transform(take_rows(X, test)))
    transformer = pipeline if isinstance(pipeline[0], str) else pipeline[0]
    preprocessor = CachedPreprocessor(transformer, take_rows(X, test), X_test)

    # Restore the order of the search's data, so that the folds' matrices can be compared.
    row_indices = np.concatenate(split)
    order = np.argsort(row_indices, kind="stable")
    X_sorted = take_rows(_stack_rows(X_train, X_test), order)
    train_indices, test_indices = np.split(np.argsort(order), [len(train)])
    fold = Fold(fold_index, train_indices, test_indices, preprocessor, perf_counter() - start_time)
    return FoldGroup(X_sorted, row_indices[order], [fold])


def _stack_rows(first: Any, second: Any) -> Any:
    if sparse.issparse(first):
        return sparse.vstack([first, second], format="csr")
    return first + second if isinstance(first, list) else np.concatenate([first, second])


def _are_matrices_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or isinstance(first, list) or first.shape != second.shape:
        return False
    if sparse.issparse(first):
        return (first != second).nnz == 0
    return first.dtype != object and np.array_equal(first, second)
