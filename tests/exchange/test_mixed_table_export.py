"""Exported models of tables with categories give the predictions of the originals."""

import importlib.metadata
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

from gpusmo import SVC, SVR, load, to_onnx, to_sklearn
from gpusmo.io.encoding import TableEncoder
from gpusmo.io.scaling import make_scaler
from tests.support.command import run_successfully
from tests.support.exchange import (
    FOUR_CLASS_LABELS,
    X,
    assert_onnx_agrees,
    assert_same_results,
    create_onnx_session,
    pickle_without_gpusmo,
    run_onnx,
)

onnx = pytest.importorskip("onnx")

TABLE = pd.DataFrame(
    {
        "colour": np.array(["red", "dark blue", "Green"])[FOUR_CLASS_LABELS % 3],
        "length": X[:, 0],
        "zone": np.array([10, 20, 30])[np.arange(120) % 3],
        "mass": 1000 * X[:, 1],
    }
).mask(np.arange(480).reshape(120, 4) % 11 == 0)


def corrupt_table(table, categorical_names):
    """Return `table` with missing values, unseen categories and other spellings."""
    rng = np.random.default_rng(0)
    table = table.copy()
    for name in categorical_names:
        cells = table[name].astype("str")
        for replacement in "unseen", "?", " " + cells.str.upper():
            cells = cells.mask(rng.random(len(cells)) < 0.1, replacement)
        table[name] = cells
    return table.mask(rng.random(table.shape) < 0.1)


def assert_exports_agree(table):
    """Export the file `model`, and compare on a corrupted copy of `table`."""
    model = load("model")
    encoder = model[0]
    rows = corrupt_table(table, encoder.feature_names_in_[list(encoder.categorical)])
    run_successfully("export model -o model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    inputs = create_onnx_session("model.onnx").get_inputs()
    assert [declaration.name for declaration in inputs] == encoder.feature_names_in_.tolist()
    assert_onnx_agrees("model.onnx", model, rows, atol=model[-1].tol)
    assert_onnx_agrees(to_onnx(model, np.float64), model, rows, atol=1e-6)
    if model[-1].kernel in ("linear", "rbf"):
        assert_same_results(pickle_without_gpusmo(to_sklearn(model)), model, rows, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        "--probability",
        "--type svr --kernel laplacian",
        pytest.param("--type nu-svc --nu 0.8 --scale minmax", marks=pytest.mark.slow),
        pytest.param("--type one-class --scale none --kernel linear", marks=pytest.mark.slow),
        pytest.param("--ignore length,mass --kernel tanimoto", marks=pytest.mark.slow),
    ],
)
def test_a_generated_table(options):
    TABLE.assign(label=FOUR_CLASS_LABELS).to_csv("train.csv", index=False)
    run_successfully(f"train train.csv --categorical zone {options} -o model")
    assert_exports_agree(TABLE)


def test_the_palmer_penguins():
    path = Path(__file__).parent / "files" / "penguins.csv"
    run_successfully(f"train {path} --label-column species --probability -o model")
    assert_exports_agree(pd.read_csv(path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("diamonds", "--label-column cut"),
        ("midwest", "--label-column inmetro --probability"),
        ("mpg", "--label-column hwy --type svr --categorical cyl"),
        ("msleep", "--label-column sleep_total --type nu-svr --kernel laplacian"),
        ("txhousing", "--label-column month --categorical year --kernel linear"),
    ],
)
def test_real_tables(name, options):
    try:
        package = importlib.metadata.distribution("plotnine")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("This test needs the data files of the package plotnine.")
    table = pd.read_csv(package.locate_file(f"plotnine/data/{name}.csv"))
    table = table.sample(min(len(table), 800), random_state=0)
    table[::2].to_csv("train.csv", index=False)  # so that the other rows have unseen categories
    run_successfully(f"train train.csv {options} -o model")
    assert_exports_agree(table)


def fit_pipeline(table, estimator):
    model = make_pipeline(TableEncoder(categorical=(0, 2)), make_scaler("standard"), estimator)
    return model.fit(table, FOUR_CLASS_LABELS)


def test_column_names_that_outputs_and_tensors_have():
    table = TABLE.set_axis(["label", "output_label", "isnan_1", "scores"], axis=1)
    model = fit_pipeline(table, SVC(kernel="laplacian"))
    exported = to_onnx(model, np.float64)
    onnx.checker.check_model(exported, full_check=True)
    outputs = run_onnx(exported, table)
    assert list(outputs) == ["output_output_label", "output_scores"]
    np.testing.assert_array_equal(outputs["output_output_label"], model.predict(table))
    np.testing.assert_allclose(outputs["output_scores"], model.decision_function(table))


@pytest.mark.parametrize(
    ("column_names", "input_names"),
    [
        (None, ["x0", "x1", "x2", "x3"]),
        (("", "x0", "größe (cm)", "x0"), ["x0_", "x0", "größe (cm)", "x3"]),
    ],
)
def test_columns_without_a_name(column_names, input_names):
    rows = TABLE.to_numpy(object)
    model = make_pipeline(TableEncoder(column_names, (0, 2)), make_scaler("standard"), SVR())
    model.fit(rows, FOUR_CLASS_LABELS)
    actual = run_onnx(to_onnx(model, np.float64), TABLE.set_axis(input_names, axis=1))
    np.testing.assert_allclose(actual["variable"], model.predict(rows))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        assert_same_results(to_sklearn(model), model, rows)


def test_an_infinite_number_stops_the_run():
    with pytest.raises(Exception, match="A numeric column contains infinity"):
        run_onnx(to_onnx(fit_pipeline(TABLE, SVR())), TABLE.assign(mass=np.inf))


def test_scikit_learn_takes_columns_by_name_and_keeps_data_frames():
    model = make_pipeline(TableEncoder(categorical=(0, 2)), make_scaler("standard"), SVC())
    model.set_output(transform="pandas").fit(TABLE, FOUR_CLASS_LABELS)
    converted = to_sklearn(model)
    rows = TABLE.iloc[::-1, ::-1].assign(extra=1)
    pd.testing.assert_frame_equal(converted[0].transform(rows), model[0].transform(rows))
    assert_same_results(converted, model, rows)


def test_a_median_that_equals_a_missing_value_code():
    table = pd.DataFrame({"a": [4, 6, 5, np.nan]})
    model = make_pipeline(TableEncoder(missing_values=("5",)), SVR()).fit(table, [0, 1, 2, 3])
    assert to_sklearn(model)[0].transform(table).ravel().tolist() == [4, 6, 5, 5]
