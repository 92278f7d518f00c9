import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from gpusmo import SVC, load
from tests.support.command import run_command, run_for_error, run_for_json, run_successfully
from tests.support.marks import mark_slow

X, y = load_iris(return_X_y=True)
IRIS = pd.DataFrame(X, columns=list("abcd")).assign(kind=np.array(["set", "ver", "vir"])[y])


@pytest.fixture(autouse=True)
def _write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    IRIS.to_csv("iris.csv", index=False)
    IRIS.drop(columns="kind").to_csv("sizes.csv", index=False)


def test_the_tutorial_run():
    result = run_for_json(
        "train mnist-5k --limit 1000 --test-limit 100 --positive 0 --sigma 10 -C 200"
    )
    assert (result["n_samples"], result["test_score"]) == (1000, 1)
    assert result["n_support"] == pytest.approx(107, abs=2)
    assert result["kkt_gap"] <= 1e-3


@pytest.mark.parametrize(
    ("arguments", "key", "score"),
    [
        ("tables/iris.data --gamma 0.5 --tol 1e-4", "train", 0.98),
        ("tables/iris.data --gamma 0.5 --tol 1e-4 --solver platt", "train", 0.98),
        ("tables/testSet.txt --kernel linear -C inf", "train", 1),
        ("tables/testSetRBF.txt --test {}/tables/testSetRBF2.txt --sigma 1 -C 200", "test", 0.95),
        ("libsvm/heart_scale --gamma auto", "train", 0.8667),
        ("libsvm/heart_scale --gamma auto --type nu-svc", "train", 0.8481),
        ("libsvm/housing_scale --type svr -C 10 --gamma 0.5", "train", 0.8883),
        ("libsvm/housing_scale --type nu-svr -C 10 --gamma 0.5", "train", 0.8894),
    ],
)
def test_reference_scores(data_directory, arguments, key, score, monkeypatch):
    monkeypatch.setattr("gpusmo.cli.fit_summary._SHORT_FIT_SECONDS", np.inf)
    result = run_for_json(f"train {data_directory}/{arguments.format(data_directory)} --scale none")
    assert result[f"{key}_score"] == pytest.approx(score, abs=2e-4)


def test_notes_name_the_label_column_and_the_task():
    err = run_successfully("train iris.csv").err
    assert all(phrase in err for phrase in ("column 5 ('kind')", "3 classes", "c-svc", "accuracy"))


@pytest.mark.parametrize("scale", ["none", "unit", "minmax", "standard"])
def test_the_saved_model_takes_raw_rows(scale):
    IRIS.iloc[:, ::-1].to_csv("reversed.csv", index=False)
    result = run_for_json(f"train iris.csv --test reversed.csv --scale {scale} -o m")
    assert load("m").score(X, IRIS.kind) == result["test_score"] > 0.9


def test_options_reach_the_estimator():
    run_successfully(
        "train iris.csv --kernel poly --degree 2 --coef0 1 --tol 0.01 -C 3 --seed 7 "
        "--class-weight vir=2,set=0.5 --probability --max-time 99 -o m"
    )
    expected = {"kernel": "poly", "degree": 2, "coef0": 1, "tol": 0.01, "C": 3, "random_state": 7}
    assert expected.items() <= load("m")[-1].get_params().items()
    assert load("m")[-1].class_weight_.tolist() == [0.5, 1, 2]


def test_one_class_needs_no_labels():
    result = run_for_json("train sizes.csv --type one-class --nu 0.1 -o m")
    assert (result["n_features"], result["train_score"]) == (4, None)
    assert run_successfully("predict m sizes.csv").out.split().count("-1") == pytest.approx(
        15, abs=3
    )


def test_a_keras_archive_supplies_its_test_split():
    np.savez("k.npz", x_train=X, y_train=y, x_test=X[:9], y_test=y[:9] + 1)
    assert run_for_json("train k.npz")["test_score"] == 0


@pytest.mark.parametrize(
    ("option", "rows"), [mark_slow("", "150 training"), ("--test-size 0.2", "30 test")]
)
def test_a_plot_is_saved_and_names_its_rows(option, rows):
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        run_successfully(f"train iris.csv --ignore a,b --scale standard --plot p.svg {option}")
    assert Path("p.svg").read_text("utf-8").count(f"{rows} rows") == 2


@pytest.mark.parametrize(
    ("table", "options", "warning"),
    [
        (IRIS.assign(a=IRIS.a * 1000), "--scale none", "'a' holds nearly all the variance"),
        (IRIS.assign(kind=np.arange(150) % 21), "", "--type svr"),
        (IRIS[:103], "-C 0.01", "never finds the class(es) 'vir'"),
    ],
)
def test_warnings(table, options, warning):
    table.to_csv("t.csv", index=False)
    assert warning in run_successfully(f"train t.csv {options}").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("iris.csv -C 0", "'C'"),
        ("iris.csv --positive 11", "11"),
        ("iris.csv --device tpu", "tpu"),
        ("iris.csv --sigma 0", "--sigma"),
        ("iris.csv --gamma big", "--gamma"),
        ("iris.csv --nu 0.1", "--nu does not apply to c-svc"),
        ("iris.csv --class-weight cat=2", "'set', 'ver', 'vir'"),
        ("iris.csv --type svr --label-column kind", "regression needs a number"),
        ("iris.csv --test-size 1", "between 0 and 1"),
        ("iris.csv --test-size 0.2 --test iris.csv", "replaces --test"),
        ("iris.csv --test-limit 5", "need test data"),
        ("iris.csv --scoring r2", "does not suit"),
        ("iris.csv --scoring neg_log_loss", "--probability"),
        ("iris.csv --folds 51", "at most 50"),
        (
            "iris.csv --weights kind --type one-class",
            "column 5 ('kind'): 'set' is no weight",
        ),
        ("iris.csv --format sas", "--format"),
        ("iris.csv --delimiter ab", "--delimiter"),
        ("iris.csv --encoding hex", "--encoding"),
        ("sizes.csv --type one-class --folds 3", "needs labels"),
        ("iris.csv --limit 20", "two classes"),
        ("iris.csv --ignore e", "no column 'e'"),
        ("iris.csv --test sizes.csv", "no labels"),
        ("iris.csv -o ./iris.csv", "overwrite"),
        ("absent.csv -o nowhere/m", "nowhere"),
        ("absent.csv", "absent.csv does not exist"),
        ("sizes.csv", "--label-column"),
        ("sizes.csv --label-column d", "--type svr"),
        ("iris.csv --groups a --time-column b", "Give one of them"),
        ("iris.csv --groups e", "no column 'e' for --groups"),
    ],
)
def test_bad_input_gives_one_message(arguments, cause):
    assert cause in run_for_error(f"train {arguments}")


@pytest.mark.slow
def test_an_id_as_the_label_is_an_error():
    Path("ids.csv").write_text("".join(f"{row},0.5,0.25\n" for row in range(50_000)))
    assert "50,000 classes" in run_for_error("train ids.csv --label-column 1")


def test_info_says_why_no_gpu_is_used(rig):
    rig.configure(devices=0)
    (line,) = (line for line in run_successfully("info").out.splitlines() if line.startswith("GPU"))
    assert "H100" not in line
    assert "No GPU is used." in line


def test_info_names_the_devices(rig):
    lines = dict(line.split(None, 1) for line in run_successfully("info").out.splitlines())
    assert "thread" in lines["CPU"]
    assert "H100" in lines["GPU"]


def test_an_internal_error_is_not_reported_as_bad_input(monkeypatch):
    monkeypatch.setattr(SVC, "fit", lambda *arguments, **options: np.ones(2) + np.ones(3))
    result = run_command("train iris.csv")
    assert result.status == 1
    assert "Internal error: ValueError: operands" in result.err
    assert "Traceback" not in result.err
    assert "in <lambda>" in run_command("train iris.csv --debug").err


def test_debug_shows_the_traceback_of_bad_input():
    result = run_command("train iris.csv -C 0 --debug")
    assert (result.status, result.err.splitlines()[0]) == (
        2,
        "Traceback (most recent call last):",
    )


_TOY_KERNEL = """
from gpusmo.kernels import formula

class Toy(formula.Sigmoid):
    name, parameters = "toy", ("coef0", "gamma")

from tests.support.command import run_for_error, run_successfully
print(run_successfully("train --help").out)
run_successfully("train {0}/iris.csv --kernel toy --gamma 0.01 --coef0 -1 -o {0}/m")
print(run_successfully("info {0}/m").out)
print(run_for_error("export {0}/m -o {0}/out"))
"""


@pytest.mark.slow
def test_a_new_kernel_needs_no_change_to_the_commands(tmp_path):
    command = [sys.executable, "-c", _TOY_KERNEL.format(tmp_path)]
    out = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "precomputed, toy" in " ".join(out.split())
    assert "toy, coef0=-1, gamma=0.01" in out
    assert "LIBSVM has no toy kernel" in out
