"""The keys of model files and pickles are a stored format, which no renaming may change."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

from gpusmo import SVC, SVR, OneVsRestSVC, save
from gpusmo.io.encoding import TableEncoder
from gpusmo.io.model_file.container import read_container
from gpusmo.io.model_file.record import ModelRecord
from gpusmo.io.model_file.serializer import load_record, save_record
from gpusmo.io.readers.dataset import Schema
from gpusmo.io.readers.label_codec import LabelCodec
from gpusmo.io.readers.number_formats import NumberFormat
from gpusmo.io.scaling import FeatureScaler

y = np.arange(30) % 3
X = np.random.default_rng(0).normal(size=(30, 3)) + 2 * np.eye(3)[y]

FEATURE_KEYS = {"n_features", "feature_names"}
ESTIMATOR_KEYS = FEATURE_KEYS | {
    "type", "parameters", "n_samples", "kernel", "rounding", "norm", "trained_on", "converged",
}  # fmt: skip
SOLUTION_ARRAYS = {
    "support", "n_support", "coefficients", "intercepts", "kkt_gap", "dual_objective", "iterations",
}  # fmt: skip


def read_header(path):
    with open(path, "rb") as file:
        return read_container(file)[0]


def get_array_names(header):
    return {entry["name"] for entry in header["arrays"]}


@pytest.fixture
def record():
    encoder = TableEncoder().fit(X)
    schema = Schema(
        n_features=3,
        feature_names=["a", "b", "c"],
        label_name="kind",
        label_index=3,
        ignored_indices=[0],
        encoder=encoder,
        label_format=NumberFormat(decimal=",", thousands=".", unit="%"),
    )
    return ModelRecord(
        estimator=SVC(probability=True, random_state=0).fit(X, y),
        scaler=FeatureScaler("standard").fit(X),
        encoder=encoder,
        schema=schema,
        label_codec=LabelCodec("classification", ["0", "1", "2"]),
    )


def test_the_keys_of_a_file_with_every_step(record, tmp_path):
    save_record(record, tmp_path / "model.gsmo")
    header = read_header(tmp_path / "model.gsmo")
    assert header.keys() == {
        "written_by", "steps", "estimator", "encoder", "scaler", "conventions", "arrays",
    }  # fmt: skip
    assert header["steps"] == ["encode", "scale", "svm"]
    assert header["estimator"].keys() == ESTIMATOR_KEYS
    assert header["estimator"]["kernel"].keys() == {"name", "gamma", "degree", "coef0"}
    assert header["estimator"]["parameters"].keys() == SVC().get_params().keys() - {"device"}
    assert header["encoder"].keys() == FEATURE_KEYS | {
        "categorical", "categories", "medians", "missing_values", "number_formats", "ranges",
        "magnitudes", "present_fractions", "output",
    }  # fmt: skip
    assert header["scaler"].keys() == FEATURE_KEYS | {"type", "parameters", "output"}
    assert header["scaler"]["parameters"].keys() == {"method", "n_scaled"}
    assert header["conventions"] == {
        "layout": {
            "n_features": 3,
            "feature_names": ["a", "b", "c"],
            "label_name": "kind",
            "label_at": 3,
            "ignored_at": [0],
            "index_base": 1,
            "is_libsvm": False,
            "label_format": [",", ".", "%"],
            "scales_extra_columns": False,
        },
        "targets": {"task": "classification", "spellings": ["0", "1", "2"], "positive": None},
    }
    assert get_array_names(header) == SOLUTION_ARRAYS | {
        "vectors", "sigmoids", "classes", "class_weights", "scaler_center", "scaler_spread",
    }  # fmt: skip


def test_a_loaded_record_is_saved_with_the_same_bytes(record, tmp_path):
    save_record(record, tmp_path / "first.gsmo")
    loaded = load_record(tmp_path / "first.gsmo", "cpu")
    assert (loaded.svm_type, loaded.kernel) == ("c-svc", record.kernel)
    assert loaded.schema.encoder is loaded.encoder
    assert list(loaded.to_model(with_encoder=False)) == [loaded.scaler, loaded.estimator]
    save_record(loaded, tmp_path / "second.gsmo")
    assert (tmp_path / "second.gsmo").read_bytes() == (tmp_path / "first.gsmo").read_bytes()


def test_the_keys_of_a_sparse_one_vs_rest_model_with_text_labels(tmp_path):
    labels = np.array(["a", "b", "c"], object)[y]
    save(OneVsRestSVC().fit(sparse.csr_matrix(X), labels), tmp_path / "model.gsmo")
    header = read_header(tmp_path / "model.gsmo")
    assert header["estimator"].keys() == ESTIMATOR_KEYS | {"multilabel", "sparse_output", "classes"}
    assert get_array_names(header) == SOLUTION_ARRAYS | {
        "vector_values", "vector_columns", "vector_starts", "class_weights",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("scaler_class", "statistics"),
    [
        (StandardScaler, ["mean", "var", "scale"]),
        (MinMaxScaler, ["min", "scale", "data_min", "data_max", "data_range"]),
        (MaxAbsScaler, ["scale", "max_abs"]),
    ],
)
def test_the_arrays_of_scikit_learn_scalers(tmp_path, scaler_class, statistics):
    save(make_pipeline(scaler_class(), SVR()).fit(X, y), tmp_path / "model.gsmo")
    expected = {"vectors", "scaler_n_samples_seen", *(f"scaler_{name}" for name in statistics)}
    assert get_array_names(read_header(tmp_path / "model.gsmo")) == SOLUTION_ARRAYS | expected


@pytest.mark.parametrize(
    ("transformer_class", "expected"),
    [
        (FeatureScaler, {"method", "n_scaled", "n_features_in_", "center_", "spread_"}),
        (
            TableEncoder,
            {
                "columns", "categorical", "missing_values", "n_features_in_", "medians_",
                "number_formats_", "ranges_", "magnitudes_", "present_fractions_", "categories_",
            },
        ),
    ],
)  # fmt: skip
def test_the_pickled_attributes_of_the_transformers(transformer_class, expected):
    assert transformer_class().fit(X).__getstate__()["attributes"].keys() == expected
