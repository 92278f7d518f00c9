"""Models of the real svm-train, compared with svm-predict. tests/cli exports gpusmo's own."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import gpusmo
from gpusmo import load, save, to_sklearn
from tests.support.command import run_for_error, run_successfully
from tests.support.exchange import (
    FOUR_CLASS_LABELS,
    KERNELS,
    TARGETS,
    X_TEST,
    X,
    assert_same_results,
    fit_estimator,
    parametrize_containers,
    parametrize_kernels,
    parametrize_svm_types,
    run_libsvm,
    run_onnx,
    run_svm_predict,
    write_rows,
)

LIBSVM_TYPE_ORDER = ["SVC", "NuSVC", "OneClassSVM", "SVR", "NuSVR"]  # in the order of -s


def train_and_predict_with_libsvm(
    options="", rows=X, labels=FOUR_CLASS_LABELS, test=X_TEST, zero_based=False
):
    write_rows("train", rows, labels, zero_based)
    write_rows("test", test, zero_based=zero_based)
    run_libsvm(f"svm-train {options} train model")
    return run_svm_predict("model")


def predict_with_gpusmo(options=""):
    run_successfully(f"predict model test -o predicted {options}")
    return np.loadtxt("predicted")


@parametrize_svm_types
@parametrize_kernels
def test_an_imported_model_gives_libsvms_predictions(name, target, kernel):
    options = f"-s {LIBSVM_TYPE_ORDER.index(name)} -t {KERNELS.index(kernel)} -d 2 -g 0.2 -r 0.3"
    expected, model = train_and_predict_with_libsvm(options, labels=TARGETS[target]), load("model")
    assert (type(model).__name__, model.kernel) == (name, kernel)
    run_successfully("export model -o again")
    for actual in (
        model.predict(X_TEST), model.predict(sparse.csr_matrix(X_TEST)), predict_with_gpusmo(),
        to_sklearn(model).predict(X_TEST), run_svm_predict("again"),
    ):  # fmt: skip
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@parametrize_svm_types
@parametrize_containers
def test_an_exported_model_predicts_the_same_in_libsvm_and_after_import(name, target, container):
    save(estimator := fit_estimator(gpusmo, name, target, container=container), "model.gsmo")
    write_rows("test", X_TEST)
    run_successfully("export model.gsmo -o model")
    for actual in run_svm_predict("model"), load("model").predict(X_TEST):
        np.testing.assert_allclose(actual, estimator.predict(X_TEST), rtol=0, atol=1e-9)


def test_classes_are_sorted_and_ties_are_broken_as_in_libsvm(gpu):
    expected, model = train_and_predict_with_libsvm("-c 100"), load("model")
    assert model.classes_.tolist() == [-2, 0, 3, 7]
    votes = model.decision_function(X_TEST).round()
    assert np.any(model.classes_[votes.argmax(axis=1)] != expected)
    save(model, "saved")
    for copy in model, load("saved"), load("saved", "cuda"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy.predict(X_TEST), expected)
    pytest.importorskip("onnx")
    np.testing.assert_array_equal(run_onnx(gpusmo.to_onnx(model), X_TEST)["label"], expected)


@pytest.mark.parametrize(("target", "atol"), [("two", 1e-5), ("four", 5e-3)])
def test_probabilities_match_libsvm(target, atol):
    train_and_predict_with_libsvm("-b 1", labels=TARGETS[target])
    expected = run_svm_predict("model", options="-b 1")[:, 1:]
    order = np.argsort(list(dict.fromkeys(TARGETS[target])))
    np.testing.assert_allclose(load("model").predict_proba(X_TEST), expected[:, order], atol=atol)


@pytest.mark.parametrize("svm_type", [2, 3])
def test_other_types_predict_the_same_with_libsvms_noise_model(svm_type):
    if svm_type == 2:  # only LIBSVM 3.3 and later write this line
        expected = train_and_predict_with_libsvm("-s 2")
        text = Path("model").read_text().replace("\nSV\n", "\nprob_density_marks -1 0 1\nSV\n")
        Path("model").write_text(text)
    else:
        expected = train_and_predict_with_libsvm("-s 3 -b 1")
    np.testing.assert_allclose(load("model").predict(X_TEST), expected, atol=1e-9)


def test_columns_that_no_support_vector_uses():
    expected = train_and_predict_with_libsvm("-s 3", rows=X * [1, 1, 1, 1, 0, 0])
    model = load("model", zero_based=False)
    assert model.n_features_in_ == 4
    for actual in (
        model.predict(X_TEST), model.predict(X_TEST.tolist()), predict_with_gpusmo(),
        model.predict(sparse.csr_matrix(X_TEST)),
        load("model", n_features=6, zero_based=False).predict(X_TEST),
    ):  # fmt: skip
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    np.save("test.npy", X_TEST)
    run_successfully("predict model test.npy -o predicted --features 6 --index-base 1")
    np.testing.assert_allclose(np.loadtxt("predicted"), expected, atol=1e-9)
    narrow_predictions = model.predict(sparse.csr_matrix(X_TEST[:, :3]))
    np.testing.assert_allclose(
        narrow_predictions, model.predict(X_TEST * [1, 1, 1, 0, 0, 0]), atol=1e-12
    )
    with pytest.raises(ValueError, match="expecting 4 features"):
        model.predict(X_TEST[:, :3])
    with pytest.raises(ValueError, match="expecting 5 features"):
        load("model", n_features=5, zero_based=False).predict(X_TEST)
    with pytest.raises(ValueError, match="uses 4 features, so it cannot have 3"):
        load("model", n_features=3)
    with pytest.raises(ValueError, match="expecting 4 features"):
        model.fit(X[:, :4], FOUR_CLASS_LABELS).predict(X_TEST)


def test_features_numbered_from_zero():
    expected = train_and_predict_with_libsvm(zero_based=True)
    np.testing.assert_array_equal(load("model").predict(X_TEST), expected)
    np.testing.assert_array_equal(predict_with_gpusmo(), expected)
    expected = train_and_predict_with_libsvm(rows=X * [0, 1, 1, 1, 1, 1], zero_based=True)
    np.testing.assert_array_equal(load("model", zero_based=True).predict(X_TEST), expected)
    np.testing.assert_array_equal(predict_with_gpusmo(), expected)


def test_an_unused_index_0_never_shifts_the_columns():
    expected = train_and_predict_with_libsvm(rows=X * [0, 1, 1, 1, 1, 1], zero_based=True)
    for model in load("model"), pickle.loads(pickle.dumps(load("model"))):
        for rows in X_TEST, sparse.csr_matrix(X_TEST):
            with pytest.raises(ValueError, match=r"indices 1 to 5.* zero_based=True"):
                model.predict(rows)
    with pytest.raises(ValueError, match="zero_based=True"):
        load("model", n_features=6)
    np.save("test.npy", X_TEST)
    for command in "predict model test.npy", "export model -o again":
        assert "--index-base 0" in run_for_error(f"{command} --features 6")
    run_successfully("predict model test.npy -o predicted --features 6 --index-base 0")
    np.testing.assert_array_equal(np.loadtxt("predicted"), expected)
    run_successfully("export model -o again --features 6 --index-base 0")
    np.testing.assert_array_equal(run_svm_predict("again"), expected)


def test_a_precomputed_kernel():
    for name, rows in ("train", X), ("test", X_TEST):
        pairs = (enumerate([index + 1, *row]) for index, row in enumerate((rows @ X.T).tolist()))
        lines = (" ".join(f"{j}:{value}" for j, value in row) for row in pairs)
        Path(name).write_text(
            "".join(f"{FOUR_CLASS_LABELS[index % 4]} {line}\n" for index, line in enumerate(lines))
        )
    run_libsvm("svm-train -t 4 train model")
    np.testing.assert_array_equal(load("model").predict(X_TEST @ X.T), run_svm_predict("model"))
    np.testing.assert_array_equal(predict_with_gpusmo(), run_svm_predict("model"))


def test_no_support_vectors():
    train_and_predict_with_libsvm("-s 3", labels=np.full(120, 2.5))
    np.testing.assert_array_equal(load("model").predict(X_TEST), 2.5)


@pytest.mark.parametrize(
    ("start", "old", "new"),
    [("\ufeff", "\n", "\r\n"), ("\n", "\n", "\n\n"), ("", " ", "\t")],
    ids=["Windows", "empty lines", "tabs"],
)
def test_a_bom_and_other_whitespace_are_accepted(start, old, new):
    expected = train_and_predict_with_libsvm()
    Path("model").write_bytes((start + Path("model").read_text().replace(old, new)).encode())
    np.testing.assert_array_equal(load("model").predict(X_TEST), expected)


SMALL_MODEL = """svm_type c_svc
kernel_type rbf
gamma 0.5
nr_class 2
total_sv 2
rho 0.25
label 1 -1
nr_sv 1 1
SV
1 1:0.5 2:1
-1 2:0.125
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("svm_type c_svc", "solver_type L2R_LR", "LIBLINEAR"),
        ("c_svc", "svdd", "svm_type 'svdd'"),
        ("rbf", "stump", "kernel_type 'stump'"),
        ("gamma", "sigma", "field 'sigma'"),
        ("gamma 0.5\n", "", "'gamma'"),
        ("gamma 0.5", "gamma 0,5", "'gamma'"),
        ("gamma 0.5", "gamma -1", "'gamma'"),
        ("nr_class 2", "nr_class 1", "only one class"),
        ("nr_class 2", "nr_class 2000000000", "'label'"),
        ("total_sv 2", "total_sv 3", "2 support vectors where total_sv says 3"),
        ("rho 0.25", "rho nan", "'rho'"),
        ("label 1 -1", "label 1 1", "repeated"),
        ("nr_sv 1 1", "nr_sv 3 -1", "nr_sv"),
        ("nr_sv", "probA 1\nnr_sv", "'probB'"),
        ("1 1:0.5", "1:0.5", "coefficient"),
        ("1:0.5", "3:0.5", "index:value"),
        ("1:0.5", "1:inf", "infinite"),
        ("2:1", "2000000000:1", "over the limit"),
        ("rbf", "precomputed", "0:ROW"),
    ],
)
def test_the_error_names_each_kind_of_corruption(old, new, message):
    Path("model").write_text(SMALL_MODEL.replace(old, new))
    with pytest.raises(ValueError, match=f"^model .*{message}"):
        load("model")


def test_every_truncation_is_rejected():
    for length in range(len(SMALL_MODEL)):
        Path("model").write_text(SMALL_MODEL[:length])
        with pytest.raises(ValueError, match=r"^model "):
            load("model")
    assert "truncated" in run_for_error("info model")


def test_info_shows_only_the_fields_in_the_file():
    Path("model").write_text(SMALL_MODEL)
    summary = dict(line.split("  ", 1) for line in run_successfully("info model").out.splitlines())
    assert summary["support vectors"].strip() == "2"
    assert summary["trained by"].strip() == "LIBSVM"
    assert not summary.keys() & {"C", "KKT gap", "solver"}


def test_features_cannot_be_set_for_a_gpusmo_model_file():
    save(gpusmo.SVC().fit(X, FOUR_CLASS_LABELS), "model")
    with pytest.raises(ValueError, match="no LIBSVM model"):
        load("model", n_features=6)


@pytest.mark.parametrize("classes", [None, 2, 4])
@parametrize_containers
def test_a_linear_model_whose_terms_cancel(classes, container):
    rows = X[:, :2] * [10, 3e4] + [40, 9e4]  # like ages and salaries
    estimator_class = gpusmo.SVC if classes else gpusmo.SVR
    y = np.arange(120) % classes if classes else X[:, 2] + X[:, 0]
    save(
        estimator := estimator_class(kernel="linear", C=1000).fit(container(rows), y), "model.gsmo"
    )
    converted = to_sklearn(estimator)
    assert len(converted.support_) <= 7
    assert_same_results(converted, estimator, container(rows), atol=1e-6)
    write_rows("test", rows)
    run_successfully("export model.gsmo -o model")
    np.testing.assert_allclose(run_svm_predict("model"), estimator.predict(rows), atol=1e-6)
