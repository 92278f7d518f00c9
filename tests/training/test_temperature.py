"""Temperature scaling of the sigmoids of three or more classes."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss

from gpusmo import SVC, NuSVC, OneVsRestSVC, load, save
from gpusmo.training import calibration, temperature
from gpusmo.training.temperature import fit_temperature
from tests.support.samples import make_blobs

DIGITS, DIGIT_LABELS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(DIGITS))
X, y = DIGITS[ORDER[:120]], DIGIT_LABELS[ORDER[:120]]
X_TEST, y_test = DIGITS[ORDER[120:720]], DIGIT_LABELS[ORDER[120:720]]
OPTIONS = {"probability": True, "random_state": 0}
parametrize_classifiers = pytest.mark.parametrize("estimator_class", [SVC, NuSVC, OneVsRestSVC])


def make_log_odds(sample_count, class_count, true_temperature, seed=0):
    """Return log odds against labels that are drawn from softmax(logits / `true_temperature`)."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(sample_count, class_count))
    labels = np.argmax(logits / true_temperature + rng.gumbel(size=logits.shape), axis=1)
    return logits - logits[np.arange(sample_count), labels, None], labels


def fit_on_all_classes(log_odds, weight=None):
    weight = np.ones(len(log_odds)) if weight is None else weight
    return fit_temperature(log_odds, np.ones(log_odds.shape[1], bool), weight)


def get_sigmoids(estimator):
    return estimator.get_fitted_state().model.sigmoids


def fit_without_temperature(estimator_class, *arguments, **options):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(temperature, "fit_temperature", lambda *_: 1.0)
        return estimator_class(**OPTIONS, **options).fit(*arguments)


@pytest.mark.parametrize(("true_temperature", "expected"), [(0.2, 0.2), (0.7, 0.7), (3, 1)])
def test_the_temperature_that_generated_the_labels_is_recovered_up_to_1(true_temperature, expected):
    log_odds, _ = make_log_odds(10_000, 7, true_temperature)  # several chunks
    assert fit_on_all_classes(log_odds) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_the_temperature_minimises_the_weighted_loss_with_the_prior(seed):
    log_odds, labels = make_log_odds(60, 3 + seed, 0.3, seed)
    weight = np.random.default_rng(seed).exponential(size=60)
    prior_fraction = 5 / (5 + weight.sum() ** 2 / (weight**2).sum())
    targets = prior_fraction * softmax(log_odds, axis=1)
    targets[np.arange(60), labels] += 1 - prior_fraction

    def compute_loss(value):
        return -weight @ (targets * log_softmax(log_odds / value, axis=1)).sum(axis=1)

    expected = minimize_scalar(compute_loss, bounds=(0.05, 1), method="bounded").x
    assert fit_on_all_classes(log_odds, weight) == pytest.approx(expected, rel=1e-3)
    assert fit_on_all_classes(log_odds, 1e200 * weight) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("value", [-np.inf, -1e9, -1.0, -1e-12, 0.0, 1e9, np.nan])
def test_extreme_log_odds_give_a_temperature_in_range(value):
    log_odds = np.full((30, 4), value)
    log_odds[:, 0] = 0
    assert 1 / 32 <= fit_on_all_classes(log_odds) <= 1


@parametrize_classifiers
def test_confidence_matches_accuracy_with_few_rows_per_class(estimator_class):
    model = estimator_class(**OPTIONS).fit(X, y)
    baseline = fit_without_temperature(estimator_class, X, y)
    actual = model.predict_proba(X_TEST)
    accuracy = np.mean(actual.argmax(axis=1) == y_test)
    assert actual.max(axis=1).mean() == pytest.approx(accuracy, abs=0.05)
    assert log_loss(y_test, actual) < 0.9 * log_loss(y_test, baseline.predict_proba(X_TEST))
    factors = get_sigmoids(model)[0] / get_sigmoids(baseline)[0]
    np.testing.assert_allclose(get_sigmoids(model), factors[0] * get_sigmoids(baseline))


@pytest.mark.slow
def test_confidence_matches_accuracy_with_sixty_classes():
    rows, labels = make_blobs(900, 60, 6)
    actual = SVC(C=10, **OPTIONS).fit(rows[:600], labels[:600]).predict_proba(rows[600:])
    accuracy = np.mean(actual.argmax(axis=1) == labels[600:])
    assert actual.max(axis=1).mean() == pytest.approx(accuracy, abs=0.07)


@pytest.mark.parametrize("estimator_class", [SVC, OneVsRestSVC])
def test_every_device_fits_the_same_temperature(device, estimator_class):
    rows, labels = make_blobs(45, 3)
    expected = estimator_class(device="cpu", tol=1e-5, **OPTIONS).fit(rows, labels)
    actual = estimator_class(device=device, tol=1e-5, **OPTIONS).fit(rows, labels)
    np.testing.assert_allclose(get_sigmoids(actual), get_sigmoids(expected), atol=1e-2)


@pytest.mark.parametrize(
    ("estimator_class", "labels", "options"),
    [
        (SVC, y % 2, {}),
        (SVC, y % 3, {"class_weight": {1: 0}}),
        (OneVsRestSVC, y % 2, {}),
        (OneVsRestSVC, np.eye(3)[y % 3], {}),
    ],
    ids=["two classes", "two weighted classes", "one function", "indicators"],
)
def test_only_three_or_more_exclusive_classes_are_scaled(estimator_class, labels, options):
    actual = estimator_class(**OPTIONS, **options).fit(X, labels)
    expected = fit_without_temperature(estimator_class, X, labels, **options)
    np.testing.assert_array_equal(get_sigmoids(actual), get_sigmoids(expected))


@pytest.mark.filterwarnings("ignore:.*their prediction is constant")
@parametrize_classifiers
def test_a_class_with_no_weight_does_not_change_the_temperature(estimator_class):
    is_kept = y != 3
    options = {"gamma": 1e-3, "tol": 1e-6, **OPTIONS}
    actual = estimator_class(**options).fit(X, y, 7.0 * is_kept).predict_proba(X_TEST)
    reference = estimator_class(**options).fit(X[is_kept], y[is_kept], 7.0)
    assert not actual[:, 3].any()
    np.testing.assert_allclose(np.delete(actual, 3, 1), reference.predict_proba(X_TEST), atol=1e-3)


@pytest.mark.parametrize("estimator_class", [SVC, OneVsRestSVC])
def test_sample_weights_count_in_the_temperature(estimator_class):
    noisy_labels = np.where(np.arange(len(y)) % 3, y, (y + 1) % 10)
    weight = np.where(noisy_labels == y, 1, 1e-6)
    model = estimator_class(C=10, **OPTIONS).fit(X, noisy_labels, weight)
    baseline = fit_without_temperature(estimator_class, X, noisy_labels, weight, C=10)
    assert get_sigmoids(model)[0, 0] / get_sigmoids(baseline)[0, 0] > 1.3


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("estimator_class", [SVC, OneVsRestSVC])
@pytest.mark.parametrize("class_sizes", [[1] * 10, [2] * 10, [3] * 10, [1, 1, 2, 3, 4] + [30] * 5])
@pytest.mark.slow
def test_tiny_classes_do_not_increase_the_loss(estimator_class, class_sizes):
    indices = np.concatenate(
        [np.flatnonzero(y_test == label)[:size] for label, size in enumerate(class_sizes)]
    )
    arguments = X_TEST[indices], y_test[indices]
    actual = estimator_class(C=10, **OPTIONS).fit(*arguments).predict_proba(X)
    baseline = fit_without_temperature(estimator_class, *arguments, C=10).predict_proba(X)
    is_in_distribution = np.take(class_sizes, y) == max(class_sizes)
    losses = [
        -np.log(p[np.arange(len(y)), y])[is_in_distribution].mean() for p in (actual, baseline)
    ]
    assert losses[0] <= losses[1]


@pytest.mark.parametrize("estimator_class", [SVC, OneVsRestSVC])
@pytest.mark.slow
def test_the_chunk_size_does_not_change_the_sigmoids(monkeypatch, estimator_class):
    expected = get_sigmoids(estimator_class(**OPTIONS).fit(X, y))
    for module in calibration, temperature:
        monkeypatch.setattr(module, "_CHUNK_ENTRY_COUNT", 97)
    np.testing.assert_allclose(get_sigmoids(estimator_class(**OPTIONS).fit(X, y)), expected, 1e-5)


def test_a_scaled_model_is_stored_in_the_first_format_version(tmp_path):
    model = SVC(**OPTIONS).fit(X, y)
    save(model, path := tmp_path / "model.gsmo")
    assert int.from_bytes(path.read_bytes()[8:12], "little") == 1
    np.testing.assert_array_equal(load(path).predict_proba(X_TEST), model.predict_proba(X_TEST))
