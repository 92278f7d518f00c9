"""`predict`: changed exports, one prediction for each record, and exact output."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpusmo import load
from tests.support.command import run_for_error, run_for_json, run_successfully, write_csv
from tests.support.marks import mark_slow

RNG = np.random.default_rng(0)
INCOME, PLAN = RNG.integers(1000, 90000, 100), RNG.choice(["Monthly", "Yearly"], 100)
TABLE = pd.DataFrame(
    {"income": INCOME, "plan": PLAN, "label": (INCOME > 3e4) & (PLAN == "Monthly")}
)


@pytest.fixture(autouse=True)
def _train_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("t.csv", index=False)
    run_successfully("train t.csv -o m")


def write_changed_table(row_count=100, **columns):
    TABLE.assign(**columns)[:row_count].to_csv("new.csv", sep=";", index=False)


def test_a_comma_that_may_mark_thousands_is_not_guessed():
    write_changed_table(income=[f"{value:,}" for value in INCOME])
    assert "thousands separator" in run_for_error("predict m new.csv")
    assert (
        run_for_json("predict m new.csv --decimal .")["score"]
        == run_for_json("predict m t.csv")["score"]
    )
    assert "column 'income' has values around" in run_for_error("predict m new.csv --decimal ,")


def test_a_changed_export_stops_and_names_every_column():
    write_changed_table(income=None, plan=[plan[0] for plan in PLAN])
    message = run_for_error("predict m new.csv")
    assert "'income' has no values; column 'plan' has only unseen values" in message
    assert "--allow-drift" in message
    assert run_for_json("predict m new.csv --allow-drift")["n_samples"] == 100
    assert "differs from the training data" in run_successfully("train t.csv --test new.csv").err


@pytest.mark.parametrize(("row_count", "factor"), [(19, 1000), (100, 10), mark_slow(100, 0.1)])
def test_a_short_file_or_a_moderate_change_does_not_stop(row_count, factor):
    write_changed_table(row_count, income=INCOME * factor)
    assert run_for_json("predict m new.csv")["n_samples"] == row_count


def test_a_one_class_model_stops_only_for_a_column_with_no_values():
    run_successfully("train t.csv --type one-class -o m")
    write_changed_table(income=INCOME * 1000, plan="Weekly")
    assert set(run_successfully("predict m new.csv").out.split()) == {"-1"}
    write_changed_table(plan=None)
    assert "'plan' has no values" in run_for_error("predict m new.csv")


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("column_count", [1, mark_slow(2), mark_slow(3)])
def test_predictions_are_as_many_as_records(column_count, has_header):
    rng = np.random.default_rng(column_count)
    names = [*"abc"][:column_count]
    rows = pd.DataFrame(rng.normal(size=(30, column_count)), columns=names)
    rows.assign(target=rows.a).to_csv("numbers.csv", index=False)
    run_successfully("train numbers.csv --type svr -o m")
    for empty_rows in [0], [7], [0, 1, 6, 7], rng.choice(8, 3), []:
        new = rows[:8].mask(rng.random((8, column_count)) < 0.1)
        new.iloc[empty_rows] = np.nan
        text = new.to_csv(index=False, header=has_header).replace('""', "")
        Path("new.csv").write_text(text)
        for option, row_count in ("", 8), ("--limit 7", 7):
            actual = np.array(run_successfully(f"predict m new.csv {option}").out.split(), float)
            np.testing.assert_allclose(actual, load("m").predict(new[:row_count]), atol=1e-6)


def test_rows_with_no_values_are_counted_in_a_warning():
    Path("new.csv").write_text("income,plan\n-,-\n5000,\n,Yearly\n,\n")
    assert "2 row(s) of new.csv have no value" in run_successfully("predict m new.csv --quiet").err


def test_a_table_without_names_is_matched_by_position():
    TABLE.to_csv("bare.csv", index=False, header=False)
    assert run_for_json("train bare.csv --label-column last --folds 3 -o bare")["cv_score"] > 0.9
    assert (
        run_for_json("predict bare bare.csv")["score"] == run_for_json("predict m t.csv")["score"]
    )
    frame = TABLE[["income", "plan"]]
    assert load("bare").predict(frame).tolist() == load("m").predict(frame).tolist()


def test_an_empty_first_column_of_a_file_without_names_is_a_feature():
    Path("new.csv").write_text(",Monthly\n,Yearly\n")
    assert run_successfully("predict m new.csv").out.split() == ["True", "False"]


def test_an_output_never_replaces_another_model():
    write_csv("numbers.csv", income=INCOME, label=INCOME > 3e4)
    run_successfully("train numbers.csv -o other")
    run_successfully("export other -o exported")
    for command in "predict m t.csv -o other", "predict m t.csv -o exported", "export other -o m":
        assert "is a saved model" in run_for_error(command)
    assert "cannot write .xlsx" in run_for_error("predict m t.csv -o p.xlsx")
    run_successfully("export other -o exported")
    run_successfully("train t.csv -o other")


@pytest.mark.parametrize("name", ["customer_id", "incme", "9"])
def test_a_mistyped_id_is_an_error(name):
    (TABLE.assign(id=7) if name == "customer_id" else TABLE).to_csv("new.csv", index=False)
    assert f"no column '{name}' for --id" in run_for_error(f"predict m new.csv --id {name}")


def test_exact_output():
    ids = ["+1-555-0001", "-Nx3-a", "007"]
    write_csv("new.csv", id=ids, income=INCOME[:3], plan=PLAN[:3])
    result = run_successfully("predict m new.csv --id id --quiet")
    assert "'+1-555-0001" in result.out
    assert "2 cell(s) were changed" in result.err
    command = "predict m new.csv --id id --decision-values --quiet"
    assert run_successfully(f"{command} -o p.tsv --no-escape").err == ""
    assert run_successfully(f"{command} -o p.parquet").err == ""
    expected = load("m").decision_function(TABLE[:3])
    for table in pd.read_csv("p.tsv", sep="\t", dtype={"id": str}), pd.read_parquet("p.parquet"):
        assert table.id.tolist() == ids
        np.testing.assert_allclose(table.decision, expected, rtol=1e-7)
