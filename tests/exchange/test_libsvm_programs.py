"""`gpusmo svm-train` and `gpusmo svm-predict`, beside LIBSVM's own programs."""

import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import gpusmo
from tests.support.command import run_command, run_successfully
from tests.support.exchange import TARGETS, X_TEST, X, write_rows
from tests.support.marks import mark_slow

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
NUMBER_PATTERN = re.compile(r"-?\d+\.?\d*(?:e[+-]?\d+)?")
LABELS = TARGETS | {"signs": np.where(TARGETS["two"] == 5, -1, 1)}  # -1 appears first


def run_original(command):
    """Return the standard output of LIBSVM's program, without its progress marks."""
    if not shutil.which(command.split()[0]):
        pytest.skip("needs svm-train and svm-predict (Debian: libsvm-tools)")
    output = subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout
    return re.sub(r"(?m)^[.*]+\n", "", output)


def write_data(target):
    write_rows("train", X, LABELS[target])
    write_rows("test", X_TEST, np.resize(LABELS[target], len(X_TEST)))


def assert_same_text(actual, expected, rtol=1e-5, atol=1e-8):
    """Assert that the texts differ only in numbers, and those by no more than the tolerances."""
    assert NUMBER_PATTERN.sub("N", actual) == NUMBER_PATTERN.sub("N", expected)
    numbers = [np.array(NUMBER_PATTERN.findall(text), float) for text in (actual, expected)]
    np.testing.assert_allclose(*numbers, rtol=rtol, atol=atol)


def read_header(path):
    return Path(path).read_text().partition("\nSV\n")[0]


def remove_iteration_counts(log):
    return re.sub(r"#iter = \d+", "", log)


def predict_with_both(model, options="", atol=1e-8):
    """Return the output file, after asserting that both programs print and write the same."""
    actual = run_successfully(f"svm-predict {options} test {model} actual").out
    assert_same_text(actual, run_original(f"svm-predict {options} test {model} expected"))
    assert_same_text(Path("actual").read_text(), Path("expected").read_text(), atol=atol)
    return Path("actual").read_text()


def compare_training(options, data="train"):
    log = run_successfully(f"svm-train -e 1e-6 {options} {data} gpusmo.model").out
    expected_log = run_original(f"svm-train -e 1e-6 {options} {data} libsvm.model")
    assert_same_text(*map(remove_iteration_counts, (log, expected_log)), rtol=1e-4, atol=1e-3)
    assert_same_text(read_header("gpusmo.model"), read_header("libsvm.model"), atol=1e-3)
    assert_same_text(*map(predict_with_both, ("gpusmo.model", "libsvm.model")), atol=1e-3)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("four", ""),
        ("signs", "-s 0 -t 0 -c 0.5 -w-1 0.5 -w+1 1.25 -w-1 3 -h 0 -m 1"),
        ("four", "-s 1 -n 0.6 -c 7 -w7 9 -g 0"),  # nu-SVC ignores -c and -wN
        ("signs", "-s 2 -n 0.2 -g 0.3"),
        ("continuous", "-s 3 -t 1 -d 2 -r 1 -c 2 -p 0.05"),
        ("continuous", "-s 4 -n 0.3 -c 3"),
        mark_slow("four", "-w7 3 -w0 0.5 -t 3 -g 0.01 -r -0.5 -c 4"),
        mark_slow("two", "-s 1 -t 1 -d 2 -r 1"),
    ],
)
def test_both_programs_train_the_same_model_and_read_each_others(target, options):
    write_data(target)
    compare_training(options)


@pytest.mark.parametrize(("target", "svm_type"), [("four", 0), ("continuous", 3)])
def test_a_precomputed_kernel_may_have_any_of_its_rows_in_any_order(target, svm_type):
    serial_numbers = np.random.default_rng(0).permutation(len(X))[:90] + 1
    rows = np.column_stack([serial_numbers, rbf_kernel(X[serial_numbers - 1], X)])
    write_rows("train", rows, LABELS[target][serial_numbers - 1], zero_based=True)
    test_rows = np.column_stack([np.ones(30), rbf_kernel(X_TEST[:30], X)])
    write_rows("test", test_rows, LABELS[target][:30], zero_based=True)
    compare_training(f"-s {svm_type} -t 4")
    command = f"svm-train -q -e 1e-6 -s {svm_type} -t 4 -v 90 train"
    assert_same_text(run_successfully(command).out, run_original(command), rtol=1e-4)

    write_rows("test", test_rows[:, :5], zero_based=True)
    assert "the last index in test is 4" in run_command("svm-predict test gpusmo.model out").err


def test_a_feature_index_has_its_meaning_in_libsvm():
    """Index 0 and unseen indices are features, and a stored zero counts for the default gamma."""
    write_rows("train", X[:, :4], LABELS["two"], zero_based=True)
    with open("train", "a") as file:
        file.write("5 1:1 8:0\n")
    write_rows("test", np.tile(X_TEST, 2) / 2, X_TEST[:, 0])
    compare_training("-s 3")
    assert "gamma 0.125" in read_header("gpusmo.model")


@pytest.mark.parametrize(("target", "svm_type"), [("four", 0), ("signs", 1), ("continuous", 4)])
def test_both_programs_read_each_others_probabilities(target, svm_type):
    write_data(target)
    assert run_successfully(f"svm-train -q -b 1 -s {svm_type} train gpusmo.model").out == ""
    run_original(f"svm-train -b 1 -s {svm_type} train libsvm.model")
    # LIBSVM's coupling stops early, so of two nearly equal classes it may prefer the other.
    probabilities = []
    for model in "gpusmo.model", "libsvm.model":
        predict_with_both(model)
        if target == "four":
            run_successfully(f"svm-predict -b 1 test {model} actual")
            run_original(f"svm-predict -b 1 test {model} expected")
            assert Path("actual").read_text().startswith("labels 7 -2 3 0\n")
        else:
            predict_with_both(model, "-b 1", atol=1e-5)
        actual, expected = (
            np.loadtxt(p, comments="labels", ndmin=2) for p in ("actual", "expected")
        )
        np.testing.assert_allclose(actual[:, 1:], expected[:, 1:], atol=0.005)
        assert np.mean(np.isclose(actual[:, 0], expected[:, 0])) > 0.98
        probabilities.append(actual[:, 1:])
    if target == "continuous":  # the folds differ
        assert_same_text(*map(read_header, ("gpusmo.model", "libsvm.model")), rtol=0.2)
    else:
        assert np.abs(np.subtract(*probabilities)).mean() < 0.05


@pytest.mark.parametrize(
    ("target", "svm_type"),
    [("four", 0), ("two", 1), mark_slow("signs", 2), ("continuous", 3), ("continuous", 4)],
)
def test_leave_one_out_scores_are_libsvms(target, svm_type):
    write_rows("train", X[:20], LABELS[target][:20])
    command = f"svm-train -q -e 1e-6 -s {svm_type} -v 25 train"
    result = run_successfully(command)
    assert_same_text(result.out, run_original(command), rtol=1e-4)
    assert "-v 25 exceeds the 20 rows" in result.err
    assert not Path("train.model").exists()


@pytest.mark.parametrize("options", ["", "-b 1", "-s 2"])
def test_cross_validation_is_near_libsvms_and_repeatable(options):
    write_data("signs")
    command = f"svm-train -q -v 4 {options} train"
    output = run_successfully(command).out
    assert output == run_successfully(command).out
    assert_same_text(output, run_original(command), atol=8)


def test_a_fold_with_one_class_predicts_that_class():
    Path("train").write_text("1 1:1\n1 1:2\n1 1:3\n2 1:9\n")
    assert run_successfully("svm-train -v 4 train").out == "Cross Validation Accuracy = 75%\n"


def test_the_default_model_file_is_in_the_current_directory():
    Path("data").mkdir()
    write_rows("data/train.txt", X, LABELS["two"])
    result = run_successfully("svm-train -w9 2 data/train.txt")
    assert result.err == "Warning: -w9 has no effect, since no row has that label.\n"
    assert run_successfully("svm-predict -q data/train.txt train.txt.model out").out == ""
    expected = gpusmo.SVC(gamma="auto").fit(X, LABELS["two"]).predict(X)
    np.testing.assert_array_equal(np.loadtxt("out"), expected)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("svm-train -u 1 train", "has no option -u"),
        ("svm-train -s 5 train", "-s must be an integer from 0 to 4; got 5"),
        ("svm-train -c 0 train", "(-c) must be a number above 0; got 0"),
        ("svm-train -g scale train", "-g must be a number; got 'scale'"),
        ("svm-train -w2 -1 train", "-w2 must be a finite number of at least 0"),
        ("svm-train -v 1 train", "-v must be an integer of at least 2"),
        ("svm-train -s 2 -b 1 train", "-b 1 is not supported for a one-class SVM"),
        ("svm-train -s 1 -n 1 -v 2 unequal", "nu is infeasible"),
        ("svm-train -q -c", "-c needs a value"),
        ("svm-train train -q", "-q follows a file name"),
        ("svm-train train train", "would overwrite"),
        ("svm-train -t 4 train", "Row 1 of train does not"),
        ("svm-train absent", "absent"),
        ("svm-train fractional", "For regression, give -s 3"),
        ("svm-train constant", "Every label in constant is 1"),
        ("svm-train malformed", "line 2"),
        ("svm-predict train train.model", "Got 2 file name(s)"),
        ("svm-predict -w1 2 train train.model out", "has no option -w1"),
        ("svm-predict -b 1 train train.model out", "train.model has no probabilities"),
        ("svm-predict train unequal out", "not a model in LIBSVM's format"),
    ],
)
def test_an_error_names_its_cause_and_has_libsvms_status(command, message):
    Path("train").write_text("1 1:1\n2 1:2\n")
    Path("unequal").write_text("1 1:1\n" * 9 + "2 1:2\n" * 2)
    Path("fractional").write_text("1.5 1:1\n2 1:2\n")
    Path("constant").write_text("1 1:1\n1 1:2\n")
    Path("malformed").write_text("1 1:1\n2 2:1 1:2\n")
    if command.startswith("svm-predict"):
        run_successfully("svm-train train")
    result = run_command(command)
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("Error: ")
    assert message in result.err


@pytest.mark.parametrize("name", ["svm-train", "svm-predict"])
def test_without_arguments_a_program_prints_its_usage_and_fails(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [f"gpusmo-{name}"])
    with pytest.raises(SystemExit, match="1"):
        get_entry_point(f"gpusmo-{name}").load()()
    assert capsys.readouterr().out == run_successfully(f"{name} --help").out


def get_entry_point(name):
    scripts = tomllib.loads(PYPROJECT.read_text())["project"]["scripts"]
    return EntryPoint(name, scripts[name], "console_scripts")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("svm-grid"), reason="needs svm-grid (Debian: libsvm-tools)")
def test_grid_py_selects_the_same_parameters(monkeypatch):
    entry_point = get_entry_point("gpusmo-svm-train")
    program = Path("gpusmo-svm-train").resolve()
    program.write_text(
        f"#!{sys.executable}\nfrom {entry_point.module} import {entry_point.attr} as main\nmain()\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(PYPROJECT.parent))
    write_rows("train", X[:30], LABELS["two"][:30])
    options = "-log2c 1,1,1 -log2g -3,3,6 -v 30 -gnuplot null -out null"
    command = [sys.executable, shutil.which("svm-grid"), *options.split()]
    actual, expected = (
        subprocess.check_output([*command, "-svmtrain", path, "train"], timeout=300)
        for path in (program, shutil.which("svm-train"))
    )
    assert actual == expected
    assert actual.count(b"[local]") == 2
