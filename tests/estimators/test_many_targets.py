"""OneVsRestSVC and MultiOutputSVR, against scikit-learn's wrappers around its own estimators."""

import pickle

import numpy as np
import pytest
import sklearn.svm
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor

import gpusmo
from gpusmo import SVC, MultiOutputSVR, OneVsRestSVC
from tests.support.oracle import compute_max_kkt_gap, to_dense
from tests.support.samples import make_blobs

X, CLASSES = make_blobs(150, 4, spread=1.5)
TARGETS = np.sin(X @ np.random.default_rng(0).normal(size=(4, 3)) / 3)
LABELS = 1 * (TARGETS > [0, 0.5, -0.5])
WEIGHT = np.random.default_rng(1).integers(4, size=len(X)) / 2
LABELS_BY_FORMAT = {
    "two classes": CLASSES % 2 * 5,
    "named classes": np.array(list("dcba"))[CLASSES],
    "indicators": LABELS,
    "sparse indicators": sparse.csr_matrix(LABELS),
}
parametrize_labels = pytest.mark.parametrize("y", LABELS_BY_FORMAT.values(), ids=LABELS_BY_FORMAT)


def assert_results_close(actual, expected, atol=3e-3):
    assert sparse.issparse(actual) == sparse.issparse(expected)
    actual, expected = (a.toarray() if sparse.issparse(a) else a for a in (actual, expected))
    assert actual.shape == expected.shape
    if actual.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, atol=atol)
    else:
        np.testing.assert_array_equal(actual, expected)


@parametrize_labels
@pytest.mark.parametrize("options", [{"class_weight": "balanced"}, {"kernel": "linear", "C": 0.1}])
def test_one_vs_rest_gives_the_wrappers_results(y, options):
    model = OneVsRestSVC(tol=1e-5, **options).fit(X, y)
    reference = OneVsRestClassifier(sklearn.svm.SVC(tol=1e-7, **options)).fit(X, y)
    assert_results_close(model.classes_, reference.classes_)
    assert model.multilabel_ == reference.multilabel_
    assert_results_close(model.decision_function(X), reference.decision_function(X))
    assert_results_close(model.predict(X), reference.predict(X))
    assert model.score(X, y) == reference.score(X, y)
    for estimator, reference_estimator in zip(
        model.estimators_, reference.estimators_, strict=True
    ):
        assert_results_close(
            estimator.decision_function(X), reference_estimator.decision_function(X)
        )
        assert_results_close(estimator.class_weight_, reference_estimator.class_weight_)


@parametrize_labels
def test_probabilities_are_the_wrappers(y):
    options = {"probability": True, "random_state": 0}
    model, reference = (
        OneVsRestSVC(**options).fit(X, y),
        OneVsRestClassifier(SVC(**options)).fit(X, y),
    )
    if not model.multilabel_ and len(model.classes_) > 2:  # one temperature divides all sigmoids
        inverse_temperature = model.estimators_[0].probA_ / reference.estimators_[0].probA_
        assert inverse_temperature > 1
        for estimator in reference.estimators_:
            estimator.get_fitted_state().model.sigmoids[:] *= inverse_temperature
    assert_results_close(model.predict_proba(X), reference.predict_proba(X))
    assert_results_close(
        model.estimators_[0].predict_proba(X), reference.estimators_[0].predict_proba(X)
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_weighted_targets_are_solved_on_every_device(device, force_tiled_path, container):
    options = {"device": device, "gamma": 0.3, "tol": 0.01}
    for model, y in (OneVsRestSVC(**options), LABELS), (MultiOutputSVR(**options), TARGETS):
        model.fit(container(X), y, WEIGHT)
        actual = getattr(model, "decision_function", model.predict)(X)
        expected = rbf_kernel(X, X[model.support_], gamma=0.3) @ to_dense(model.dual_coef_).T
        assert_results_close(actual, expected + model.intercept_, model.tol / 2)
        for column, estimator in zip(y.T, model.estimators_, strict=True):
            assert (
                compute_max_kkt_gap(estimator, X, column, WEIGHT)
                <= estimator.kkt_gap_[0]
                <= model.tol
            )


@parametrize_labels
def test_results_on_every_device(device, y):
    model = OneVsRestSVC(probability=True).fit(X, y)
    rows = np.tile(X, (30, 1))  # so many that a GPU converts the decision values itself
    expected = model.predict(rows), model.predict_proba(rows)
    model.set_params(device=device)
    assert_results_close(model.predict(rows), expected[0])
    assert_results_close(model.predict_proba(rows), expected[1])


@pytest.mark.parametrize("kernel", ["rbf", "linear", "precomputed"])
@pytest.mark.parametrize("target_count", [1, 3])
def test_multi_output_gives_the_wrappers_results(kernel, target_count):
    rows = rbf_kernel(X) if kernel == "precomputed" else X
    y = TARGETS[:, :target_count]
    model = MultiOutputSVR(kernel=kernel, tol=1e-5).fit(rows, y, WEIGHT + 0.5)
    reference = MultiOutputRegressor(sklearn.svm.SVR(kernel=kernel, tol=1e-7)).fit(
        rows, y, WEIGHT + 0.5
    )
    assert_results_close(model.predict(rows), reference.predict(rows))
    assert_results_close(
        model.estimators_[-1].predict(rows), reference.estimators_[-1].predict(rows)
    )


def test_constant_labels_are_predicted_as_by_the_wrapper():
    y = np.column_stack([LABELS, np.zeros(len(X), int), np.ones(len(X), int)])
    options = {"probability": True, "random_state": 0, "class_weight": "balanced"}
    with pytest.warns(UserWarning, match=r"2 label\(s\), such as 3,"):
        model = OneVsRestSVC(**options).fit(X, y)
    with pytest.warns(UserWarning, match="is present in all"):
        reference = OneVsRestClassifier(SVC(**options)).fit(X, y)
    for method in "predict", "decision_function", "predict_proba":
        assert_results_close(getattr(model, method)(X), getattr(reference, method)(X))


def test_a_class_with_no_weight_is_never_predicted():
    with pytest.warns(UserWarning, match="such as 2,"):
        model = OneVsRestSVC(probability=True).fit(X, CLASSES, 1.0 * (CLASSES != 2))
    assert set(model.predict(X)) == {0, 1, 3}
    assert not model.predict_proba(X)[:, 2].any()


@pytest.mark.parametrize(
    "y", [*LABELS_BY_FORMAT.values(), TARGETS], ids=[*LABELS_BY_FORMAT, "targets"]
)
def test_saving_and_pickling(y, tmp_path):
    model = (MultiOutputSVR() if y is TARGETS else OneVsRestSVC(probability=True)).fit(X, y)
    gpusmo.save(model, tmp_path / "model.gsmo")
    for restored in gpusmo.load(tmp_path / "model.gsmo"), pickle.loads(pickle.dumps(model)):
        assert type(restored) is type(model)
        for method in {"predict", "predict_proba"} & set(dir(model)):
            assert_results_close(getattr(restored, method)(X), getattr(model, method)(X), 1e-12)
        assert_results_close(
            restored.estimators_[0].predict(X), model.estimators_[0].predict(X), 1e-12
        )


@pytest.mark.parametrize(
    ("estimator_class", "y", "message"),
    [
        (OneVsRestSVC, 2 * LABELS, "only 0 and 1, but it has 2"),
        (OneVsRestSVC, LABELS[1:], "inconsistent numbers"),
        (MultiOutputSVR, TARGETS[:, 0], "a column for each target"),
        (MultiOutputSVR, TARGETS * np.nan, "y contains NaN"),
    ],
)
def test_invalid_targets(estimator_class, y, message):
    with pytest.raises(ValueError, match=message):
        estimator_class().fit(X, y)


def test_weights_for_classes_are_not_mistaken_for_those_of_a_label_and_the_rest():
    with pytest.raises(ValueError, match=r"keys \[0, 1, 2\], but they must be 1 for a label"):
        OneVsRestSVC(class_weight={0: 1, 1: 2, 2: 3}).fit(X, CLASSES)


@pytest.mark.parametrize("estimator_class", [OneVsRestSVC, MultiOutputSVR])
def test_each_target_has_its_own_fit_status(estimator_class, tmp_path):
    y = np.column_stack([np.zeros(len(X), int), np.arange(len(X)) % 2])
    y[np.argmax(X[:, 0]), 0] = 1
    model = estimator_class(C=10)
    iteration_counts = model.fit(X, y).n_iter_
    with pytest.warns(ConvergenceWarning, match="in 1 of 2"):
        model.set_params(max_iter=int(iteration_counts.mean())).fit(X, y)
    gpusmo.save(model, tmp_path / "model")
    for fitted in model, gpusmo.load(tmp_path / "model"):
        assert fitted.fit_status_ == 1
        assert [estimator.fit_status_ for estimator in fitted.estimators_] == [0, 1]
