import io
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import svm
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpusmo import SVC, NuSVR, OneClassSVM, load, save
from gpusmo.cli import main
from gpusmo.io.readers.builtin_datasets import load_builtin_dataset
from gpusmo.io.scaling import make_scaler
from tests.support.command import run_for_error, run_for_json, run_successfully
from tests.support.marks import mark_slow


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_two_blobs(name, low, high):
    Path(name).write_text(f"0.1,0.2,{low}\n0.2,0.1,{low}\n5.1,5.2,{high}\n5.2,5.1,{high}\n")


@pytest.mark.slow
def test_from_labelled_digits_to_a_kaggle_submission():
    digits = load_builtin_dataset("mnist-5k")
    pixels = [f"pixel{index}" for index in range(784)]
    rows = np.column_stack([digits.y, digits.X])[:1000]
    pd.DataFrame(rows, columns=["label", *pixels]).to_csv("train.csv", index=False)
    pd.DataFrame(digits.X_test[:200], columns=pixels).to_csv("test.csv", index=False)

    run_successfully("train train.csv --scale unit -C 10 -o digits.gsmo")
    result = run_for_json(
        "predict digits.gsmo test.csv --id ImageId --header ImageId,Label -o out.csv"
    )

    submission = pd.read_csv("out.csv")
    assert (result["n_samples"], result["score"]) == (200, None)
    assert list(submission) == ["ImageId", "Label"]
    assert submission.ImageId.tolist() == list(range(1, 201))
    assert submission.Label.dtype == int
    assert np.mean(submission.Label == digits.y_test[:200]) > 0.88


def test_from_imbalanced_embeddings_to_probabilities():
    rng = np.random.default_rng(0)
    labels = np.where(np.arange(800) % 20, "ham", "spam")
    X = (rng.normal(size=(800, 32)) + 0.7 * (labels == "spam")[:, None]).astype(np.float32)
    for name, array in {"X": X[:600], "y": labels[:600], "new": X[600:]}.items():
        np.save(name, array)

    run_successfully("train X.npy --labels y.npy --class-weight balanced --probability -o m.gsmo")
    run_successfully("predict m.gsmo new.npy -o out.csv")

    table, spam = pd.read_csv("out.csv"), labels[600:] == "spam"
    assert list(table) == ["prediction", "ham", "spam"]
    np.testing.assert_allclose(table[["ham", "spam"]], load("m.gsmo").predict_proba(X[600:]))
    assert np.mean(table.prediction[spam] == "spam") >= 0.6
    assert table.spam[spam].mean() > 10 * table.spam[~spam].mean()


@pytest.mark.parametrize(
    ("trained", "tested", "options"),
    [
        (("-1", "+1"), ("-1.000000", "1"), ""),
        (("08", "9.0"), ("8", "9"), ""),
        (("0.50", "1.5"), ("0.5", "1.50"), "--type c-svc"),
        (("cat", "dog"), (" cat", '"dog"'), ""),
    ],
)
def test_labels_match_by_value_and_keep_their_spelling(trained, tested, options):
    write_two_blobs("train.csv", *trained)
    write_two_blobs("test.csv", *tested)
    run_successfully(f"train train.csv --label-column last -o m {options}")
    assert run_for_json("predict m test.csv -o out")["score"] == 1
    assert Path("out").read_text().split() == [trained[0]] * 2 + [trained[1]] * 2


def test_the_positive_label_is_remembered():
    write_two_blobs("t.csv", "cat", "dog")
    run_successfully("train t.csv --positive cat -o m")
    result = run_successfully("predict m t.csv")
    assert result.out.split() == ["1", "1", "-1", "-1"]
    assert "Score: 1 " in result.err


def test_an_unknown_label_counts_as_an_error():
    write_two_blobs("train.csv", "1", "2")
    write_two_blobs("test.csv", "1", "7")
    run_successfully("train train.csv -o m")
    assert run_for_json("predict m test.csv")["score"] == 0.5
    assert "'7'" in run_successfully("predict m test.csv").err


def test_ids_are_copied_exactly_and_text_stays_text():
    rows = ["007,0.1,=1+1", "12345678901234567891,0.2,=1+1", "@x,5.1,\x1b[2Jb", "-4,5.2,\x1b[2Jb"]
    Path("t.csv").write_text("\n".join(["id,a,label", *rows]))
    run_successfully("train t.csv --ignore id -o m")
    run_successfully("predict m t.csv --id id -o out.csv")
    table = pd.read_csv("out.csv", dtype=str)
    assert table.id.tolist() == ["007", "12345678901234567891", "@x", "-4"]
    assert table.prediction[0] == "'=1+1"
    assert "\x1b" not in run_successfully("predict m t.csv").out


@pytest.mark.parametrize("scale", ["none", "unit"])
@pytest.mark.parametrize(("trained", "tested"), [(3, 5), (5, 3)])
def test_missing_libsvm_columns_are_zeros_on_either_side(trained, tested, scale):
    A, B = np.random.default_rng(0).normal(size=(2, 40, 5))
    A[:, trained:], B[:, tested:] = 0, 0
    dump_svmlight_file(A, A[:, 0], "train", zero_based=False)
    dump_svmlight_file(B, B[:, 0], "test", zero_based=False)
    run_successfully(f"train train --type svr -C 1 --gamma 0.3 --tol 1e-6 --scale {scale} -o m")
    spread = np.abs(A).max() if scale == "unit" else 1
    reference = svm.SVR(gamma=0.3, tol=1e-6).fit(A / spread, A[:, 0])
    actual = np.array(run_successfully("predict m test").out.split(), float)
    np.testing.assert_allclose(actual, reference.predict(B / spread), atol=1e-4)


def test_extra_libsvm_columns_add_to_the_l1_distance():
    X_train, X_test = np.random.default_rng(0).normal(size=(2, 40, 5))
    X_train[:, 3:] = 0
    dump_svmlight_file(X_train, X_train[:, 0], "train", zero_based=False)
    dump_svmlight_file(X_test, X_test[:, 0], "test", zero_based=False)
    run_successfully("train train --type svr --kernel laplacian -C 1 --gamma 0.3 --tol 1e-6 -o m")
    reference = svm.SVR(kernel=partial(laplacian_kernel, gamma=0.3), tol=1e-6)
    expected = reference.fit(X_train, X_train[:, 0]).predict(X_test)
    actual = np.array(run_successfully("predict m test").out.split(), float)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("classes", [[1.0, 2.0], ["10", "9"], [False, True]])
def test_a_model_saved_from_python(classes):
    table = pd.DataFrame({"a": [0, 0.1, 5, 5.1], "b": [9, 9.1, 0, 0.1]})
    labels = np.repeat(classes, 2)
    save(SVC().fit(table, labels), "m")
    table.assign(label=labels).iloc[:, ::-1].to_csv("t.csv", index=False)
    assert run_for_json("predict m t.csv")["score"] == 1


def test_bad_arguments_are_errors():
    write_two_blobs("t.csv", "cat", "dog")
    run_successfully("train t.csv -o m")
    assert "overwrite" in run_for_error("predict m t.csv -o m")
    assert "--id" in run_for_error("predict m t.csv --header Id,Label")
    assert "t.csv" in run_for_error("predict t.csv m")


@pytest.mark.parametrize("dtype", [mark_slow(np.float16), mark_slow(np.uint16), np.uint8])
@pytest.mark.parametrize(
    "model",
    [
        SVC(break_ties=True),
        make_pipeline(make_scaler("standard"), NuSVR()),
        make_pipeline(StandardScaler().set_output(transform="pandas"), OneClassSVM()),
    ],
    ids=["ties", "FeatureScaler", "StandardScaler"],
)
def test_it_agrees_with_python(model, dtype):
    rng = np.random.default_rng(0)
    X, rows = rng.uniform(0, 99, (60, 3)), rng.integers(0, 99, (300, 3))
    save(model.fit(X, np.arange(60) % 4), "model.gsmo")
    np.save("rows.npy", rows.astype(dtype))
    actual = np.array(run_successfully("predict model.gsmo rows.npy").out.split(), float)
    np.testing.assert_allclose(actual, model.predict(rows), atol=1e-5)


def test_only_cells_that_could_run_are_changed():
    safe, risky = ["-Xk3fQ", "@bob", "a\xa0b", "a\u200db"], ["=1+1", "-2+3", "@SUM(A1)", "=A1"]
    rows = [f"{name},{k},{'+ve' if k > 3 else '-ve'}" for k, name in enumerate(safe + risky)]
    Path("t.csv").write_text("\n".join(["id,a,label", *rows]), encoding="utf-8")
    run_successfully("train t.csv --ignore id -o m")
    run_successfully("predict m t.csv --id id -o out.csv")
    expected = ["id,prediction", *(f"{i},-ve" for i in safe), *(f"'{i},+ve" for i in risky)]
    assert Path("out.csv").read_text(encoding="utf-8").splitlines() == expected
    assert run_successfully("predict m t.csv --id id").out.splitlines() == expected


@pytest.mark.parametrize("header", ["", "a\tfrom\tto\tb\tlabel\n"])
@pytest.mark.parametrize("hour", ["08", "10"])
def test_times_between_tabs_are_not_libsvm_pairs(header, hour):
    rows = [f"{k / 4}\t{hour}:30\t11:{k + 10}\t{k % 3}\t{'uv'[k > 9]}\n" for k in range(20)]
    Path("t.tsv").write_text(header + "".join(rows))
    result = run_for_json("train t.tsv")
    assert (result["n_samples"], result["n_features"]) == (20, 2)


@pytest.mark.parametrize("text", ["1\t1:25\t2:30\n2\t1:45\t2:10\n", "1\t2:30\n2\t1:45\t2:10\n"])
def test_libsvm_pairs_between_tabs_are_not_times(text):
    Path("t.txt").write_text(text)
    assert run_for_json("train t.txt")["n_features"] == 2


def test_predictions_are_utf_8_whatever_the_locale(monkeypatch):
    Path("t.csv").write_text("a,label\n1,猫\n5,犬\n", "utf-8")
    run_successfully("train t.csv -o m")
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit, match="0"):
        main(["predict", "m", "t.csv"])
    out.flush()
    assert out.buffer.getvalue().decode().split() == ["猫", "犬"]
