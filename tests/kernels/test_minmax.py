"""The min-max kernel on counts, which `CountStrategy` multiplies as unary codes."""

from pathlib import Path

import numpy as np
import pytest
import sklearn.svm
from scipy import sparse
from sklearn.model_selection import GridSearchCV, cross_val_score

import gpusmo
from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.kernels.count_strategy import CountStrategy
from gpusmo.kernels.formula import MinMax
from gpusmo.kernels.tiles import Tiler, create_product_strategy
from tests.support.oracle import compute_kernel_matrix, compute_max_kkt_gap

parametrize_containers = pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])


def make_counts(row_count, column_count=300, seed=0):
    """Return counts with common, rare and empty columns and two rows of zeros, and labels."""
    rng = np.random.default_rng(seed)
    X = rng.poisson(3 / np.arange(1, column_count + 1), (row_count, column_count)).astype(float)
    X[:2] = 0
    X[:, -1] = 0
    score = X @ rng.normal(size=column_count)
    return X, (score > np.median(score)).astype(int)


def compute_expected_matrix(X, Y):
    return compute_kernel_matrix(gpusmo.SVC(kernel="minmax"), X, Y, X)


def compute_actual_matrix(reference, queries, **options):
    """Return the strategy for `reference`, and its float64 kernel values with `queries`."""
    backend = CpuBackend()
    with backend.activate_device():
        strategy = create_product_strategy(backend, MinMax(gamma=0), reference, **options)
        tiler = Tiler(backend, strategy, 1 << 30)
        left, right = (
            strategy.prepare_rows(backend, rows, np.float64).operand
            for rows in (reference, queries)
        )
        tile = tiler.compute_tile(tiler.make_left_operand(left), tiler.make_right_operand(right))
    return strategy, tile


@parametrize_containers
@pytest.mark.parametrize(
    ("last_value", "has_counts"), [(0, True), (900, True), (0.5, False), (1e9, False)]
)
def test_kernel_values_of_any_queries(container, last_value, has_counts):
    X, _ = make_counts(600)
    X[-1, 7] = last_value  # in a row that the profile's sample skips
    queries = np.vstack([X[:9], 7 * X[-9:], X[:9] / 3, np.full((1, X.shape[1]), 2.5)])
    strategy, actual = compute_actual_matrix(container(X), container(queries))
    assert isinstance(strategy, CountStrategy) == has_counts
    np.testing.assert_allclose(actual, compute_expected_matrix(X, queries), atol=1e-13)


def test_a_sample_of_the_rows_does_not_select_unary_codes():
    X, _ = make_counts(20)
    assert not isinstance(compute_actual_matrix(X, X, is_sample=True)[0], CountStrategy)


@parametrize_containers
def test_rows_of_zeros_are_equal(container):
    X = container(np.zeros((3, 300)))
    np.testing.assert_array_equal(compute_actual_matrix(X, X)[1], 1)


@pytest.mark.parametrize(
    "container", [sparse.csr_matrix, lambda X: X.astype(np.uint8)], ids=["sparse", "uint8"]
)
def test_counts_on_every_device(device, force_tiled_path, container):
    X, y = make_counts(90)
    model = gpusmo.SVC(kernel="minmax", C=10, device=device, cache_size=0.1).fit(container(X), y)
    assert compute_max_kkt_gap(model, X, y) <= model.tol
    queries = np.vstack([make_counts(30, seed=1)[0], X[:9] / 3])
    values = compute_expected_matrix(queries, X[model.support_])
    expected = values @ sparse.csr_matrix(model.dual_coef_).toarray()[0] + model.intercept_
    np.testing.assert_allclose(model.decision_function(queries), expected, atol=model.tol / 2)


@pytest.mark.parametrize("unit", [1, 0.3], ids=["counts", "fractions"])
def test_duplicates_with_opposite_labels_reach_tol_at_a_large_c(force_tiled_path, unit):
    """Few distinct kernel values make their rounding errors correlated."""
    rng = np.random.default_rng(0)
    X, y = unit * rng.poisson(1.0, (250, 4)), rng.integers(2, size=250)
    model = gpusmo.SVC(kernel="minmax", C=1e3, device="cpu").fit(X, y)
    assert compute_max_kkt_gap(model, X, y) <= model.tol
    expected = compute_expected_matrix(X, X[model.support_]) @ model.dual_coef_[0]
    np.testing.assert_allclose(
        model.decision_function(X), expected + model.intercept_, atol=model.tol / 2
    )


def test_a_search_has_the_scores_of_scikit_learn():
    X, y = make_counts(120)
    search = gpusmo.SVCSearch(Cs=[1, 10], cv=3, params={"kernel": ["minmax"]}).fit(X, y)
    expected = GridSearchCV(sklearn.svm.SVC(kernel="precomputed"), {"C": [1, 10]}, cv=3)
    expected.fit(compute_expected_matrix(X, X), y)
    np.testing.assert_allclose(
        search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], atol=0.01
    )


def test_cross_validation_has_the_scores_of_scikit_learn():
    X, y = make_counts(120)
    actual = gpusmo.cross_val_score(gpusmo.SVC(kernel="minmax"), X, y, cv=3)
    peer = sklearn.svm.SVC(kernel="precomputed")
    np.testing.assert_allclose(
        actual, cross_val_score(peer, compute_expected_matrix(X, X), y, cv=3)
    )


@pytest.mark.parametrize("is_folded", [True, False])
def test_morgan_counts_have_the_tanimoto_similarity_of_rdkit(is_folded):
    pytest.importorskip("rdkit")
    from rdkit import Chem, DataStructs, RDConfig
    from rdkit.Chem import rdFingerprintGenerator

    lines = (Path(RDConfig.RDDataDir) / "NCI" / "first_5K.smi").read_text().splitlines()
    molecules = filter(None, (Chem.MolFromSmiles(line.split()[0]) for line in lines[:200]))
    generator = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)
    generate = generator.GetCountFingerprint if is_folded else generator.GetSparseCountFingerprint
    fingerprints = [generate(molecule) for molecule in molecules]
    rows, columns, counts = np.transpose(
        [
            (row, column, count)
            for row, fingerprint in enumerate(fingerprints)
            for column, count in fingerprint.GetNonzeroElements().items()
        ]
    )
    X = sparse.csr_matrix((counts.astype(float), (rows, columns)))
    expected = np.array([DataStructs.BulkTanimotoSimilarity(f, fingerprints) for f in fingerprints])

    strategy, actual = compute_actual_matrix(X[:150], X)
    assert isinstance(strategy, CountStrategy)
    np.testing.assert_allclose(actual, expected[:150], atol=1e-14)

    y = np.log([molecule_counts.sum() for molecule_counts in X[:150]])
    model = gpusmo.SVR(kernel="minmax", tol=1e-5).fit(X[:150], y)
    peer = sklearn.svm.SVR(kernel="precomputed", tol=1e-7).fit(expected[:150, :150], y)
    np.testing.assert_allclose(model.predict(X), peer.predict(expected[:, :150]), atol=1e-3)
