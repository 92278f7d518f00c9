import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import svm
from sklearn.datasets import dump_svmlight_file, make_multilabel_classification
from sklearn.metrics import f1_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.multiclass import OneVsRestClassifier

from gpusmo import OneVsRestSVC, load, save
from tests.support.command import run_for_error, run_for_json, run_successfully
from tests.support.marks import mark_slow

X, Y = make_multilabel_classification(300, n_classes=12, random_state=0)
REFERENCE = OneVsRestClassifier(svm.SVC(C=10, tol=1e-8))
TRAIN = "train train.txt -C 10 --tol 1e-8"


@pytest.fixture(autouse=True)
def _write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in ("train.txt", slice(200)), ("test.txt", slice(200, None)):
        dump_svmlight_file(X[rows], Y[rows], name, zero_based=False, multilabel=True)


def predict_indicators(command):
    lines = [line.strip('"') for line in run_successfully(command).out.splitlines()]
    return np.array([[str(k) in line.split(",") for k in range(12)] for line in lines])


def test_it_trains_scores_and_predicts_as_scikit_learns_wrapper():
    assert not Y[:200].any(axis=1).all()  # some rows have no label
    expected = REFERENCE.fit(X[:200], Y[:200]).predict(X[200:])
    actual = run_for_json(f"{TRAIN} --test test.txt -o m")
    assert (actual["type"], actual["metric"]) == ("one-vs-rest", "f1_micro")
    assert actual["test_score"] == pytest.approx(f1_score(Y[200:], expected, average="micro"))
    assert [row["count"] for row in actual["report"]["classes"].values()] == list(Y[200:].sum(0))
    assert actual["report"]["exact_match"] == (expected == Y[200:]).all(axis=1).mean()
    assert run_for_json("predict m test.txt")["score"] == actual["test_score"]
    np.testing.assert_array_equal(predict_indicators("predict m test.txt"), expected)
    np.testing.assert_array_equal(load("m").predict(X[200:]), expected)
    assert "12: 0, 1, 2, 3" in run_successfully("info m").out


@pytest.mark.parametrize("metric", ["f1_macro", mark_slow("roc_auc")])
def test_folds_give_scikit_learns_score(metric):
    folds = KFold(3, shuffle=True, random_state=0)
    expected = cross_val_score(REFERENCE, X[:200], Y[:200], cv=folds, scoring=metric).mean()
    actual = run_for_json(f"{TRAIN} --folds 3 --seed 0 --scoring {metric}")
    assert actual["cv_score"] == pytest.approx(expected, abs=1e-6)


def test_each_label_has_a_decision_value_and_a_probability():
    run_successfully(f"{TRAIN} --probability --class-weight balanced --test-size 0.2 -o m")
    table = pd.read_csv(io.StringIO(run_successfully("predict m test.txt --decision-values").out))
    model = load("m")
    np.testing.assert_allclose(table.iloc[:, 1:13], model.decision_function(X[200:]), atol=1e-7)
    np.testing.assert_allclose(table.iloc[:, 13:], model.predict_proba(X[200:]), atol=1e-7)


def test_spaces_after_commas_and_files_without_labels_change_nothing():
    run_successfully(f"{TRAIN} -o m")
    expected = predict_indicators("predict m test.txt")
    Path("train.txt").write_text(Path("train.txt").read_text().replace(",", ", "))
    dump_svmlight_file(X[200:], 0 * Y[200:], "unlabelled.txt", zero_based=False, multilabel=True)
    run_successfully(f"{TRAIN} -o m")
    np.testing.assert_array_equal(predict_indicators("predict m unlabelled.txt"), expected)
    assert run_for_json("predict m unlabelled.txt")["score"] is None


def test_models_from_python_predict_on_the_command_line():
    save(model := OneVsRestSVC(C=10).fit(X[:200], Y[:200]), "m")
    np.testing.assert_array_equal(predict_indicators("predict m test.txt"), model.predict(X[200:]))
    save(model.fit(X[:200], Y[:200].argmax(axis=1)), "m")
    dump_svmlight_file(X[200:], y := Y[200:].argmax(axis=1), "one.txt", zero_based=False)
    assert run_for_json("predict m one.txt")["score"] == model.score(X[200:], y)
    assert "several labels" in run_for_error("predict m test.txt")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train train.txt --type svr", "several labels"),
        ("train train.txt --type nu-svc", "--type nu-svc does not apply"),
        ("train train.txt --positive 3", "--positive does not apply"),
        ("train train.txt --class-weight 3=2", "--class-weight"),
        ("train train.txt --scoring balanced_accuracy", "does not suit"),
        ("train train.txt --plot p.png", "--plot"),
        ("search train.txt", "one label for each row"),
        ("train text_labels.txt", "line 2 has the labels"),
    ],
)
def test_options_that_need_one_label_for_each_row_are_errors(command, cause):
    Path("text_labels.txt").write_text("1,2 1:1\n1,cat 1:2\n")
    assert cause in run_for_error(command)
