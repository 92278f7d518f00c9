import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

from gpusmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM, load, save
from gpusmo.io.model_file.container import read_container
from gpusmo.io.scaling import make_scaler

y = np.arange(45) % 3
X = np.random.default_rng(0).normal(size=(45, 4)) + 2 * np.eye(4)[y]
X[X < -0.5] = 0
METHODS = ["predict", "decision_function", "predict_proba", "score_samples"]


@pytest.fixture
def round_trip(tmp_path):
    def save_and_load(model):
        save(model, tmp_path / "model.gsmo")
        return load(tmp_path / "model.gsmo")

    return save_and_load


def assert_same_value(actual, expected):
    assert sparse.issparse(actual) == sparse.issparse(expected)
    if sparse.issparse(expected):
        actual, expected = actual.toarray(), expected.toarray()
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_same_model(loaded, model, rows):
    assert type(loaded) is type(model)
    for method in METHODS:
        assert hasattr(loaded, method) == hasattr(model, method)
        if hasattr(model, method):
            assert_same_value(getattr(loaded, method)(rows), getattr(model, method)(rows))
    steps = zip(loaded, model, strict=True) if isinstance(model, Pipeline) else [(loaded, model)]
    for actual, expected in steps:
        assert actual.get_params() == expected.get_params()
        # An attribute that a later change adds to `fit` fails here until the format holds it.
        assert vars(actual).keys() == vars(expected).keys()
        for name in dir(expected):
            if name.endswith("_") and not name.startswith("_") and hasattr(expected, name):
                assert_same_value(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid"])
@pytest.mark.parametrize("convert_rows", [np.asarray, sparse.csr_matrix])
def test_every_estimator_survives_a_round_trip(round_trip, estimator_class, kernel, convert_rows):
    model = estimator_class(kernel=kernel, degree=2, coef0=0.25).fit(convert_rows(X), y)
    assert_same_model(round_trip(model), model, convert_rows(X))


@pytest.mark.parametrize(
    "parameters",
    [
        {"C": np.inf},
        {"C": np.float32(2), "degree": np.int64(2), "shrinking": np.False_},
        {"probability": True, "random_state": 3},
        {"class_weight": {0: 2, np.int64(1): 0.0, 2.0: 1, "absent": 1, None: 2, (1, 2): 3}},
        {"class_weight": "balanced", "break_ties": True},
        {"decision_function_shape": "ovo", "cache_size": 50, "n_jobs": 1, "max_time": np.inf},
        {"solver": "platt"},
    ],
    ids=str,
)
def test_parameters(round_trip, parameters):
    model = SVC(**parameters).fit(X, y)
    assert_same_model(round_trip(model), model, X)


def test_a_random_state_continues_its_sequence(round_trip):
    model = SVC(probability=True, random_state=np.random.RandomState(1)).fit(X, y)
    assert round_trip(model).random_state.rand() == model.random_state.rand()


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["cat", "größe\n", "猫"]),
        np.array(["a", "b", "c\0"], object),
        np.array([-1.0, 2.0, 8.0], np.float32),
        np.array([0, 1, 2**64 - 1], np.uint64),
        np.array([False, True, True]),
        np.array([b"a", b"b", b"\xff"]),
        np.array([datetime.date(2020, 1, day) for day in (1, 2, 3)], "M8[D]"),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_keep_their_type(round_trip, classes):
    model = SVC(class_weight={classes.tolist()[0]: 2}).fit(X, classes[y])
    assert_same_model(round_trip(model), model, X)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, bool, np.int64])
def test_vectors_keep_their_type(round_trip, dtype):
    rows = np.asfortranarray(abs(X * 3).astype(dtype))
    model = SVC().fit(rows, y)
    assert_same_model(round_trip(model), model, rows)


def test_precomputed_kernel(round_trip):
    model = SVC(kernel="precomputed", probability=True).fit(X @ X.T, y)
    assert_same_model(round_trip(model), model, X[:7] @ X.T)


@pytest.mark.parametrize("convert_rows", [np.asarray, sparse.csr_matrix])
def test_no_support_vectors(round_trip, convert_rows):
    model = SVR().fit(convert_rows(X), np.full(len(X), 3.0))
    assert len(model.support_) == 0
    assert_same_model(round_trip(model), model, convert_rows(X))


def test_a_million_columns_stay_sparse(round_trip, tmp_path):
    rows = sparse.hstack([sparse.csr_matrix((45, 10**6)), X], format="csr")
    model = make_pipeline(make_scaler("unit"), SVC()).fit(rows, y)
    assert_same_value(round_trip(model).decision_function(rows), model.decision_function(rows))
    assert (tmp_path / "model.gsmo").stat().st_size < 10_000


def test_feature_names_are_still_checked(round_trip):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = SVC().fit(frame, y)
    assert_same_model(round_trip(model), model, frame)
    with pytest.raises(ValueError, match="feature names"):
        round_trip(model).predict(frame[list("dcba")])


@pytest.mark.parametrize(
    "scaler",
    [
        *map(make_scaler, ["unit", "minmax", "standard"]),
        StandardScaler(),
        StandardScaler(with_mean=False),
        StandardScaler(with_mean=False, with_std=False),
        StandardScaler().set_output(transform="pandas"),
        MinMaxScaler((-2, 3), clip=True),
        MaxAbsScaler(),
    ],
    ids=str,
)
def test_pipelines(round_trip, scaler):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(constant=7.0)
    model = Pipeline([("first", clone(scaler)), ("last", SVC(probability=True))]).fit(frame, y)
    loaded = round_trip(model)
    assert list(loaded.named_steps) == ["first", "last"]
    assert_same_model(loaded, model, frame * 2)


def test_a_search_is_saved_as_its_best_model(round_trip):
    outer_search = GridSearchCV(make_pipeline(MaxAbsScaler(), SVC()), {"svc__C": [1, 3]}, cv=2).fit(
        X, y
    )
    assert_same_model(round_trip(outer_search), outer_search.best_estimator_, X)
    inner_search = make_pipeline(MaxAbsScaler(), GridSearchCV(SVC(), {"C": [1, 3]}, cv=2)).fit(X, y)
    assert_same_value(
        round_trip(inner_search).decision_function(X), inner_search.decision_function(X)
    )


def test_a_passthrough_step_is_omitted(round_trip):
    model = Pipeline([("scale", "passthrough"), ("svm", SVC())]).fit(X, y)
    assert_same_model(round_trip(model), model[1:], X)


def test_the_caller_of_load_selects_the_device(tmp_path, device):
    model = SVC(device=device).fit(X, y)
    save(model, tmp_path / "m")
    for requested_device in ("cpu", device):
        loaded = load(tmp_path / "m", device=requested_device)
        assert (loaded.device, loaded.device_) == (requested_device, model.device_)
        assert_same_value(loaded.predict(X), model.predict(X))


def test_conventions_and_bytes_survive_a_second_save(tmp_path):
    conventions = {"names": ["é", None], "float": "1", "dict": {"base": 0}}
    save(SVC().fit(X, y), tmp_path / "a", conventions)
    model = load(tmp_path / "a")
    with open(tmp_path / "a", "rb") as file:
        actual = read_container(file)[0]["conventions"]
    assert actual == conventions
    save(pickle.loads(pickle.dumps(model)), tmp_path / "b", actual)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: SVC(kernel=lambda a, b: a @ b.T).fit(X, y), "callable kernel.*precomputed"),
        (lambda: svm.SVC().fit(X, y), "sklearn.svm.*gpusmo's estimators"),
        (lambda: make_pipeline(PCA(), SVC()).fit(X, y), "PCA.*StandardScaler"),
        (lambda: make_pipeline(MaxAbsScaler(), PCA(), SVC()).fit(X, y), "3 steps"),
        (lambda: GridSearchCV(SVC(), {"C": [1]}, cv=2, refit=False).fit(X, y), "refitted"),
        (lambda: SVC().fit(X, y).set_params(kernel="precomputed"), "changed after fitting"),
        (lambda: SVC().fit(X, y).set_params(C=-1), "'C' parameter"),
        (lambda: "model.gsmo", "model comes first"),
    ],
)
def test_an_unsupported_model_is_rejected_and_the_old_file_stays(tmp_path, make_model, message):
    (tmp_path / "m").write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        save(make_model(), tmp_path / "m")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_an_unfitted_model_and_non_json_conventions_are_rejected(tmp_path):
    with pytest.raises(NotFittedError):
        save(SVC(), tmp_path / "m")
    with pytest.raises(ValueError, match="JSON"):
        save(SVC().fit(X, y), tmp_path / "m", {"labels": {1}})
