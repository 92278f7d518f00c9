"""Values and columns that a table reader can misread with no sign of it."""

import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.datasets import dump_svmlight_file, load_digits

from gpusmo import SVC, load, save
from tests.support.command import run_for_error, run_for_json, run_successfully, write_csv

FILES = Path(__file__).parent / "files"
A, B = np.random.default_rng(0).normal(size=(2, 200)).round(3)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def test_column_means_do_not_set_gamma():
    write_csv("t.csv", height=(170 + 8 * A).round(), year=(1990 + 10 * B).round(), label=A + B > 0)
    assert run_for_json("train t.csv --folds 5")["cv_score"] > 0.95


@pytest.mark.parametrize("scale", ["auto", "minmax"])
def test_a_one_class_model_sees_a_constant_column_change(scale):
    write_csv("normal.csv", latency=200 + 30 * A, load=0.4 + B / 20, failures=0)
    write_csv("attack.csv", latency=200 + A[:30], load=0.4, failures=5000)
    run_successfully(f"train normal.csv --type one-class --nu 0.05 --scale {scale} -o m")
    assert run_successfully("predict m attack.csv").out.split() == ["-1"] * 30


def test_a_scaled_one_class_model_sees_a_new_libsvm_column():
    dump_svmlight_file(np.column_stack([A, B]), np.ones(200), "normal", zero_based=False)
    Path("new").write_text("1 1:0.5 2:0.5\n1 1:0.5 2:0.5 3:5000\n")
    run_successfully("train normal --type one-class --nu 0.05 --scale standard -o m")
    assert run_successfully("predict m new").out.split() == ["1", "-1"]


def test_a_classifier_ignores_a_column_that_was_constant():
    write_csv("t.csv", a=A, batch=7, label=A > 0)
    write_csv("new.csv", a=A, batch=90, label=A > 0)
    assert run_for_json("train t.csv --test new.csv")["test_score"] > 0.95


def test_a_zero_based_file_with_an_empty_first_column_is_never_shifted():
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = X[:300], X[300:400], y[:300], y[300:400]
    save(model := SVC().fit(X, y), "python.gsmo")
    dump_svmlight_file(X, y, "train.svm")
    dump_svmlight_file(X_test, y_test, "test.svm")
    np.savez("test.npz", X=X_test, y=y_test)
    np.savetxt("test.csv", X_test, "%d", ",")
    expected = model.score(X_test, y_test)
    assert "--index-base" in run_for_error("predict python.gsmo test.svm")
    assert run_for_json("predict python.gsmo test.svm --index-base 0")["score"] == expected
    run_successfully("train train.svm -o assumed.gsmo")
    for arguments in "test.npz", "test.csv":
        assert "--index-base 0" in run_for_error(f"predict assumed.gsmo {arguments}")
    run_successfully("train train.svm --index-base 0 -o stated.gsmo")
    for path in "test.npz", "test.svm":
        assert run_for_json(f"predict stated.gsmo {path}")["score"] == expected


@pytest.mark.parametrize("zero_based", [False, True])
def test_a_libsvm_file_can_settle_its_index_base(zero_based):
    save(SVC().fit(X := np.column_stack([A, B]), A > 0), "m")
    dump_svmlight_file(X, A > 0, "t.svm", zero_based=zero_based)
    expected = np.where(load("m").predict(X), "True", "False").tolist()
    assert run_successfully("predict m t.svm").out.split() == expected


@pytest.mark.parametrize("scale", ["auto", "none"])
def test_a_loaded_model_takes_columns_by_name(scale):
    write_csv("t.csv", a=A, b=B, label=(A > 0) * 1)
    run_successfully(f"train t.csv --scale {scale} -o m")
    frame, model = pd.read_csv("t.csv"), load("m")
    assert model.score(frame[["b", "a"]], frame.label) == model.score(frame, frame.label) > 0.98


def test_codes_that_are_equal_as_numbers_stay_different(rng):
    code = rng.choice(["250.0", "250.00", "V10", "401.1", "401.10", "7"], 200)
    write_csv("t.csv", code=code, a=A, label=np.isin(code, ["250.0", "401.1"]))
    assert run_for_json("train t.csv --categorical code --folds 3 -o m")["cv_score"] == 1
    indicators = load("m")[0].transform({"code": ["250", "7.0", "v10"], "a": [0, 0, 0]})[:, 1:]
    assert indicators.sum(axis=1).tolist() == [0, 1, 1]  # 250 equals two categories


@pytest.mark.parametrize("row_count", [500, 6000])
def test_long_codes_and_leading_zeros_survive_in_a_file_of_any_length(rng, row_count):
    index = rng.integers(4, size=row_count)
    write_csv(
        "t.csv", id=np.arange(row_count), user_id=np.arange(row_count) * 3,
        zone=np.array(["01", "02"])[index % 2], code=9 * 10**17 + 1 + index, w=0.5,
    )  # fmt: skip
    result = run_for_json("train t.csv --categorical code -o m")
    assert (result["n_features"], result["train_score"]) == (5, 1)
    assert set(run_successfully("predict m t.csv").out.split()) == {"01", "02"}


def test_categorical_labels_are_not_merged():
    write_csv("t.csv", a=np.arange(40) % 4 + 0.5, label=["1.1", "1.10", "1", "01"] * 10)
    assert run_for_json("train t.csv --categorical label -o m")["train_score"] == 1
    assert run_successfully("predict m t.csv").out.split()[:4] == ["1.1", "1.10", "1", "01"]


def test_a_category_matches_under_a_decimal_comma(rng):
    dose = rng.choice([0.5, 1.5, 2.25], 200)
    write_csv("t.csv", dose=dose, a=A, label=dose == 1.5)
    pd.read_csv("t.csv").to_csv("new.csv", sep=";", decimal=",", index=False)
    run_successfully("train t.csv --categorical dose -o m")
    assert run_for_json("predict m new.csv --decimal ,")["score"] == 1


@pytest.mark.parametrize("name", ["joined_bom.csv", "bom_every_line.csv", "header_again.csv"])
def test_joined_files_have_two_classes(name):
    result = run_for_json(f"train {FILES / name}")
    assert (list(result["report"]["classes"]), result["n_samples"]) == (["cold", "warm"], 24)


@pytest.mark.parametrize(
    "arguments", ["comma_values.txt", "comma_targets.txt", "comma_targets.txt --type svr"]
)
def test_decimal_commas_in_libsvm_text_are_named(arguments):
    assert "decimal commas" in run_for_error(f"train {FILES}/{arguments}")


def test_a_missing_value_code_is_named():
    command = f"train {FILES}/sentinel.csv --type svr --label-column gas --folds 5"
    assert "--missing=-999," in run_for_error(command)
    assert "'-999' is no label" in run_for_error(f"{command} --missing -999")
    assert run_for_json(f"{command} --missing none")["n_samples"] == 150


def test_missing_value_codes_are_stored_in_the_model():
    a = np.select([A > 1.5, A < -1.5], [-999, -998], A)
    write_csv("t.csv", a=a, b=B, label=B > 0)
    assert "--missing=-999,-998," in run_for_error("train t.csv")
    run_successfully("train t.csv --missing=-999,-998 -o m")
    assert load("m")[0].transform([[-999, 0]])[0, 0] == np.median(a[a > -9])
    write_csv("new.csv", a=["-999.0", "-998", ""], b=0.5)
    assert (
        len(set(run_successfully("predict m new.csv --decision-values").out.splitlines()[1:])) == 1
    )
    np.save("new.npy", [[-999, 0.5], [np.nan, 0.5]])
    assert (
        len(set(run_successfully("predict m new.npy --decision-values").out.splitlines()[1:])) == 1
    )
    write_csv("new.csv", a=[-77, -77, 1], b=0.5)
    assert "--missing=-77," in run_for_error("predict m new.csv")


def test_a_missing_value_code_among_later_targets_is_named():
    write_csv("t.csv", a=A, target=A)
    write_csv("new.csv", a=A, target=np.where(A > 1.5, -999, A))
    run_successfully("train t.csv --type svr -o m")
    assert "--missing=-999," in run_for_error("predict m new.csv")
    assert run_for_json("predict m new.csv --missing -999")["score"] > 0.95


def test_ordinary_negative_values_are_no_codes():
    write_csv("t.csv", sign=np.sign(A), vote=np.sign(A.round()), b=B.round(), label=A > 0)
    assert run_for_json("train t.csv")["train_score"] == 1


def test_na_can_be_a_class():
    write_csv("t.csv", a=A, label=np.where(A > 0, "NA", "EU"))
    assert "--missing" in run_for_error("train t.csv")
    run_successfully("train t.csv --missing none -o m")
    assert list(run_for_json("predict m t.csv")["report"]["classes"]) == ["EU", "NA"]


@pytest.mark.parametrize("name", ["thousands.csv", "thousands_only.csv"])
def test_thousands_separators_and_percent_signs_train(name):
    frame = pd.read_csv(FILES / name, dtype=str)
    frame.replace("[,%]", "", regex=True).to_csv("clean.csv", index=False)
    options = "--type svr --label-column close"
    result = run_for_json(f"train {FILES / name} {options} -o m")
    assert result["report"] == run_for_json(f"train clean.csv {options}")["report"]
    expected = np.array(run_successfully(f"predict m {FILES / name}").out.split(), float)
    np.testing.assert_allclose(load("m").predict(frame), expected)


def test_a_single_row_is_read_by_the_stored_number_format():
    write_csv(
        "t.csv", ";", a=["1.250,5", "900", "3.000", "12"], b=["0,5", "1,125"] * 2, y=[*"uvuv"]
    )
    run_successfully("train t.csv -o m")
    assert load("m")[0].transform({"a": ["1.250"], "b": ["1,250"]}).tolist() == [[1250, 1.25]]
    write_csv("new.csv", ";", a=["1.250"], b=["1,250"])
    actual = float(run_successfully("predict m new.csv --decision-values").out.split(",")[-1])
    assert actual == pytest.approx(load("m").decision_function([[1250, 1.25]])[0])


def test_a_percent_sign_must_match_the_training_data():
    write_csv("t.csv", rate=["1%", "2.5%", "8%", "9%"], label=[*"uuvv"])
    run_successfully("train t.csv -o m")
    assert "'0.08' is not in the training data's unit (%)" in run_for_error(
        f"predict m {write_csv('new.csv', rate=[0.08])}"
    )


def test_a_few_values_with_a_bound_are_categories():
    run_successfully(f"train {FILES}/three_plus.csv -o m")
    assert load("m")[0].categories_ == [["1", "2", "3", "4+"]]


def test_the_header_is_the_row_that_holds_the_label_name():
    path = FILES / "numbers_above_header.csv"
    result = run_for_json(f"train {path} --label-column state -o m")
    assert (result["features"], result["n_samples"]) == (["start", "pulse", "swing"], 24)
    assert run_for_json(f"predict m {path}")["score"] == result["train_score"]


def test_advice_names_only_what_the_command_lacks():
    warning = run_successfully(f"train {FILES}/noise.csv --type svr --folds 4").err.splitlines()[-1]
    assert "worse than predicting the mean. Try gpusmo search." in warning


def test_an_integer_quantity_is_not_treated_as_classes():
    write_csv("t.csv", a=A, label=(50 + 12 * A).round())
    assert "--type svr" in run_for_error("train t.csv")


def test_parquet_logical_types_train():
    ids = pa.array([bytes([k] * 16) for k in range(200)], pa.uuid())
    frame = pd.DataFrame(
        {"month": pd.period_range("2000-01", periods=200, freq="M").repeat(2)[:200]}
    )
    frame["band"] = pd.arrays.IntervalArray.from_arrays((A > 0) * 1, (A > 0) + 1)
    table = pa.Table.from_pandas(frame)
    columns = {
        "id": ids,
        "payload": pa.array([f'{{"k": {k}}}' for k in range(200)], pa.json_()),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.column_stack([A, B])),
        "price": pa.array(A + 5).cast(pa.decimal128(9, 3)),
        "half": pa.array(B.astype(np.float16)),
        "label": pa.array((A > 0) * 1),
    }
    for name, cells in columns.items():
        table = table.append_column(name, cells)
    pq.write_table(table, "t.parquet")
    result = run_for_json("train t.parquet -o m")
    assert result["features"] == ["month", "band", "tensor[0]", "tensor[1]", "price", "half"]
    assert (result["left_out"], result["train_score"]) == (["id", "payload"], 1)
    assert (
        "01010101-0101-0101-0101-010101010101,"
        in run_successfully("predict m t.parquet --id id").out
    )


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!"])
def test_an_error_cell_of_a_workbook_is_named(error):
    book = openpyxl.Workbook()
    for row in ["a", "label"], *[[1, "u"], [error, "v"], [2, "v"]] * 4:
        book.active.append(row)
    book.save("t.xlsx")
    assert f"line 3, column 1 ('a'): '{error}'" in run_for_error("train t.xlsx")
    assert "median (4 missing)" in run_successfully(f"train t.xlsx --missing '{error}'").err


def test_numeric_cells_of_a_workbook_stay_exact_beside_decimal_commas():
    frame = pd.DataFrame({"a": [1.234, 950], "b": ["0,5", "1.200"], "label": [*"uv"]})
    frame.to_excel(file := io.BytesIO(), index=False)
    Path("t.xlsx").write_bytes(file.getvalue())
    run_successfully("train t.xlsx -o m")
    assert load("m")[0].ranges_ == [(1.234, 950), (0.5, 1200)]


@pytest.mark.parametrize(
    ("name", "repeat_count", "is_feature"),
    [("orderid", 1, False), ("CUSTOMERID", 1, False), ("patientid", 4, False), ("paid", 1, True)],
)
def test_an_identifier_needs_no_separator_in_its_name(name, repeat_count, is_feature):
    values = (np.arange(200) // repeat_count) ** 2
    write_csv("t.csv", **{name: values}, a=A, label=np.repeat(["old", "new"], 100))
    assert (name in run_for_json("train t.csv")["features"]) == is_feature


@pytest.mark.parametrize(("code", "code_count"), [(9999, 20), (99.9, 5), (-999, 1)])
def test_a_distant_value_of_nines_gets_a_warning(code, code_count):
    write_csv("t.csv", a=np.where(np.arange(200) < code_count, code, A), b=B, label=A > 0)
    assert f"give --missing={code}." in run_successfully("train t.csv").err
    result = run_successfully(f"train t.csv --missing={code}")
    assert "Warning" not in result.err
    assert f"({code_count} missing)" in result.err


@pytest.mark.parametrize("heading", ["", "All", "Gesamt"])
def test_a_row_of_totals_is_found_under_any_heading(heading):
    table = pd.DataFrame({"name": [f"shop {k}" for k in range(200)], "a": A + 5, "target": B + 9})
    table.loc[200] = [heading, *table[["a", "target"]].sum().round(2)]
    table.to_csv("t.csv", index=False)
    assert "line 202 is the total" in run_for_error("train t.csv --type svr")


def test_a_data_frame_of_fractions_in_place_of_percentages_gets_a_warning():
    percentages = 50 + 10 * A
    write_csv("t.csv", rate=[f"{value:.2f}%" for value in percentages], b=B, label=A > 0)
    run_successfully("train t.csv -o m")
    predictions = load("m").predict(pd.DataFrame({"rate": percentages, "b": B}))
    assert np.mean(predictions == (A > 0).astype(str)) > 0.95
    with pytest.warns(UserWarning, match="'rate'.* multiply the column by 100"):
        load("m").predict(pd.DataFrame({"rate": percentages / 100, "b": B}))


def test_long_codes_that_pandas_rounded_get_a_warning():
    codes = np.select([A > 0, B > 0], ["123456789012345678", "123456789012345679"], "")
    write_csv("t.csv", code=codes, b=B, label=np.where(A > 0, "yes", "no"))
    run_successfully("train t.csv --categorical code -o m")
    table = pd.read_csv("t.csv", dtype=str, keep_default_na=False)
    assert load("m").score(table, table["label"]) == 1
    with pytest.warns(UserWarning, match="dtype=str"):
        load("m").predict(pd.read_csv("t.csv"))
