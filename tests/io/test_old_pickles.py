"""Pickles of every release must load. Add samples to models/, and never regenerate one."""

import copy
import io
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import gpusmo
from gpusmo import SVC, SVRSearch, load, save
from gpusmo.estimators import pickling
from gpusmo.io.encoding import TableEncoder
from gpusmo.io.scaling import FeatureScaler
from gpusmo.training import temperature

PICKLES = sorted((Path(__file__).parent / "models").glob("pickles-*/*.pkl"))
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture(params=PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def sample(request):
    """The unpickled model, its training data, some new rows, and what it gave when pickled."""
    path = request.param
    case = json.loads((path.parent / "expected.json").read_text())[path.stem]
    data = json.loads((path.parent / "data.json").read_text())
    training_rows = np.array(data["X"])
    convert_rows = {
        "dense": np.array,
        "sparse": sparse.csr_matrix,
        "precomputed": lambda rows: rows @ training_rows.T,
    }[case["form"]]
    model = pickle.loads(path.read_bytes())
    X = convert_rows(training_rows)
    y = np.array(data[case["target"]])
    if path.stem == "unfitted":
        with pytest.raises(NotFittedError):
            model.predict(X)
        model.fit(X, y)
    # Only a stored solution is exact. A new fit may stop anywhere within tol.
    atol = 0.01 if path.stem == "unfitted" else 1e-6
    return SimpleNamespace(
        model=model, X=X, y=y, rows=convert_rows(data["rows"]), atol=atol, **case
    )


def assert_same(actual, expected, atol):
    actual = actual.toarray() if sparse.issparse(actual) else actual
    if np.size(expected) and np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, atol=atol)
    else:
        assert np.asarray(actual).tolist() == expected


def assert_same_results(model, sample, atol):
    for method, expected in sample.results.items():
        assert_same(getattr(model, method)(sample.rows), expected, atol)


def test_a_stored_pickle_keeps_its_attributes_and_predictions(sample):
    estimator = sample.model[-1] if isinstance(sample.model, Pipeline) else sample.model
    for name, expected in sample.attributes.items():
        assert_same(getattr(estimator, name), expected, 1e-6)
    assert_same_results(sample.model, sample, sample.atol)
    if hasattr(sample, "score"):
        assert sample.model.score(sample.X, sample.y) == pytest.approx(
            sample.score, abs=sample.atol
        )


def test_a_stored_pickle_and_its_clone_can_be_refitted(sample, monkeypatch):
    # The samples predate temperature scaling, which changes the probabilities of a new fit.
    monkeypatch.setattr(temperature, "fit_temperature", lambda *_: 1.0)
    for model in (clone(sample.model), sample.model):
        assert_same_results(model.fit(sample.X, sample.y), sample, 0.01)


def test_a_stored_pickle_can_be_saved_and_pickled_again(sample, tmp_path):
    assert_same_results(pickle.loads(pickle.dumps(sample.model)), sample, sample.atol)
    if not callable(getattr(sample.model, "kernel", None)):  # a model file holds no code
        save(sample.model, tmp_path / "model.gsmo")
        assert_same_results(load(tmp_path / "model.gsmo"), sample, sample.atol)


def test_a_new_pickle_names_only_public_classes(sample):
    pickled_classes = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            pickled_class = super().find_class(module, name)
            pickled_classes.add(pickled_class)
            return pickled_class

    sample.model.predict(sample.rows)  # so that there are caches to omit
    Recorder(io.BytesIO(pickle.dumps(sample.model))).load()
    gpusmo_classes = {cls for cls in pickled_classes if cls.__module__.startswith("gpusmo")}
    assert gpusmo_classes
    assert gpusmo_classes <= {
        FeatureScaler,
        TableEncoder,
        *(getattr(gpusmo, name) for name in gpusmo.__all__),
    }
    assert {cls for cls in pickled_classes if cls.__module__.startswith("sklearn")} <= {
        Pipeline,
        StandardScaler,
    }


def test_a_stored_pickle_can_be_copied_and_memory_mapped(sample, tmp_path):
    joblib.dump(sample.model, path := tmp_path / "model.joblib")
    for model in (copy.copy(sample.model), copy.deepcopy(sample.model), joblib.load(path, "r")):
        assert_same_results(model, sample, sample.atol)


@pytest.mark.parametrize("model", [SVC(), SVRSearch(), FeatureScaler()], ids=repr)
def test_a_later_version_is_rejected(monkeypatch, model):
    with monkeypatch.context() as later_release:
        later_release.setattr(type(model), "_pickle_version", 99)
        data = pickle.dumps(model)
    with pytest.raises(pickle.UnpicklingError, match=r"in version 99 .* Upgrade gpusmo"):
        pickle.loads(data)


def test_a_reader_of_version_1_rejects_only_the_encoder(monkeypatch):
    estimator, encoder = map(pickle.dumps, (SVC(C=3), TableEncoder(missing_values=("-999",))))
    monkeypatch.setattr(pickling, "VERSION", 1)
    assert pickle.loads(estimator).C == 3
    with pytest.raises(pickle.UnpicklingError, match="TableEncoder was pickled in version 2"):
        pickle.loads(encoder)


def test_a_kernel_of_a_later_release_is_rejected():
    data = pickle.dumps(SVC(kernel="sigmoid").fit([[0], [1]], [0, 1]))
    with pytest.raises(pickle.UnpicklingError, match=r"kernel 'novelty'.* Upgrade gpusmo"):
        pickle.loads(data.replace(b"sigmoid\x94", b"novelty\x94"))


def test_the_present_version_has_samples():
    assert f"pickles-version-{pickling.VERSION}" in {path.parent.name for path in PICKLES}


class Subclass(SVC):
    pass


def test_a_subclass_keeps_the_attributes_that_its_user_added():
    model = Subclass().fit([[0], [1]], [0, 1])
    model.note, model.classes_ = "kept", np.array(["no", "yes"])
    model_copy = copy.deepcopy(model)
    assert (type(model_copy), model_copy.note, model_copy.predict([[1]]).tolist()) == (
        Subclass,
        "kept",
        ["yes"],
    )
