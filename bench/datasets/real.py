"""Real data sets, as the workloads use them. An absent file raises `FileNotFoundError`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.datasets import load_iris, load_svmlight_file
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler

Matrix = Any  # a NumPy array or a SciPy CSR matrix


@dataclass(frozen=True)
class Dataset:
    """Training and test rows. One-class data labels inliers +1 and outliers -1."""

    X: Matrix
    y: np.ndarray
    X_test: Matrix
    y_test: np.ndarray

    @classmethod
    def split(cls, X: Matrix, y: np.ndarray, rows: int) -> Self:
        """Train on the first `rows` rows and test on the rest."""
        return cls(X[:rows], y[:rows], X[rows:], y[rows:])


def load_images(
    name: str,
    rows: int | None = None,
    positive: tuple[int, ...] = (),
    dtype: type[np.number] = np.float32,
) -> Dataset:
    """A named set with pixels in [0, 1], or in 0 to 255 as uint8.

    With `positive`, those classes against the rest.
    """
    # Imported late, like every use of gpusmo here, to keep it out of the peers' processes.
    from gpusmo.io.readers.builtin_datasets import load_builtin_dataset

    named = load_builtin_dataset(name, download=False)
    X, X_test = (
        part if dtype is np.uint8 else np.divide(part, 255, dtype=dtype)
        for part in (named.X[:rows], named.X_test)
    )
    y, y_test = (
        (np.isin(part, positive) if positive else part).astype(np.int64)
        for part in (named.y[:rows], named.y_test)
    )
    return Dataset(X, y, X_test, y_test)


def vary_brightness(load: Callable[[], Dataset]) -> Dataset:
    """Each image up to 5% brighter or darker, which takes its pixels off their 256 levels."""
    data, rng = load(), np.random.default_rng(0)
    X, X_test = (
        part * rng.uniform(0.95, 1.05, (len(part), 1)).astype(part.dtype)
        for part in (data.X, data.X_test)
    )
    return replace(data, X=X, X_test=X_test)


def standardise_columns(load: Callable[[], Dataset]) -> Dataset:
    """Each column with mean 0 and variance 1, which leaves neither zeros nor levels."""
    data = load()
    scaler = StandardScaler().fit(data.X)
    return replace(data, X=scaler.transform(data.X), X_test=scaler.transform(data.X_test))


def assign_multiple_labels(load: Callable[[], Dataset]) -> Dataset:
    """Twenty labels for digits: each digit, and ten random sets of three digits."""
    data, rng = load(), np.random.default_rng(0)
    sets = np.column_stack([rng.permutation(10) < 3 for _ in range(10)])
    tags = np.hstack([np.eye(10, dtype=int), sets])
    return replace(data, y=tags[data.y], y_test=tags[data.y_test])


def make_pixel_targets(load: Callable[[], Dataset]) -> Dataset:
    """Twenty real targets for images: the pixels in the middle of a row, given the other rows."""
    data, hidden = load(), np.arange(14 * 28, 15 * 28)
    X, X_test = (np.delete(part, hidden, axis=1) for part in (data.X, data.X_test))
    return Dataset(X, data.X[:, hidden[4:24]], X_test, data.X_test[:, hidden[4:24]])


def precompute_kernel(load: Callable[[], Dataset], gamma: float) -> Dataset:
    """RBF kernel values in float64, which the peers would otherwise convert them to."""
    data = load()
    X, X_test = data.X.astype(np.float64), data.X_test.astype(np.float64)
    return replace(data, X=rbf_kernel(X, gamma=gamma), X_test=rbf_kernel(X_test, X, gamma=gamma))


def download_images() -> Iterator[str]:
    """Download the named sets that are absent, yielding the cause of each failure."""
    from gpusmo.io.readers.builtin_datasets import BUILTIN_DATASET_NAMES, load_builtin_dataset

    for name in BUILTIN_DATASET_NAMES:
        try:
            load_builtin_dataset(name)
        except OSError as error:
            yield str(error)


def load_libsvm_files(train: str, test: str, features: int, sparse: bool = False) -> Dataset:
    """Two files of LIBSVM's collection, from the data directory's `libsvm/`."""
    from gpusmo.io.readers.builtin_datasets import get_data_directory

    parts = []
    for name in (train, test):
        path = get_data_directory() / "libsvm" / name
        if not path.exists():
            raise FileNotFoundError(f"{path} is absent; get it from LIBSVM's data collection.")
        X, y = load_svmlight_file(str(path), n_features=features, dtype=np.float32)
        parts += [narrow_indices(X) if sparse else X.toarray(), y]
    return Dataset(*parts)


def load_iris_dataset() -> Dataset:
    X, y = load_iris(return_X_y=True)
    return Dataset(X, y, X, y)


def narrow_indices(X: Matrix) -> Matrix:
    """scikit-learn's SVMs reject 64-bit indices. SciPy picks the narrowest type from parts."""
    return scipy.sparse.csr_matrix((X.data, X.indices, X.indptr), shape=X.shape)
