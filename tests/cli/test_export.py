"""The printed commands are run, with LIBSVM's own programs."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

from gpusmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM, save
from gpusmo.cli import app
from gpusmo.cli.export import export_model
from gpusmo.io.scaling import make_scaler
from tests.support.marks import mark_slow

rng = np.random.default_rng(0)
y = np.arange(80) % 4
X, X_TEST = rng.normal(size=(2, 80, 5)) + 2 * np.eye(5)[y]
X[X < 0], X_TEST[X_TEST < -0.3] = 0, 0
X[0] = 0


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def predict_with_libsvm(capsys):
    """Export `m.gsmo`, run the printed commands, and return their predictions and that output."""
    if not all(map(shutil.which, ["svm-predict", "svm-scale"])):
        pytest.skip("needs svm-predict and svm-scale (Debian: libsvm-tools)")

    def export_and_predict(model=None, rows=X_TEST, output="m.model"):
        if model is not None:
            save(model, "m.gsmo")
        if rows is not None:
            dump_svmlight_file(rows, y, "DATA", zero_based=False)
        capsys.readouterr()
        export_model("m.gsmo", output)
        instructions = capsys.readouterr().out
        commands = "\n".join(line for line in instructions.splitlines() if line.startswith("  "))
        subprocess.run(["sh", "-ec", commands], check=True)
        return np.loadtxt("predictions.txt", comments="labels"), instructions

    return export_and_predict


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
@pytest.mark.parametrize(
    "kernel", [mark_slow("linear"), "poly", mark_slow("rbf"), mark_slow("sigmoid")]
)
@pytest.mark.parametrize("labels", [3 * y - 4, y == 1], ids=["four", "two"])
def test_every_type_and_kernel(predict_with_libsvm, estimator_class, kernel, labels):
    model = estimator_class(kernel=kernel, degree=2, gamma=0.07, coef0=0.3)
    model.set_params(**{"nu": 0.45} if hasattr(model, "nu") else {}).fit(X, labels)
    np.testing.assert_allclose(predict_with_libsvm(model)[0], model.predict(X_TEST), atol=1e-9)


@pytest.mark.parametrize("container", [sparse.csr_matrix, np.float32, np.uint8, np.bool_])
def test_every_container_of_support_vectors(predict_with_libsvm, container):
    model = SVR().fit(container(X), y)
    np.testing.assert_allclose(predict_with_libsvm(model)[0], model.predict(X_TEST), atol=1e-9)


def test_no_support_vectors(predict_with_libsvm):
    assert set(predict_with_libsvm(SVR().fit(X, np.full(80, 2.5)))[0]) == {2.5}


@pytest.mark.parametrize("estimator_class", [SVC, SVR])
def test_precomputed_kernel(predict_with_libsvm, estimator_class):
    model, matrix = estimator_class(kernel="precomputed").fit(X @ X.T, y), X_TEST @ X.T
    lines = (" ".join(f"{j}:{v}" for j, v in enumerate([1, *row])) for row in matrix.tolist())
    Path("DATA").write_text("".join(f"0 {line}\n" for line in lines))
    np.testing.assert_allclose(
        predict_with_libsvm(model, None)[0], model.predict(matrix), atol=1e-9
    )
    with pytest.raises(ValueError, match="without the scaler"):
        predict_with_libsvm(make_pipeline(make_scaler("unit"), model).fit(X @ X.T, y))


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC])
@pytest.mark.parametrize(("labels", "atol"), [(y % 2, 1e-5), (y, 5e-3)], ids=["two", "four"])
def test_probabilities(predict_with_libsvm, estimator_class, labels, atol):
    model = estimator_class(probability=True, random_state=0).fit(X, labels)
    np.testing.assert_allclose(
        predict_with_libsvm(model)[0][:, 1:], model.predict_proba(X_TEST), atol=atol
    )


@pytest.mark.parametrize("zero_weight_classes", [[0], [1], [3], [0, 2]], ids=str)
def test_classes_of_zero_weight_are_omitted(predict_with_libsvm, zero_weight_classes):
    model = SVC(class_weight=dict.fromkeys(zero_weight_classes, 0), random_state=0)
    np.testing.assert_array_equal(predict_with_libsvm(model.fit(X, y))[0], model.predict(X_TEST))
    model.set_params(probability=True).fit(X, y)
    expected = np.delete(model.predict_proba(X_TEST), zero_weight_classes, axis=1)
    np.testing.assert_allclose(predict_with_libsvm(model)[0][:, 1:], expected, atol=5e-3)


@pytest.mark.parametrize(
    "scaler",
    [
        *map(make_scaler, ["unit", "minmax", "standard"]),
        StandardScaler(),
        StandardScaler(with_mean=False),
        StandardScaler(with_std=False),
        MinMaxScaler((2, 5)),
        MaxAbsScaler(),
    ],
    ids=str,
)
def test_every_scaling(predict_with_libsvm, scaler):
    # Two columns are constant in training only, and test values lie outside the training range.
    train = np.column_stack([X * [1, 10, 0.1, -3, 1] + [0, 0, 5, 0, 0], np.zeros(80), np.ones(80)])
    test = np.column_stack([X_TEST * [2, 10, 0.1, -3, 1] + [0, 0, 5, 0, 0], X_TEST[:, :2]])
    model = make_pipeline(clone(scaler), SVR()).fit(train, y)
    np.testing.assert_allclose(predict_with_libsvm(model, test)[0], model.predict(test), atol=1e-4)


@pytest.mark.parametrize(
    "names",
    [["ant", "b\x1b[2J\n  e", "cat", "猫"], [1, 2, 3, 2**40], ["01", "1", "2", "3"]],
    ids=["text", "large", "alike"],
)
def test_other_labels_are_mapped_and_listed(predict_with_libsvm, names):
    model = SVC().fit(X, np.array(names)[y])
    actual, instructions = predict_with_libsvm(model)
    np.testing.assert_array_equal(model.classes_[actual.astype(int)], model.predict(X_TEST))
    assert f"\n3 = {names[3]}\n" in instructions
    assert "\x1b" not in instructions


def test_labels_that_spell_integers_keep_them(predict_with_libsvm):
    model = SVC().fit(X, np.array(["+1", "-1", "10", "2.000000"])[y])
    np.testing.assert_array_equal(
        predict_with_libsvm(model)[0], model.predict(X_TEST).astype(float)
    )


@pytest.mark.parametrize("name", ["my model's $HOME", "-b"])
def test_special_file_names_are_quoted(predict_with_libsvm, name):
    model = make_pipeline(make_scaler("minmax"), SVC()).fit(X, y)
    np.testing.assert_array_equal(predict_with_libsvm(model, output=name)[0], model.predict(X_TEST))


def run_app(*arguments):
    app(arguments, standalone_mode=False)


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("scale", ["none", mark_slow("unit"), mark_slow("minmax"), "standard"])
def test_files_keep_their_index_base(predict_with_libsvm, zero_based, scale):
    dump_svmlight_file(X, y, "train", zero_based=zero_based)
    dump_svmlight_file(np.vstack([0 * X[:1], X_TEST[1:]]), y, "DATA", zero_based=zero_based)
    run_app("train", "train", "--type", "svr", "--scale", scale, "-o", "m.gsmo")
    run_app("predict", "m.gsmo", "DATA", "-o", "expected.txt")
    np.testing.assert_allclose(
        predict_with_libsvm(rows=None)[0], np.loadtxt("expected.txt"), atol=1e-4
    )


def test_one_label_against_the_rest(predict_with_libsvm):
    dump_svmlight_file(X, y, "train", zero_based=False)
    run_app("train", "train", "--positive", "2", "-o", "m.gsmo")
    actual, instructions = predict_with_libsvm()
    np.testing.assert_array_equal(actual, SVC().fit(X, np.where(y == 2, 1, -1)).predict(X_TEST))
    assert "\n1 = 2\n-1 = any other label\n" in instructions


def test_a_model_on_standard_output_is_alone_there(capfd):
    save(SVC().fit(X, y), "m.gsmo")
    export_model("m.gsmo", "m.model")
    capfd.readouterr()
    export_model("m.gsmo", "/dev/stdout")
    assert capfd.readouterr().out == Path("m.model").read_text()


def test_break_ties_is_warned_of():
    save(SVC(break_ties=True).fit(X, y), "m.gsmo")
    with pytest.warns(UserWarning, match="break_ties"):
        export_model("m.gsmo", "m.model")


@pytest.mark.parametrize(
    ("clip", "arguments", "message"),
    [
        (True, ["m.model"], "clip=False"),
        (False, ["./m.gsmo"], "another file"),
        (False, ["m.model", "m.gsmo"], "another file"),
        (False, ["m.model", "m.model"], "another file"),
        (False, ["m.model", "absent/range"], "no directory"),
        (False, [os.devnull], "--range"),
    ],
)
def test_an_error_changes_no_file(clip, arguments, message):
    save(make_pipeline(MinMaxScaler(clip=clip), SVC()).fit(X, y), "m.gsmo")
    Path("m.model").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises((ValueError, OSError), match=message):
        export_model("m.gsmo", *arguments)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
