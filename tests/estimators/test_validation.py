"""The shortcuts of input validation, against the functions of scikit-learn and NumPy."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score
from sklearn.utils import check_array

from gpusmo import SVC
from gpusmo.estimators.validation import NATIVE_DTYPES, check_rows, check_target, encode_labels

pd = pytest.importorskip("pandas")


@pytest.mark.parametrize(
    "dtypes",
    [
        ("float32", "float32"),
        ("float32", "int64"),
        ("bool", "float32"),
        ("bool", "bool"),
        ("uint8", "int8"),
        ("uint64", "int64"),
        ("float16", "float16"),
        ("Int64", "float32"),
        ("category", "float64"),
    ],
)
def test_frame_is_converted_as_by_scikit_learn(dtypes):
    values = np.random.default_rng(0).integers(0, 2, (6, 2))
    frame = pd.DataFrame(values, columns=["a", "b"]).astype(dict(zip("ab", dtypes, strict=True)))
    estimator = SVC()
    actual = check_rows(estimator, frame, reset=True)
    np.testing.assert_array_equal(actual, check_array(frame, dtype=NATIVE_DTYPES), strict=True)
    assert estimator.feature_names_in_.tolist() == ["a", "b"]
    assert estimator.n_features_in_ == 2


def test_array_is_checked_against_the_stored_features():
    estimator = SVC()
    check_rows(estimator, pd.DataFrame(np.eye(2), columns=["a", "b"]), reset=True)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        check_rows(estimator, np.eye(2), reset=False)
    check_rows(estimator, np.eye(3), reset=True)
    assert not hasattr(estimator, "feature_names_in_")
    with pytest.raises(ValueError, match="X has 2 features, but SVC is expecting 3"):
        check_rows(estimator, np.eye(2), reset=False)


def test_series_with_nan_is_rejected():
    with pytest.raises(ValueError, match="y contains NaN"):
        check_target(SVC(), pd.Series([0.0, np.nan]), 2)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, bool, str, object])
def test_labels_are_encoded_as_by_numpy(dtype):
    y = np.random.default_rng(0).integers(-3, 12, 50)
    y = y.astype(str).astype(object) if dtype is object else y.astype(dtype)
    for actual, expected in zip(encode_labels(y), np.unique(y, return_inverse=True), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.int64, np.float64, str])
def test_score_equals_accuracy_score(dtype):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2))
    y, y_with_unknown_label = (rng.integers(0, count, 40).astype(dtype) for count in (3, 4))
    model = SVC().fit(X, y)
    for labels in y, y_with_unknown_label:
        assert model.score(X, labels) == accuracy_score(labels, model.predict(X))


def test_score_rejects_continuous_targets():
    model = SVC().fit(np.eye(2), np.array([0.0, 1.0]))
    with pytest.raises(ValueError, match="continuous"):
        model.score(np.eye(2), np.array([0.5, 1.0]))
