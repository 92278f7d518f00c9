"""The scalings of `--scale`, as a scikit-learn transformer."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import assert_all_finite, gen_batches
from sklearn.utils.validation import check_is_fitted

from gpusmo.devices import convert_like, to_numpy
from gpusmo.estimators.pickling import VersionedEstimator
from gpusmo.estimators.validation import check_rows

SCALING_METHODS = ("unit", "minmax", "standard")
MAX_DENSE_VALUE_COUNT = 250_000_000  # 2 GB of float64
_BLOCK_VALUE_COUNT = 1 << 19  # converted to float64 at a time


def make_scaler(name: str) -> "FeatureScaler":
    """Return an unfitted scaler that does what `--scale NAME` does on the command line.

    Parameters
    ----------
    name : {"unit", "minmax", "standard"}
        "unit" divides all columns by the largest absolute training value. "minmax" maps each
        column's training range to [-1, 1]. "standard" gives each column mean 0 and standard
        deviation 1.

    Returns
    -------
    FeatureScaler
        A scikit-learn transformer that `gpusmo.save` can store as the first step of a Pipeline.

    Raises
    ------
    ValueError
        If `name` is none of the three.

    Notes
    -----
    Under "minmax" and "standard", a column that was constant in training is only centered, as by
    scikit-learn's scalers, so that a one-class model sees it change. If `fit` is given `y`, which
    such a column cannot explain, it maps to 0 whatever it holds later, as with LIBSVM's svm-scale.
    Nothing is clipped.

    Examples
    --------
    >>> from gpusmo.io.scaling import make_scaler
    >>> make_scaler("minmax").fit_transform([[0, 7], [5, 7], [10, 7]]).tolist()
    [[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]]
    """
    _check_method(name)
    return FeatureScaler(name)


class FeatureScaler(OneToOneFeatureMixin, TransformerMixin, VersionedEstimator):
    """Map each value x to (x - center) / spread.

    Bytes, booleans and float32 give float32, and anything else float64. Sparse rows stay sparse
    under "unit"; the other methods fill in their zeros, up to 250 million values.

    Parameters
    ----------
    method : {"unit", "minmax", "standard"}, default="unit"
        See `make_scaler`.
    n_scaled : int, default=None
        How many leading columns "minmax" and "standard" change; the others, such as a table's
        indicators, stay as they are. None stands for all.

    Attributes
    ----------
    center_, spread_ : ndarray of shape (1,) for "unit", and else (n_features,)
        A constant column has a spread of 1, or an infinite one if `fit` was given `y`.

    Examples
    --------
    >>> from gpusmo.io.scaling import FeatureScaler
    >>> FeatureScaler("unit").fit([[0, 51], [255, 0]]).spread_.tolist()
    [255.0]
    """

    # Pickles store every instance attribute by name, so none may be renamed.
    n_scaled: int | None = None  # older pickles lack it

    def __init__(self, method: str = "unit", n_scaled: int | None = None) -> None:
        self.method = method
        self.n_scaled = n_scaled

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Measure the center and spread of the rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like, default=None
            Only its presence matters: with targets, later values of a constant column are ignored.

        Returns
        -------
        FeatureScaler
            This scaler, fitted.

        Examples
        --------
        >>> from gpusmo.io.scaling import make_scaler
        >>> make_scaler("minmax").fit([[2], [10]]).center_.tolist()
        [6.0]
        """
        _check_method(self.method)
        rows = self._validate_rows(X, reset=True)
        if self.method == "unit":
            max_magnitude = max(abs(float(rows.min())), abs(float(rows.max())))
            self.center_ = np.zeros(1)
            self.spread_ = np.array([max_magnitude or 1.0])
            return self
        # Halving first avoids overflow.
        half_min = rows.min(axis=0).astype(np.float64) / 2
        half_max = rows.max(axis=0).astype(np.float64) / 2
        center = half_min + half_max
        spread = half_max - half_min
        is_constant = spread == 0
        spread[is_constant] = 1
        if self.method == "standard":
            # The moments are measured within [-1, 1], where no square overflows or cancels.
            moments = StandardScaler()
            for block in _split_rows(rows):
                moments.partial_fit((rows[block] - center) / spread)
            center = center + spread * moments.mean_
            spread = spread * moments.scale_
        self.center_ = center
        self.spread_ = np.where(is_constant, 1.0 if y is None else np.inf, spread)
        if self.n_scaled is not None:
            self.center_[self.n_scaled :] = 0
            self.spread_[self.n_scaled :] = 1
        return self

    def transform(self, X: Any) -> Any:
        """Scale the rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Raw rows.

        Returns
        -------
        array or sparse matrix of shape (n_samples, n_features)
            The scaled rows, in the array library of `X`.

        Examples
        --------
        >>> from gpusmo.io.scaling import make_scaler
        >>> make_scaler("minmax").fit([[2], [10]]).transform([[6], [14]]).tolist()
        [[0.0], [2.0]]
        """
        check_is_fitted(self, "spread_")
        rows = self._validate_rows(X, reset=False)
        dtype = np.float32 if rows.dtype in (np.uint8, np.int8, bool, np.float32) else np.float64
        if sparse.issparse(rows):
            scaled = rows.astype(dtype)
            scaled.data /= self.spread_[0]
            return scaled
        scaled = np.empty(rows.shape, dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # the estimator rejects the result
            if self.method == "unit":
                np.divide(rows, self.spread_[0].astype(dtype), out=scaled)
            else:
                for block in _split_rows(rows):  # in float64, or a large center would cost digits
                    scaled[block] = (rows[block] - self.center_) / self.spread_
        return convert_like(scaled, X)

    def inverse_transform(self, X: Any) -> Any:
        """Undo the scaling.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Scaled rows.

        Returns
        -------
        array of shape (n_samples, n_features)
            Dense raw rows, in which a column of infinite spread has its training value.

        Examples
        --------
        >>> from gpusmo.io.scaling import make_scaler
        >>> make_scaler("minmax").fit([[2], [10]]).inverse_transform([[0], [2]]).tolist()
        [[6.0], [14.0]]
        """
        check_is_fitted(self, "spread_")
        rows = X.toarray() if sparse.issparse(X) else np.asarray(to_numpy(X))
        return convert_like(self.center_ + rows * np.nan_to_num(self.spread_, posinf=0), X)

    def _validate_rows(self, X: Any, reset: bool) -> Any:
        """Return the validated `X` on the host, which stays sparse only under "unit"."""
        rows: Any = to_numpy(check_rows(self, X, reset))
        rows = rows if sparse.issparse(rows) else np.asarray(rows)  # which computes a Dask array
        assert_all_finite(rows, input_name="X")
        if self.method == "unit" or not sparse.issparse(rows):
            return rows
        row_count, feature_count = rows.shape
        if row_count * feature_count > MAX_DENSE_VALUE_COUNT:
            remedy = "Use 'unit', which keeps them sparse" if reset else "Pass fewer rows at a time"
            raise ValueError(
                f"{self.method!r} scaling fills in the zeros of sparse rows, and {row_count:,} x "
                f"{feature_count:,} values are over the limit of {MAX_DENSE_VALUE_COUNT:,}. "
                f"{remedy}."
            )
        return rows.toarray()


def _split_rows(rows: np.ndarray) -> Iterator[slice]:
    return gen_batches(len(rows), max(1, _BLOCK_VALUE_COUNT // rows.shape[1]))


def _check_method(name: str) -> None:
    if name not in SCALING_METHODS:
        raise ValueError(f"The scaling must be 'unit', 'minmax' or 'standard'; got {name!r}.")
