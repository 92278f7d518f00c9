"""ONNX Runtime runs every exported model."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

import gpusmo
from gpusmo import SVC, SVR, from_sklearn, load, save, to_onnx
from gpusmo.imports import load_module
from gpusmo.io.scaling import make_scaler
from tests.support.command import run_for_error, run_successfully
from tests.support.exchange import (
    FOUR_CLASS_LABELS,
    TARGETS,
    X_TEST,
    X,
    assert_onnx_agrees,
    create_onnx_session,
    fit_estimator,
    parametrize_containers,
    parametrize_models,
    parametrize_svm_types,
    run_onnx,
    write_rows,
)

onnx = pytest.importorskip("onnx")


def get_input_type(exported):
    return create_onnx_session(exported).get_inputs()[0].type


@parametrize_models
def test_onnx_runtime_gives_gpusmos_predictions(name, target, kernel, container):
    model = fit_estimator(gpusmo, name, target, kernel, container)
    exported = to_onnx(model, np.float64)
    onnx.checker.check_model(exported, full_check=True)
    assert_onnx_agrees(exported, model)


@parametrize_svm_types
def test_onnx_runtime_gives_an_imported_models_predictions(name, target):
    sklearn_model = fit_estimator(svm, name, target)
    exported = to_onnx(from_sklearn(sklearn_model))
    assert get_input_type(exported) == "tensor(float)"
    assert_onnx_agrees(exported, sklearn_model, atol=1e-5)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("two", {}),
        ("four", {}),
        ("four", {"break_ties": True}),
        ("four", {"decision_function_shape": "ovo"}),
        ("four", {"class_weight": {0: 0}}),
    ],
    ids=str,
)
def test_probabilities_ties_and_empty_classes(target, options):
    model = fit_estimator(gpusmo, "SVC", target, C=30, probability=True, random_state=0, **options)
    assert_onnx_agrees(to_onnx(model, np.float64), model)


@pytest.mark.parametrize(
    "names",
    [["ant", "b c", "猫", ""], np.array(list("abcd"), object), [1, 2, 3, 2**60], [0.0, 1, 2, 5]],
    ids=["text", "objects", "large", "floats"],
)
def test_labels_keep_their_values(names):
    model = SVC().fit(X, np.array(names)[np.arange(120) % 4])
    assert_onnx_agrees(to_onnx(model, np.float64), model)
    model.fit(X, FOUR_CLASS_LABELS > 1)
    assert run_onnx(to_onnx(model), X_TEST)["label"].dtype == bool


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, bool])
@parametrize_containers
def test_vectors_of_every_type(dtype, container):
    model = SVC().fit(container(np.abs(X).astype(dtype)), FOUR_CLASS_LABELS)
    assert_onnx_agrees(to_onnx(model, np.float64), model)


@pytest.mark.parametrize(
    "scaler",
    [
        *map(make_scaler, ["unit", "minmax", "standard"]),
        StandardScaler(),
        StandardScaler(with_mean=False),
        StandardScaler(with_std=False),
        StandardScaler(with_mean=False, with_std=False),
        MinMaxScaler((2, 5), clip=True),
        MaxAbsScaler(clip=True),
        MaxAbsScaler(),
    ],
    ids=str,
)
def test_every_scaling(scaler):
    # A column is constant in training only, and test values lie outside the training range.
    train, test = (
        np.column_stack([3 * X + 1, np.ones(120)]),
        np.column_stack([5 * X_TEST, X_TEST[:, 0]]),
    )
    model = make_pipeline(clone(scaler), SVR()).fit(train, FOUR_CLASS_LABELS)
    assert_onnx_agrees(to_onnx(model, np.float64), model, test)
    assert get_input_type(to_onnx(model)) == "tensor(float)"


def test_a_precomputed_kernel_and_no_support_vectors():
    model = SVC(kernel="precomputed").fit(rbf_kernel(X), FOUR_CLASS_LABELS)
    assert_onnx_agrees(to_onnx(model), model, rbf_kernel(X_TEST, X))
    model = SVR().fit(X, np.full(120, 2.5))
    assert_onnx_agrees(to_onnx(model), model)


def add_timestamps(rows):
    """Turn the first feature into a Unix time, of which float32 keeps every 128th second."""
    return rows * [100, 1, 1, 1, 1, 1] + [1.7e9, 0, 0, 0, 0, 0]


def add_large_codes(rows):
    """Add 1e9 to the last feature of every second row."""
    return rows + np.outer(np.arange(len(rows)) % 2, [0, 0, 0, 0, 0, 1e9])


@pytest.mark.parametrize(
    ("model", "transform"),
    [
        (make_pipeline(StandardScaler(), SVR()), add_timestamps),
        (make_pipeline(make_scaler("minmax"), SVR()), lambda rows: rows * 1e-60),
        (make_pipeline(make_scaler("minmax"), SVR()), lambda rows: rows * 1e60),
        (SVR(gamma=1e-4), add_timestamps),
        (SVR(gamma=0.2), add_large_codes),
    ],
    ids=["scaled times", "tiny", "huge", "times", "codes"],
)
def test_rows_that_float32_would_change_are_taken_in_float64(model, transform):
    model.fit(transform(X), TARGETS["continuous"])
    exported = to_onnx(model)
    assert get_input_type(exported) == "tensor(double)"
    assert_onnx_agrees(exported, model, transform(X_TEST), atol=1e-7)
    with pytest.raises(ValueError, match="float64 input"):
        to_onnx(model, np.float32)


def test_float32_is_checked_between_distant_support_vectors():
    rows = 1e5 + 10 * np.arange(20.0)[:, None]
    model = SVR(gamma=0.5).fit(rows, np.arange(20) % 2)
    between = rows + 1.003
    assert np.abs(model.predict(np.float32(between)) - model.predict(between)).max() > 5e-4
    assert get_input_type(to_onnx(model)) == "tensor(double)"


def make_coordinates(rows):
    """Return float32 latitudes and longitudes within one city."""
    return (0.02 * rows[:, :2] + [40.7, -122.4]).astype(np.float32)


@pytest.mark.parametrize(
    "scaler",
    [
        MinMaxScaler(),
        MinMaxScaler((-1, 1), clip=True),
        StandardScaler(),
        StandardScaler(with_mean=False),
        MaxAbsScaler(),
        *map(make_scaler, ["unit", "minmax", "standard"]),
    ],
    ids=str,
)
def test_a_float32_pipeline_is_scaled_with_its_own_rounding(scaler):
    train, test = make_coordinates(X), make_coordinates(X_TEST)
    gamma = 1 / clone(scaler).fit_transform(train).var(axis=0, dtype=np.float64).sum()
    model = make_pipeline(clone(scaler), SVC(C=100, gamma=gamma)).fit(train, FOUR_CLASS_LABELS > 1)
    save(model, "model")
    for pipeline in model, load("model"):
        exported = to_onnx(pipeline)
        assert get_input_type(exported) == "tensor(float)"
        assert_onnx_agrees(exported, model, test, atol=1e-4)
    assert_onnx_agrees(to_onnx(model, np.float64), model, test.astype(np.float64), atol=1e-4)


def test_an_imported_float32_pipeline_is_scaled_with_its_own_rounding():
    model = make_pipeline(MinMaxScaler(), svm.SVC(C=100)).fit(
        make_coordinates(X), FOUR_CLASS_LABELS > 1
    )
    assert_onnx_agrees(to_onnx(from_sklearn(model)), model, make_coordinates(X_TEST), atol=1e-6)


def test_a_model_too_ill_conditioned_for_float32_sums_is_accurate():
    model = SVR(C=1e6, gamma=1e-3).fit(X, TARGETS["continuous"])
    rows = X_TEST.astype(np.float32)
    kernel = rbf_kernel(rows, model.support_vectors_, 1e-3).astype(np.float32)
    float32_predictions = kernel @ np.float32(model.dual_coef_[0]) + model.intercept_
    assert np.abs(float32_predictions - model.predict(rows)).max() > 5 * model.tol
    assert_onnx_agrees(to_onnx(model), model, rows, atol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_rows_that_are_not_finite_stop_the_run(value):
    with pytest.raises(Exception, match="X contains NaN or infinity"):
        run_onnx(
            to_onnx(SVC().fit(X, FOUR_CLASS_LABELS)), np.vstack([X_TEST, [0, 0, value, 0, 0, 0]])
        )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_rows_that_are_not_finite_stop_a_runtime_that_clamps_indices(value):
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class Gather(OpRun):
        def _run(self, values, indices, axis=None):
            return (np.take(values, indices, axis, mode="clip"),)

    model = SVC().fit(X, FOUR_CLASS_LABELS)
    evaluator = ReferenceEvaluator(to_onnx(model, np.float64), new_ops=[Gather])
    np.testing.assert_array_equal(evaluator.run(["label"], {"X": X_TEST})[0], model.predict(X_TEST))
    with np.errstate(invalid="ignore"), pytest.raises(ValueError, match="cannot reshape"):
        evaluator.run(["label"], {"X": np.vstack([X_TEST, [0, 0, value, 0, 0, 0]])})


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        (SVC(kernel=rbf_kernel), FOUR_CLASS_LABELS, "callable kernel"),
        (svm.SVC(), FOUR_CLASS_LABELS, "sklearn.svm"),
        (make_pipeline(PCA(2), StandardScaler(), SVC()), FOUR_CLASS_LABELS, "with a PCA"),
        (SVC(), FOUR_CLASS_LABELS.astype("datetime64[ns]"), "labels such as"),
    ],
)
def test_errors_name_the_unsupported_part(model, labels, message):
    model.fit(X, labels)
    with pytest.raises(ValueError, match=message):
        to_onnx(model)


def test_wide_sparse_models():
    rows = sparse.csr_matrix(X)
    rows.resize(120, 20_000)
    assert to_onnx(SVC().fit(rows, FOUR_CLASS_LABELS)).ByteSize() < 1e6
    rows.resize(120, 3_000_000)
    with pytest.raises(ValueError, match="3,000,000 features are over the limit of 2 GB"):
        to_onnx(SVC().fit(rows, FOUR_CLASS_LABELS))


def test_the_command_exports_with_the_scaling_and_the_names():
    table = pd.DataFrame(9 * X, columns=list("abcdef")).assign(
        label=np.char.add("c", FOUR_CLASS_LABELS.astype(str))
    )
    table.to_csv("train.csv", index=False)
    run_successfully("train train.csv --scale standard --probability -o model")
    text = run_successfully("export model -o model.ONNX").out
    assert "float32" in text
    assert "label, probabilities, scores" in text
    test_table = pd.DataFrame(9 * X_TEST, columns=list("abcdef"))
    assert_onnx_agrees("model.ONNX", load("model"), test_table, atol=1e-5)
    metadata = create_onnx_session("model.ONNX").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["feature_names"]) == list("abcdef")
    assert json.loads(metadata["classes"]) == ["c-2", "c0", "c3", "c7"]
    assert "float64" in run_successfully("export model -o model.onnx --dtype float64").out
    assert get_input_type("model.onnx") == "tensor(double)"


def test_the_command_explains_the_labels_of_the_positive_option():
    write_rows("train", X, FOUR_CLASS_LABELS)
    run_successfully("train train --positive 3 -o model")
    assert "\n1 = 3\n-1 = any other label\n" in run_successfully("export model -o model.onnx").out


def test_the_command_exports_a_libsvm_model_with_the_given_feature_count():
    save(model := SVC().fit(X * [1, 1, 1, 1, 0, 0], FOUR_CLASS_LABELS), "model.gsmo")
    run_successfully("export model.gsmo -o model")
    run_successfully("export model -o model.onnx --features 6 --index-base 1")
    assert_onnx_agrees("model.onnx", model, atol=1e-5)


def test_a_failed_export_changes_no_file(monkeypatch):
    save(make_pipeline(StandardScaler(), SVC()).fit(add_timestamps(X), FOUR_CLASS_LABELS), "model")
    Path("model.onnx").write_text("old")
    assert "float64" in run_for_error("export model -o model.onnx --dtype float32")
    assert "--range" in run_for_error("export model -o model.onnx --range range")
    assert "--dtype" in run_for_error("export model -o model.txt --dtype float64")
    assert "--single-input" in run_for_error("export model -o model.txt --single-input")
    monkeypatch.delitem(sys.modules, "gpusmo.io.converters.onnx_graph", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    load_module.cache_clear()
    assert "[onnx]" in run_for_error("export model -o model.onnx")
    assert Path("model.onnx").read_text() == "old"
