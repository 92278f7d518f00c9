"""Tables with categories and missing values, against a scikit-learn pipeline."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv as pa_csv
import pytest
from sklearn import metrics, svm
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    StratifiedKFold,
    cross_val_predict,
    cross_val_score,
    train_test_split,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from gpusmo import load, save
from gpusmo.io.readers.builtin_datasets import load_builtin_dataset
from tests.support.command import run_for_error, run_for_json, run_successfully
from tests.support.marks import mark_slow

RNG, ROW_COUNT = np.random.default_rng(0), 240
TABLE = pd.DataFrame(
    {
        "id": RNG.permutation(ROW_COUNT) * 7,
        "home": RNG.choice(["owner", "parents", "rent"], ROW_COUNT),
        "age": RNG.integers(18, 70, ROW_COUNT),
        "income": np.round(RNG.lognormal(10, 0.5, ROW_COUNT)),
        "opened": pd.date_range("2020-01-01", periods=ROW_COUNT).astype(str),
        "insured": RNG.choice(["no", "yes"], ROW_COUNT),
    }
)
RISK = (
    (TABLE.home == "rent") - np.log(TABLE.income) + TABLE.age / 40 + RNG.normal(0, 0.3, ROW_COUNT)
)
TABLE.loc[::9, "income"] = np.nan
STATUS, PRICE = (
    np.where(RISK.quantile(0.65) < RISK, "bad", "good"),
    np.round(3e5 + 8e4 * (RISK + 9)),
)
FOLDS = StratifiedKFold(4, shuffle=True, random_state=0)
TRAIN = "train credit.csv --label-column status --tol 1e-6"


@pytest.fixture(autouse=True)
def _write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.assign(status=STATUS).to_csv("credit.csv", index=False)


def build_reference_pipeline(estimator):
    numeric_steps = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    steps = (numeric_steps, ["age", "income"]), (OneHotEncoder(), ["home", "insured"])
    return make_pipeline(make_column_transformer(*steps), estimator.set_params(tol=1e-6))


def read_predictions(arguments):
    return pd.read_csv(io.StringIO(run_successfully(f"predict {arguments}").out))


@pytest.mark.parametrize(
    ("options", "estimator", "metric"),
    [
        mark_slow("", svm.SVC(), "accuracy"),
        ("--scoring roc_auc", svm.SVC(), "roc_auc"),
        mark_slow(
            "--scoring f1_macro --class-weight balanced",
            svm.SVC(class_weight="balanced"),
            "f1_macro",
        ),
        mark_slow("--type nu-svc", svm.NuSVC(), "accuracy"),
    ],
)
def test_every_score_is_that_of_the_reference_pipeline(options, estimator, metric):
    result, model = (
        run_for_json(f"{TRAIN} --folds 4 {options}"),
        build_reference_pipeline(estimator),
    )
    folds = cross_val_score(model, TABLE, STATUS, cv=FOLDS, scoring=metric)
    train_score = metrics.get_scorer(metric)(model.fit(TABLE, STATUS), TABLE, STATUS)
    assert result["metric"] == metric
    assert [result["cv_score"], result["train_score"]] == pytest.approx([folds.mean(), train_score])
    assert result["features"] == ["home", "age", "income", "insured"]
    assert (result["left_out"], result["n_features"]) == (["id", "opened"], 7)


def test_the_report_is_on_the_folds_test_rows():
    report, model = (
        run_for_json(f"{TRAIN} --folds 4")["report"],
        build_reference_pipeline(svm.SVC()),
    )
    predicted = cross_val_predict(model, TABLE, STATUS, cv=FOLDS)
    values = cross_val_predict(model, TABLE, STATUS, cv=FOLDS, method="decision_function")
    expected = metrics.classification_report(STATUS, predicted, output_dict=True)
    for name in "bad", "good":
        assert list(report["classes"][name].values()) == pytest.approx([*expected[name].values()])
    assert report["balanced_accuracy"] == pytest.approx(expected["macro avg"]["recall"])
    assert report["auc"] == pytest.approx(metrics.roc_auc_score(STATUS, values), abs=1e-3)


def test_folds_with_no_preprocessing_give_the_same_scores():
    X = TABLE[["age", "id"]].to_numpy() / [50, 1000]
    np.savez("numeric.npz", X=X, y=STATUS)
    expected = cross_val_score(svm.SVC(gamma=2), X, STATUS, cv=FOLDS).mean()
    assert run_for_json("train numeric.npz --gamma 2 --folds 4")["cv_score"] == pytest.approx(
        expected
    )


@pytest.mark.slow
def test_a_search_preprocesses_within_each_fold():
    grid = {"svc__C": [0.3, 3], "svc__gamma": [0.05, 0.5]}
    expected = GridSearchCV(
        build_reference_pipeline(svm.SVC()), grid, cv=FOLDS, scoring="roc_auc"
    ).fit(TABLE, STATUS)
    options = "-C 0.3,3 --gamma 0.05,0.5 --scale standard --folds 4 --scoring roc_auc --tol 1e-6"
    result = run_for_json(f"search credit.csv --label-column status {options}")
    assert list(result["best_params"].values()) == list(expected.best_params_.values())
    assert (result["metric"], result["best_score"]) == (
        "roc_auc",
        pytest.approx(expected.best_score_),
    )


def test_held_out_rows_take_no_part_in_the_fit():
    train, test = train_test_split(
        np.arange(ROW_COUNT), test_size=0.25, random_state=0, stratify=STATUS
    )
    model = build_reference_pipeline(svm.SVC()).fit(TABLE.iloc[train], STATUS[train])
    result = run_for_json(f"{TRAIN} --test-size 0.25 -o m")
    assert result["test_score"] == pytest.approx(model.score(TABLE.iloc[test], STATUS[test]))
    np.testing.assert_allclose(
        load("m").decision_function(TABLE), model.decision_function(TABLE), atol=1e-4
    )
    assert "precision" in run_successfully(f"{TRAIN} --test-size 0.25").out


@pytest.mark.parametrize("unit", [mark_slow(1), 1e-9])
def test_regression_is_in_units_of_the_target(unit):
    TABLE.assign(price=PRICE * unit).to_csv("houses.csv", index=False)
    result = run_for_json("train houses.csv --type svr --label-column price --folds 4 -o m")
    model = TransformedTargetRegressor(
        build_reference_pipeline(svm.SVR()), transformer=StandardScaler()
    )
    folds = cross_val_score(model, TABLE, PRICE, cv=KFold(4, shuffle=True, random_state=0))
    assert result["cv_score"] == pytest.approx(folds.mean(), abs=0.005)
    assert result["cv_score"] > 0.7
    assert 0 < result["report"]["mae"] < result["report"]["rmse"] < PRICE.std() * unit
    expected = model.fit(TABLE, PRICE).predict(TABLE)
    np.testing.assert_allclose(load("m").predict(TABLE) / unit, expected, atol=0.01 * PRICE.std())
    assert run_for_json("search houses.csv --type svr --label-column price")["best_score"] > 0.7


def test_without_scaling_the_cost_is_raw_and_a_poor_fit_gets_a_warning():
    TABLE.assign(price=PRICE).to_csv("houses.csv", index=False)
    result = run_successfully(
        "train houses.csv --type svr --label-column price --scale none --folds 4 -o m"
    )
    assert (load("m")[-1].C, load("m")[-1].epsilon) == (1, 0.1)
    assert "worse than predicting the mean. Try --scale standard" in result.err


def test_notes_describe_each_type_of_column():
    notes = run_successfully(TRAIN).err
    assert "Left out (identifier): 'id'" in notes
    assert "Left out (date or time): 'opened'" in notes
    assert "median (27 missing): 'income'" in notes
    assert "5 indicators: 'home', 'insured'" in notes
    assert "Scaling: standard" in notes
    assert run_successfully(f"{TRAIN} --quiet --threads 1 -o m").err == ""
    assert load("m")[-1].n_jobs is None


def test_the_model_takes_a_data_frame_and_survives_saving_and_pickling():
    run_successfully(f"{TRAIN} -o m")
    expected = build_reference_pipeline(svm.SVC()).fit(TABLE, STATUS).decision_function(TABLE)
    save(load("m"), "again")
    frames = (
        TABLE,
        TABLE.iloc[:, ::-1].rename(columns=str.upper),
        TABLE.convert_dtypes().astype({"home": "category"}),
    )
    for model in load("m"), load("again"), pickle.loads(pickle.dumps(load("m"))):
        for frame in frames:
            np.testing.assert_allclose(model.decision_function(frame), expected, atol=1e-4)
    for path in "m", "again":
        actual = read_predictions(f"{path} credit.csv --decision-values").decision
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    with pytest.raises(ValueError, match=r"lacks the column.*'age'"):
        load("m").predict(TABLE.drop(columns="age"))
    with pytest.raises(ValueError, match=r"row 1.*'age'.*'old'"):
        load("m").predict(TABLE.assign(age="old"))
    assert "categories" in run_for_error("export m -o out")
    assert "home (3), insured (2)" in run_successfully("info m").out


def test_missing_and_unseen_values_in_a_later_file():
    run_successfully(f"{TRAIN} -o m")
    median = TABLE.income.median()
    rows = [f"boat,30,{median},no", ",30,NA,no", f"Rent,30,{median},no", "rent,30,?,no"]
    Path("new.csv").write_text("\n".join(["home,age,income,insured", *rows]))
    values = read_predictions("m new.csv --decision-values").decision
    assert values[0] == values[1] != values[2] == values[3]
    assert (
        "1 value(s) are unseen, and match no category: 'boat'"
        in run_successfully("predict m new.csv").err
    )


def test_a_model_of_complete_numbers_imputes_a_later_missing_value():
    Path("t.csv").write_text("a,b,label\n1,1,u\n2,2,u\n7,3,v\n")
    run_successfully("train t.csv -o m")
    Path("new.csv").write_text("a,b,label\n,3,\n,,\n2,3,u\n")
    values = read_predictions("m new.csv --decision-values").decision
    np.testing.assert_allclose(
        values, load("m").decision_function([[2, 3], [2, 2], [2, 3]]), atol=1e-7
    )
    assert run_for_json("predict m new.csv")["report"]["classes"]["u"]["count"] == 1


@pytest.mark.parametrize(
    ("columns", "header", "options"),
    [
        (["id", "home", "age"], ["", "home", "age"], "--keep 1"),
        (["id", "age", "income"], ["", "", "income"], "--keep 1,2"),
        (["id", "age", "home"], ["", "Unnamed: 0", "home"], "--keep 1,2"),
    ],
)
def test_an_unnamed_column_can_be_a_feature(columns, header, options):
    table = TABLE[columns].assign(label=STATUS)
    table.to_csv("named.csv", index=False)
    table.to_csv("unnamed.csv", index=False, header=[*header, "label"])
    run_successfully(f"train named.csv {options} -o named")
    run_successfully(f"train unnamed.csv {options} -o unnamed")
    expected = load("named").decision_function(table)
    actual = read_predictions("unnamed unnamed.csv --decision-values").decision
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    frames = [pd.read_csv("unnamed.csv")]
    if header.count("") == 1:  # Arrow keeps empty names, and cannot look up a repeated name
        frames.append(pa_csv.read_csv("unnamed.csv"))
    for frame in frames:
        np.testing.assert_allclose(load("unnamed").decision_function(frame), expected, atol=1e-6)


def test_columns_can_be_kept_made_categories_or_weights():
    result = run_for_json(f"{TRAIN} --keep id --categorical age --ignore home")
    assert result["features"] == ["id", "age", "income", "insured"]
    assert result["n_features"] == 4 + TABLE.age.nunique()
    TABLE.assign(status=STATUS, w=(weights := np.arange(ROW_COUNT) % 3)).to_csv(
        "credit.csv", index=False
    )
    run_successfully(f"{TRAIN} --weights w --gamma 0.2 --scale standard -o m")
    expected = build_reference_pipeline(svm.SVC(gamma=0.2)).fit(
        TABLE, STATUS, svc__sample_weight=weights
    )
    np.testing.assert_allclose(
        load("m").decision_function(TABLE), expected.decision_function(TABLE), atol=1e-4
    )


@pytest.mark.parametrize(("options", "column"), [("", "decision"), ("--probability", "good")])
def test_a_threshold_applies_to_the_probability_or_else_the_decision_value(options, column):
    run_successfully(f"{TRAIN} {options} -o m")
    actual = read_predictions("m credit.csv --decision-values --threshold 0.8")
    assert ((actual.prediction == "good") == (actual[column] >= 0.8)).all()
    assert (actual.prediction != load("m").predict(TABLE)).any()
    result = run_for_json("predict m credit.csv --threshold 0.8 --scoring balanced_accuracy")
    assert result["score"] == metrics.balanced_accuracy_score(STATUS, actual.prediction)


def test_three_classes_have_a_decision_value_each_and_no_threshold():
    run_successfully("train credit.csv --label-column home -o m")
    actual = read_predictions("m credit.csv --decision-values")
    assert list(actual)[1:] == ["decision_owner", "decision_parents", "decision_rent"]
    assert "two classes" in run_for_error("predict m credit.csv --threshold 0")


def test_a_score_of_one_class_needs_that_class_named():
    assert "--positive" in run_for_error("search credit.csv --label-column status --scoring f1")
    result = run_for_json(f"{TRAIN} --scoring f1 --positive bad --folds 4")
    expected = cross_val_score(
        build_reference_pipeline(svm.SVC()), TABLE, STATUS == "bad", cv=FOLDS, scoring="f1"
    )
    assert (result["metric"], result["cv_score"]) == ("f1", pytest.approx(expected.mean()))


def test_a_class_with_zero_recall_gets_a_warning():
    TABLE.assign(status=np.where(np.arange(ROW_COUNT) % 16, "good", "bad")).to_csv(
        "credit.csv", index=False
    )
    result = run_successfully(f"{TRAIN} --test-size 0.3 --json")
    assert json.loads(result.out)["report"]["classes"]["bad"]["recall"] == 0
    assert "finds the class(es) 'bad'. Try --class-weight" in result.err


def test_a_class_too_rare_for_the_folds_is_named():
    TABLE.assign(status=["odd", *STATUS[1:]]).to_csv("credit.csv", index=False)
    assert "'odd' have fewer rows" in run_successfully(f"{TRAIN} --folds 4").err
    search = "search credit.csv --label-column status --probability --scoring neg_log_loss"
    assert "'odd' have fewer rows" in run_for_error(search)


@pytest.mark.parametrize("name", ["label", "verdict"])
def test_novelty_detection_is_scored_on_a_labelled_test_file(name):
    rows = pd.DataFrame(np.random.default_rng(1).normal(size=(160, 2)), columns=["a", "b"])
    rows[:100].to_csv("normal.csv", index=False)
    is_attack = np.arange(60) < 20
    test = rows[100:].add(9 * is_attack, axis=0)
    test.assign(**{name: np.where(is_attack, "attack", "benign")}).to_csv("test.csv", index=False)
    result = run_for_json(
        "train normal.csv --type one-class --nu 0.1 --test test.csv --positive benign -o m"
    )
    assert (
        result["test_score"] == np.mean((load("m").predict(test.to_numpy()) < 0) == is_attack) > 0.8
    )
    assert (
        result["report"]["auc"]
        == run_for_json("predict m test.csv --scoring roc_auc")["score"]
        > 0.95
    )


@pytest.mark.parametrize(
    ("labels", "classes", "note"),
    [
        (["1.1", "1.10", "2.5"], 2, "'1.10' as '1.1'"),
        (["1", "01", "2"], 2, "'01' as '1'"),
        (["yes", "YES", "no"], 2, "'YES' as 'yes'"),
        (["caf\xe9", "cafe\u0301", "tea"], 2, ""),
        (["a", "A", "b"], 3, ""),
    ],
)
def test_spellings_of_one_label(labels, classes, note):
    Path("t.csv").write_text("x,label\n" + "".join(f"0.5,{a}\n" for a in labels * 2), "utf-8")
    assert note in run_successfully("train t.csv --type c-svc -o m").err
    assert len(load("m").classes_) == classes


def test_names_are_not_classes():
    Path("t.csv").write_text(
        "grade,pay\n" + "".join(f"grade {a},{ord(a) * 7}\n" for a in "ABCDEFGHIJ")
    )
    assert "10 classes in 10 rows" in run_for_error("train t.csv")


def test_automatic_scaling_depends_on_the_data_alone():
    digits = load_builtin_dataset("mnist-5k")
    pd.DataFrame(digits.X[:100] / 255).assign(label=digits.y[:100]).to_csv(
        "pixels.csv", index=False
    )
    uneven = pd.DataFrame({"age": TABLE.age, "pay": PRICE})
    uneven.assign(label=STATUS).to_csv("uneven.csv", index=False)
    np.savez("uneven.npz", X=uneven, y=STATUS)
    spectra = np.random.default_rng(0).random((100, 64)) * [*[1] * 63, 0.001]
    pd.DataFrame(spectra).assign(label=digits.y[:100]).to_csv("spectra.csv", index=False)
    for arguments in "uneven.csv", "uneven.csv --gamma 1", "uneven.csv --sigma 1", "spectra.csv":
        assert "Scaling: standard" in run_successfully(f"train {arguments}").err
    for arguments in (
        "pixels.csv",
        "uneven.npz",
        "uneven.csv --kernel chi2",
        "uneven.csv --kernel minmax",
    ):
        assert "Scaling: none" in run_successfully(f"train {arguments}").err


def test_standard_input(monkeypatch):
    expected = run_for_json(TRAIN)["train_score"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("credit.csv").read_bytes())))
    assert run_for_json(TRAIN.replace("credit.csv", "-"))["train_score"] == expected


@pytest.mark.slow
def test_a_plot_of_a_mixed_table():
    pytest.importorskip("matplotlib")
    run_successfully(f"{TRAIN} --plot p.png")
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_an_onnx_model_imputes_missing_values_like_the_original():
    runtime = pytest.importorskip("onnxruntime")
    run_successfully(f"{TRAIN} --ignore home,insured -o m")
    run_successfully("export m -o m.onnx --dtype float64 --single-input")
    rows = TABLE[["age", "income"]].to_numpy()
    labels = runtime.InferenceSession("m.onnx").run(None, {"X": rows})[0]
    assert labels.tolist() == load("m").predict(TABLE).tolist()


def test_a_kernel_for_counts_gets_no_negative_values():
    assert run_for_json(f"{TRAIN} --kernel chi2")["n_features"] == 7
