"""`--groups` and `--time-column`, and that `train` reproduces the best score of `search`."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import svm
from sklearn.datasets import load_wine
from sklearn.model_selection import StratifiedGroupKFold, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpusmo import load
from tests.support.command import run_for_error, run_for_json, run_successfully, write_csv
from tests.support.marks import mark_slow

RNG = np.random.default_rng(0)
PERSON = np.repeat(np.arange(60), 4)
TRAITS = RNG.normal(size=(60, 12))[PERSON] + RNG.normal(size=(240, 12)) / 20
LABELS = RNG.integers(2, size=60)[PERSON]
COLUMNS = {f"trait_{k}": TRAITS[:, k] for k in range(12)} | {"label": LABELS}
REFERENCE = make_pipeline(StandardScaler(), svm.SVC(C=10, tol=1e-6))
DAYS = pd.date_range("2023-11-20", periods=240)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("name", "option"), [("id", ""), ("person", "--groups person")])
@pytest.mark.parametrize("command", ["train", mark_slow("search")])
def test_rows_of_one_group_stay_in_one_fold(command, name, option):
    write_csv("t.csv", **{name: PERSON}, **COLUMNS)
    folds = StratifiedGroupKFold(4, shuffle=True, random_state=0)
    expected = cross_val_score(REFERENCE, TRAITS, LABELS, groups=PERSON, cv=folds).mean()
    result = run_for_json(f"{command} t.csv --folds 4 -C 10 --gamma scale --tol 1e-6 {option}")
    assert result["cv_score"] == pytest.approx(expected)
    assert (result["cv_score"] < 0.7, result["left_out"]) == (True, [name])


def test_held_out_rows_are_whole_groups_unless_that_is_turned_off():
    write_csv("t.csv", patient_id=[f"P{k}" for k in PERSON], **COLUMNS)
    assert "keep equal values of 'patient_id' together" in run_successfully("train t.csv").err
    result = run_for_json("train t.csv -C 10 --test-size 0.5")
    assert (result["n_samples"], result["test_score"] < 0.7) == (120, True)
    assert run_for_json("train t.csv -C 10 --test-size 0.25 --groups none")["test_score"] > 0.9


def test_two_repeated_identifiers_need_a_choice():
    write_csv("t.csv", user_id=PERSON, item_id=np.arange(240) % 50, **COLUMNS)
    assert "'user_id', 'item_id' of t.csv repeat" in run_for_error("train t.csv --folds 3")
    assert run_for_json("train t.csv --folds 3 --groups user_id")["cv_score"] < 0.7


@pytest.mark.parametrize(
    "times",
    [
        mark_slow(DAYS),
        DAYS.strftime("%d.%m.%Y"),
        mark_slow(DAYS.strftime("%m/%d/%y %I:%M %p")),
        np.arange(240) * 2.5,
    ],
    ids=["ISO", "day first", "month first", "numbers"],
)
def test_time_folds_train_on_earlier_rows(times):
    frame = pd.DataFrame({"when": times, **COLUMNS})
    frame.sample(frac=1, random_state=0).to_csv("t.csv", index=False)
    options = "t.csv --time-column when -C 10 --tol 1e-6"
    expected = cross_val_score(REFERENCE, TRAITS, LABELS, cv=TimeSeriesSplit(3)).mean()
    assert run_for_json(f"train {options} --folds 3")["cv_score"] == pytest.approx(expected)
    expected = REFERENCE.fit(TRAITS[:180], LABELS[:180]).score(TRAITS[180:], LABELS[180:])
    assert run_for_json(f"train {options} --test-size 0.25")["test_score"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("date_format", ["%m.%Y", mark_slow("%d%m%Y"), mark_slow("%m%d%Y")])
def test_dates_that_look_like_numbers_are_ordered_as_dates(date_format):
    scores = []
    for written_format in "%Y-%m-%d", date_format:
        dates = pd.date_range("1995-01-01", periods=240, freq="ME").strftime(written_format)
        write_csv("t.csv", when=dates, **COLUMNS)
        scores.append(run_for_json("train t.csv --time-column when --folds 3")["cv_score"])
    assert scores[0] == scores[1]


def test_rows_of_equal_time_stay_together():
    write_csv("t.csv", year=np.arange(240) // 100, **COLUMNS)
    assert run_for_json("train t.csv --time-column year --test-size 0.25")["n_samples"] == 100
    assert "at least 4 distinct values" in run_for_error("train t.csv --time-column year --folds 3")


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["01/02/2024", "02/01/2024"], "the day or the month first"),
        (["2024-01-02", "soon"], "line 3, column 1 ('when'): 'soon'"),
        (["2024-01-02", ""], "is no time"),
    ],
)
def test_times_with_no_certain_order_are_named(times, cause):
    write_csv("t.csv", when=times * 120, **COLUMNS)
    assert cause in run_for_error("train t.csv --time-column when --folds 2")


@pytest.mark.parametrize("option", ["--folds 2", "--test-size 0.7"])
def test_a_split_that_leaves_one_class_is_named(option):
    write_csv("t.csv", when=DAYS, a=TRAITS[:, 0], label=np.repeat(["old", "new"], [200, 40]))
    assert "all have the class 'old'" in run_for_error(f"train t.csv --time-column when {option}")


@pytest.mark.filterwarnings("always::sklearn.exceptions.FitFailedWarning")
@pytest.mark.parametrize(
    ("period", "options"),
    [(0, ""), (2, "--scoring roc_auc"), mark_slow(2, "--probability --scoring neg_log_loss")],
)
def test_a_fold_without_a_score_is_excluded_from_the_mean(period, options):
    times = np.arange(240)
    values = np.where(times // 60 == period, -2.5, np.random.default_rng(0).normal(size=240))
    write_csv("t.csv", when=times, a=values, label=np.where(values > 0, "high", "low"))
    result = run_successfully(f"search t.csv --time-column when --folds 3 {options} --json")
    assert "the mean of only 2 of the 3 folds" in result.err
    summary = json.loads(result.out)
    assert summary["best_score"] > (-0.2 if "log_loss" in options else 0.9)
    result = run_successfully(summary["train_command"].removeprefix("gpusmo ") + " --json")
    assert "the mean of only 2 of the 3 folds" in result.err
    assert json.loads(result.out)["cv_score"] == pytest.approx(summary["best_score"])


@pytest.mark.slow
def test_the_best_parameters_of_a_search_give_its_score():
    load_wine(as_frame=True).frame.to_csv("wine.csv", index=False)
    result = run_for_json("search wine.csv")
    options = "-C {C} --gamma {gamma}".format(**result["best_params"])
    assert (
        run_for_json(f"train wine.csv {options} --folds 5")["cv_score"]
        == result["best_score"]
        > 0.97
    )


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        mark_slow(0, "t.csv --label-column kind --ignore price --scoring balanced_accuracy"),
        (1, "t.csv --label-column kind --ignore price --kernel chi2,rbf,linear -C 1,10"),
        mark_slow(2, "t.csv --label-column kind --time-column price --class-weight balanced"),
        mark_slow(3, "t.csv --label-column price --type svr"),
        mark_slow(4, "t.csv --label-column price --type svr -C 3,30 --groups shop --test-size 0.2"),
        (5, "t.csv --label-column price --type svr --kernel chi2,rbf --missing=-1 --has-header"),
        mark_slow(6, "t.csv --label-column price --type svr --scale minmax --tol 0.5"),
        mark_slow(7, "t.npz --type svr"),
    ],
)
def test_the_command_that_a_search_prints_gives_its_score_and_its_model(seed, options):
    rng = np.random.default_rng(seed)
    size, age = rng.uniform(30, 200, 90).round(1), rng.integers(0, 4000, 90)
    price = (size * 2e3 - age * 20 + rng.normal(0, 3e4, 90)).round() + 2e5
    kind = np.where(size + rng.normal(0, 30, 90) > 110, "large", "small")
    write_csv("t.csv", size=size, age=age, shop=rng.choice([*"abcdef"], 90), kind=kind, price=price)
    np.savez("t.npz", X=np.column_stack([size / 100, age / 2000]), y=price)
    searched = run_for_json(f"search {options} --folds 3 --seed {seed} -o searched")
    trained = run_for_json(searched["train_command"].removeprefix("gpusmo ") + " -o trained")
    assert trained["cv_score"] == pytest.approx(searched["best_score"], abs=1e-3)
    X = np.load("t.npz")["X"] if "npz" in options else pd.read_csv("t.csv")
    np.testing.assert_array_equal(load("trained").predict(X), load("searched").predict(X))


def test_a_given_cost_refers_to_the_standardised_target():
    write_csv("t.csv", a=TRAITS[:, 0], label=3e5 + 5e4 * np.sin(TRAITS[:, 0]))
    default = run_for_json("train t.csv --type svr")["report"]
    assert (
        run_for_json("train t.csv --type svr -C 1 --epsilon 0.1 --tol 0.001")["report"] == default
    )
