"""Kinds of input on which SVM libraries have been reported to hang, crash or be wrong."""

import gc
import signal
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import gpusmo
from gpusmo import SVC, SVR, NuSVC, OneClassSVM
from gpusmo.io.readers.builtin_datasets import load_builtin_dataset
from gpusmo.plot import record_gaps
from tests.support.oracle import compute_max_kkt_gap
from tests.support.samples import ESTIMATOR_NAMES, compute_raw_values, make_blobs, make_task


def make_badly_scaled_data(factor, row_count=200):
    X, y = make_blobs(row_count, spread=3)
    return X * [factor, 1, 1, 1], y


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({"kernel": "poly", "gamma": "auto"}, ([[3, 200000], [4, 200000]], [0, 1])),
        ({"kernel": "poly"}, ([[3, 200000], [4, 200000]], [0, 1])),
        ({"kernel": "poly", "degree": 6, "gamma": 2000}, load_iris(return_X_y=True)),
        ({"kernel": "linear"}, make_badly_scaled_data(1000)),
        ({"kernel": "linear"}, make_badly_scaled_data(1000, 2000)),
    ],
)
def test_badly_scaled_data_converges_or_suggests_scaling(options, data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = SVC(**options).fit(*data)
    if model.fit_status_:
        assert [w.category for w in caught] == [ConvergenceWarning]
        assert "Scaling" in str(caught[0].message)
    else:
        assert not caught
        assert compute_max_kkt_gap(model, *data) <= 1.5 * model.tol


def test_an_overflowing_kernel_is_rejected_and_the_next_fit_works(device):
    X, y = make_blobs(30)
    model = SVC(kernel="poly", gamma=1, degree=200, device=device)
    with pytest.raises(ValueError, match="kernel overflows"):
        model.fit(X + 100, y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    assert model.set_params(degree=2, gamma=0.1, coef0=1).fit(X, y).score(X, y) > 0.8
    with pytest.raises(ValueError, match="kernel overflows"):
        model.predict(X * 1e200)


@pytest.mark.parametrize("row_count", [100, 3000])
def test_the_hard_margin_needs_separable_classes(row_count):
    X, y = make_blobs(row_count, spread=3)
    with pytest.raises(ValueError, match="not separable"):
        SVC(kernel="linear", C=np.inf).fit(X, y)
    with pytest.raises(ValueError, match="not separable"):
        SVC(C=np.inf).fit(np.vstack([X[:99], X[:1]]), np.append(y[:99], 1 - y[0]))
    assert SVC(C=np.inf, gamma=1).fit(X, y).score(X, y) == 1


def test_the_hard_margin_far_from_the_origin():
    X, y = make_blobs(100, spread=0.1)
    assert SVC(kernel="linear", C=np.inf).fit(X + 3e5, y).score(X + 3e5, y) == 1


@pytest.mark.parametrize("row_count", [200, 3000])
def test_the_sigmoid_kernel_ends_feasible_with_its_gap(row_count):
    X, y = make_blobs(row_count, 3)
    model = SVC(kernel="sigmoid", gamma=1, coef0=-1).fit(X, y)
    assert compute_max_kkt_gap(model, X, y) - 1e-9 <= model.kkt_gap_.max() <= model.tol


@pytest.mark.parametrize(
    ("name", "row_count"),
    [
        *((name, 40) for name in ["SVC", "SVR", "NuSVR", "OneClassSVM"]),
        ("OneClassSVM", 2500),
        *(pytest.param(name, 2500, marks=pytest.mark.slow) for name in ["SVC", "SVR", "NuSVR"]),
    ],
)
def test_repeated_rows(name, row_count):
    X, y = make_task(name, row_count)
    for data in [
        (np.vstack([X, X]), np.r_[y, y]),
        (np.vstack([X, X]), np.r_[y, 1 - y]),
        (X * 0 + 3, y),
    ]:
        assert compute_max_kkt_gap(getattr(gpusmo, name)().fit(*data), *data) <= 1e-3


def test_nu_svc_rejects_a_zero_margin():
    X, y = make_blobs(40)
    for data in [(np.vstack([X, X]), np.r_[y, 1 - y]), (X * 0 + 3, y)]:
        with pytest.raises(ValueError, match="margin is zero"):
            NuSVC().fit(*data)


def test_nu_svc_resolves_a_margin_that_is_thinner_than_tol():
    X, y = make_blobs(200, spread=2)
    default_model, precise_model = (
        NuSVC(nu=0.2, gamma=0.05, tol=tol).fit(X, y) for tol in (1e-3, 1e-9)
    )
    assert np.abs(precise_model.dual_coef_).max() > 1e3  # one over the margin
    np.testing.assert_allclose(
        compute_raw_values(default_model, X),
        compute_raw_values(precise_model, X),
        rtol=0.2,
        atol=0.3,
    )


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC])
@pytest.mark.parametrize("absent_classes", [[0], [2], [3], [0, 1]])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_a_class_with_no_weight(estimator_class, absent_classes, container):
    X, y = make_blobs(120, 4)
    has_weight = ~np.isin(y, absent_classes)
    X = container(X)
    model = estimator_class(gamma=0.2, probability=True, random_state=0).fit(X, y, has_weight * 1.0)
    assert model.classes_.tolist() == [0, 1, 2, 3]
    assert (model.dual_coef_.shape[0], len(model.intercept_), len(model.n_support_)) == (3, 6, 4)
    np.testing.assert_array_equal(
        model.predict(X), estimator_class(gamma=0.2).fit(X[has_weight], y[has_weight]).predict(X)
    )
    assert not np.isin(model.decision_function(X).argmax(axis=1), absent_classes).any()
    assert not model.predict_proba(X)[:, absent_classes].any()
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_zero_and_negative_weights(name):
    X, y = make_task(name, 90, 3)
    weight = np.arange(90) % 3 - 1.0
    with pytest.warns(UserWarning, match="count as zero"):
        model = getattr(gpusmo, name)(gamma=0.2).fit(X, y, weight)
    assert (weight[model.support_] > 0).all()
    np.testing.assert_array_equal(X[model.support_], model.support_vectors_)
    assert compute_max_kkt_gap(model, X, y, weight) <= model.tol


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_unusable_input_names_its_cause(device, container):
    X, y = make_blobs(20)
    model = SVC(device=device)
    for value, message in [(np.nan, "NaN"), (np.inf, "infinity")]:
        X_invalid = container(np.where(X > 2, value, X))
        with pytest.raises(ValueError, match=message):
            model.fit(X_invalid, y)
        with pytest.raises(ValueError, match=message):
            model.fit(X, y).predict(X_invalid)
    with pytest.raises(ValueError, match="has 3 features"):
        model.predict(X[:, :3])
    for arguments, message in [
        ((X[:0], y[:0]), "0 sample"),
        ((X, y * 0), "1 class"),
        ((X, y, y * 0.0), "zero"),
        ((X, y, y * 1.0), "two classes"),
        ((X, y, y * np.nan), "NaN"),
        ((X, y + 0.5), "continuous"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*arguments)


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC])
@pytest.mark.parametrize("probability", [False, True])
def test_class_weights_with_text_labels(estimator_class, probability):
    X, y = make_blobs(150, 3, spread=2.5)
    names = np.array(["c", "a", "b"])[y]
    factors = {"a": 1.8, "b": 1, "c": 0.9}
    model = estimator_class(class_weight=factors, probability=probability).fit(X, names)
    reference = estimator_class().fit(X, names, [factors[name] for name in names])
    assert compute_max_kkt_gap(model, X, names) <= model.tol
    np.testing.assert_allclose(
        compute_raw_values(model, X), compute_raw_values(reference, X), atol=1e-6
    )
    assert (model.predict(X) == "a").sum() > (
        estimator_class().fit(X, names).predict(X) == "a"
    ).sum()


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_a_constant_target(device, container, kernel):
    X = container(make_blobs(30)[0])
    model = SVR(kernel=kernel, device=device).fit(X, np.full(30, 2.5))
    assert model.support_vectors_.shape == (0, 4)
    np.testing.assert_allclose(model.predict(X), 2.5)


@pytest.mark.parametrize("row_count", [300, 5000])
def test_one_class_with_a_tiny_nu(row_count):
    X, _ = make_blobs(row_count)
    assert (OneClassSVM(nu=1e-6).fit(X).predict(X) == 1).all()


def test_an_infeasible_nu_names_the_largest():
    X, y = make_blobs(100)[0], np.arange(100) < 10
    with pytest.raises(ValueError, match=r"the largest is 0\.2\."):
        NuSVC(nu=0.5).fit(X, y)
    assert compute_max_kkt_gap(NuSVC(nu=0.2, gamma=1, probability=True).fit(X, y), X, y) <= 1e-3


def test_an_id_column_is_rejected():
    with pytest.raises(ValueError, match="50,000 classes"):
        SVC().fit(np.zeros((50_000, 2)), np.arange(50_000))


@pytest.mark.parametrize("class_count", [200, pytest.param(1000, marks=pytest.mark.slow)])
def test_hundreds_of_classes(class_count):
    X, y = make_blobs(3 * class_count, class_count, features=10, spread=0.1)
    assert SVC().fit(X, y).score(X[:100], y[:100]) == 1


@pytest.mark.parametrize("sizes", [(2, 2), (3, 3, 3), (2, 3), (1, 30), (5, 5)])
def test_probabilities_of_tiny_classes_are_not_reversed(sizes):
    y = np.repeat(np.arange(len(sizes)), sizes)
    X = 4 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(len(y), 3)) / 4
    model = SVC(C=10, probability=True, random_state=0).fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(X).argmax(axis=1), y)


@pytest.mark.parametrize("class_count", [2, 3])
def test_the_order_of_rows_does_not_matter(class_count):
    X, y = make_blobs(90, class_count)
    forward, backward = (SVC(tol=1e-8).fit(X[::step], y[::step]) for step in (1, -1))
    np.testing.assert_allclose(
        compute_raw_values(forward, X), compute_raw_values(backward, X), atol=1e-6
    )


@pytest.mark.parametrize("row_count", [2, 3, 31, 32, 33, 127, 128, 129])
def test_sizes_around_a_warp(device, row_count):
    X, y = make_blobs(row_count)
    assert compute_max_kkt_gap(SVC(device=device).fit(X, y), X, y) <= 1e-3


@pytest.mark.parametrize(
    "row_count",
    [
        511,
        512,
        513,
        639,
        640,
        641,
        1023,
        1024,
        1025,
        pytest.param(4095, marks=pytest.mark.slow),
        4097,
    ],
)
def test_sizes_around_a_tile(row_count):
    X, y = make_blobs(row_count, features=60, spread=6)
    X = np.maximum(X, 0)
    assert compute_max_kkt_gap(SVC().fit(X, y), X, y) <= 1e-3


@pytest.mark.parametrize("kernel", ["rbf", "linear", pytest.param("poly", marks=pytest.mark.slow)])
def test_a_non_canonical_csr_matrix_with_a_million_columns(device, kernel):
    rng = np.random.default_rng(0)
    used_columns = np.sort(rng.choice(10**6, 3000, replace=False))
    column_indices = rng.integers(3000, size=(80, 12))
    column_indices[:, :3] = [7, 2999, 7]  # repeated, unsorted, and in every row
    values = rng.random(column_indices.size)
    indptr = np.arange(0, column_indices.size + 1, 12)
    narrow, wide = (
        sparse.csr_matrix((values, columns.ravel(), indptr), (80, column_count))
        for columns, column_count in [(column_indices, 3000), (used_columns[column_indices], 10**6)]
    )
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    original_indices = wide.indices.copy()
    y = np.arange(80) % 2
    tracemalloc.start()
    model = SVC(kernel=kernel, gamma=0.2, device=device).fit(wide[:60], y[:60])
    actual = model.decision_function(wide)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 60 * 10**6 * 4 / 2
    np.testing.assert_array_equal(wide.indices, original_indices)
    narrow = narrow.toarray()
    expected = SVC(kernel=kernel, gamma=0.2, device=device).fit(narrow[:60], y[:60])
    np.testing.assert_allclose(actual, expected.decision_function(narrow), atol=3e-3)


@pytest.mark.parametrize("row_count", [50, 2000])
@pytest.mark.parametrize(
    "layout", ["fortran", "strided", "int64", "uint8", "bool", "float16", "list"]
)
def test_any_layout_and_type_is_accepted_and_not_modified(row_count, layout):
    X, y = make_blobs(row_count, features=60, spread=4)
    X = (X > 1).astype(float)
    X_input = {
        "fortran": lambda: np.asfortranarray(X),
        "strided": lambda: np.repeat(X, 2, axis=1)[:, ::2],
        "list": X.tolist,
    }.get(layout, lambda: X.astype(layout))()
    if layout != "list":
        X_input.flags.writeable = False
    expected = SVC().fit(X, y).decision_function(X)
    np.testing.assert_allclose(
        SVC().fit(X_input, y).decision_function(X_input), expected, atol=3e-3
    )


def test_raw_pixels_get_a_warning():
    digits = load_builtin_dataset("mnist-5k")
    with pytest.warns(UserWarning, match="nearly the identity.*Scaling"):
        SVC(gamma=0.02).fit(digits.X[:1500], digits.y[:1500])


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
@pytest.mark.parametrize("limit", [{"max_iter": 25}, {"max_time": 1e-9}])
def test_a_limit_ends_with_a_usable_model(name, limit):
    X, y = make_task(name, 9000, 2)
    with pytest.warns(ConvergenceWarning, match=next(iter(limit))):
        model = getattr(gpusmo, name)(**limit).fit(X, y)
    assert (model.fit_status_, np.isfinite(compute_raw_values(model, X[:9])).all()) == (1, True)
    assert 0 < np.max(model.n_iter_) <= limit.get("max_iter", np.inf)


@pytest.fixture
def send_sigint():
    """A function that sends SIGINT. The handler is set, since a background job would ignore it."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("class_count", [2, 5])
def test_ctrl_c_ends_the_threads_and_restores_blas(send_sigint, class_count):
    X, y = make_blobs(
        20_000 * class_count, class_count, 20, spread=20
    )  # each problem would take minutes
    initial_pools = threadpoolctl.threadpool_info()
    ended = threading.Event()

    def interrupt_after_four_iterations():
        while not ended.wait(0.01):
            if len(history) >= 4:
                send_sigint()
                break

    with record_gaps() as history, ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt_after_four_iterations)
        try:
            with pytest.raises(KeyboardInterrupt):
                SVC(C=100, tol=1e-9, cache_size=100, n_jobs=2).fit(X, y)
        finally:
            ended.set()
    assert not any(record.finished for record in history)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gpusmo")]
    assert threadpoolctl.threadpool_info()[: len(initial_pools)] == initial_pools


@pytest.mark.parametrize("path", ["small", pytest.param("large", marks=pytest.mark.slow)])
def test_memory_use_is_constant_without_the_garbage_collector(request, path):
    if path == "large":
        request.getfixturevalue("force_tiled_path")
    X, y = make_blobs(60, 3)
    gc.disable()
    tracemalloc.start()
    try:
        used_bytes = []
        array_filter = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        for _ in range(2):
            for _ in range(20):
                SVC().fit(X, y).predict(X)
            traces = tracemalloc.take_snapshot().filter_traces([array_filter]).traces
            used_bytes.append(sum(trace.size for trace in traces))
    finally:
        tracemalloc.stop()
        gc.enable()
    # Only arrays are counted, since Python's free lists grow for a thousand fits.
    assert used_bytes[1] == used_bytes[0]


@pytest.mark.parametrize("row_count", [1500, pytest.param(6000, marks=pytest.mark.slow)])
def test_fits_are_repeatable_in_concurrent_threads(row_count):
    X, y = make_blobs(row_count, 3, 30, spread=5)

    def fit_and_predict(_):
        model = SVC(probability=True, random_state=1).fit(X, y)
        return np.r_[model.dual_coef_.ravel(), model.probA_, model.predict_proba(X[:99]).ravel()]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(fit_and_predict, range(2)))
    expected = fit_and_predict(0)
    for actual in results:
        np.testing.assert_array_equal(actual, expected)


def test_nu_svc_warns_of_a_margin_that_it_cannot_resolve():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1000, 2)), rng.integers(2, size=1000)
    with pytest.warns(ConvergenceWarning, match="too thin to measure"):
        model = NuSVC().fit(X, y)
    assert model.n_iter_[0] < 300_000
    assert np.isfinite(model.decision_function(X)).all()


@pytest.mark.parametrize(("factor", "weight"), [(1e-5, 1), (1, 1e-12)])
def test_nu_svc_does_not_depend_on_units(factor, weight):
    X, y = make_blobs(100)
    expected = NuSVC(kernel="linear").fit(X, y).predict(X)
    model = NuSVC(kernel="linear").fit(X * factor, y, np.full(100, weight))
    assert (model.predict(X * factor) == expected).mean() > 0.95


def test_nu_svc_with_a_negative_margin_is_as_scikit_learns():
    X, y = load_iris(return_X_y=True)
    assert NuSVC(kernel="sigmoid").fit(X, y).score(X, y) == pytest.approx(0.74, abs=0.1)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_rows_of_zeros(device, kernel, container):
    X, y = container(np.repeat([[0.0], [1.0]], 4, axis=0) * np.ones(300)), np.arange(8) % 2
    for data in (X, X * 0, container(np.zeros((8, 300)))):
        model = SVC(kernel=kernel, device=device).fit(data, y)
        assert compute_max_kkt_gap(model, data, y) <= model.tol
        assert np.isfinite(model.decision_function(X)).all()


def test_parameter_values_that_other_libraries_pass():
    X, y = make_blobs(30, 3)
    assert not hasattr(SVC(probability="deprecated").fit(X, y), "predict_proba")
    assert SVC(cache_size=np.int32(2048)).fit(X, y).score(X, y) > 0.8
    with pytest.warns(ConvergenceWarning):
        untrained = SVC(max_iter=0, probability=True).fit(X, y)
    np.testing.assert_allclose(untrained.predict_proba(X), 1 / 3, atol=0.01)
