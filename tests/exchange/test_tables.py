"""Exporting a model that `gpusmo train` fitted on a table."""

import json

import numpy as np
import pandas as pd
import pytest

from gpusmo import load, to_onnx, to_sklearn
from tests.support.command import run_for_error, run_successfully
from tests.support.exchange import (
    FOUR_CLASS_LABELS,
    TARGETS,
    X,
    create_onnx_session,
    run_onnx,
    run_svm_predict,
    write_rows,
)

ROWS = X[:, :3] * [1, 100, 1e4]
TABLE = pd.DataFrame(ROWS, columns=["a", "b", "c"])


def predict_with_command():
    run_successfully("predict model train.csv -o predicted")
    return pd.read_csv("predicted", header=None, comment="p")[0].to_numpy()


def test_a_target_in_large_units():
    pytest.importorskip("onnx")
    TABLE.assign(target=2e5 + 5e4 * TARGETS["continuous"]).to_csv("train.csv", index=False)
    run_successfully("train train.csv --type svr -o model")
    expected, model = predict_with_command(), load("model")
    assert np.corrcoef(expected, TARGETS["continuous"])[0, 1] > 0.9
    run_successfully("export model -o model.onnx")
    run_successfully("export model -o model.txt")
    write_rows("test", model[:-1].transform(ROWS))
    for actual in run_onnx("model.onnx", TABLE)["variable"], to_sklearn(model).predict(TABLE):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_allclose(run_svm_predict("model.txt"), expected, rtol=1e-6)


def test_missing_values_and_excluded_columns():
    pytest.importorskip("onnx")
    incomplete_table = TABLE.mask(np.arange(360).reshape(120, 3) % 7 == 0)
    incomplete_table.assign(id=np.arange(120), label=FOUR_CLASS_LABELS).to_csv(
        "train.csv", index=False
    )
    run_successfully("train train.csv -o model")
    run_successfully("export model -o model.onnx")
    run_successfully("export model -o matrix.onnx --single-input")
    for exported, rows in [
        ("model.onnx", incomplete_table),
        (to_onnx(load("model")), incomplete_table),
        ("matrix.onnx", incomplete_table.to_numpy()),
    ]:
        actual = run_onnx(exported, rows)["label"]
        np.testing.assert_array_equal(actual, predict_with_command())
        names = create_onnx_session(exported).get_modelmeta().custom_metadata_map["feature_names"]
        assert json.loads(names) == ["a", "b", "c"]


def test_numeric_formats_reject_categories_and_the_later_steps_convert():
    table = TABLE.assign(colour=np.where(X[:, 3] > 0, "red", "blue"), label=FOUR_CLASS_LABELS)
    table.to_csv("train.csv", index=False)
    run_successfully("train train.csv -o model")
    for output in "model.onnx --single-input", "model.txt":
        assert "categories" in run_for_error(f"export model -o {output}")
    model = load("model")
    rows, expected = model[0].transform(table), model.predict(table)
    np.testing.assert_array_equal(to_sklearn(model[1:]).predict(rows), expected)
    pytest.importorskip("onnx")
    np.testing.assert_array_equal(run_onnx(to_onnx(model[1:]), rows)["label"], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numeric_missing_value_codes_are_never_exported_as_numbers(dtype):
    pytest.importorskip("onnx")
    table = TABLE.mask(np.arange(360).reshape(120, 3) % 7 == 0, -99.9)
    table.assign(label=FOUR_CLASS_LABELS).to_csv("train.csv", index=False)
    run_successfully("train train.csv --missing=-99.9 -o model")
    expected = load("model").decision_function(table)
    for single_input, rows in (True, table.to_numpy()), (False, table):
        exported = to_onnx(load("model"), dtype, single_input=single_input)
        np.testing.assert_allclose(run_onnx(exported, rows)["scores"], expected, atol=1e-3)
    assert "code(s) -99.9 as numbers" in run_successfully("export model -o model.txt").err
    actual = to_sklearn(load("model")).decision_function(table.astype(dtype))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_textual_missing_value_codes_convert_to_sklearn():
    TABLE.assign(label=FOUR_CLASS_LABELS).to_csv("train.csv", index=False)
    run_successfully("train train.csv --missing unknown -o model")
    np.testing.assert_array_equal(to_sklearn(load("model")).predict(TABLE), predict_with_command())
