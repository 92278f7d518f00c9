"""docs/switching.md: its recipes run, and its table names real options."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.pipeline import make_pipeline

import gpusmo
from gpusmo.io.scaling import make_scaler
from tests.support.command import run_successfully
from tests.support.exchange import (
    FOUR_CLASS_LABELS,
    X_TEST,
    X,
    assert_same_results,
    fit_estimator,
    parametrize_containers,
    parametrize_svm_types,
    run_libsvm,
    run_svm_predict,
    write_rows,
)


def read_page():
    """Return the page's text. Call it only within a test, since the Docker image has no docs."""
    path = Path(__file__).parents[2] / "docs" / "switching.md"
    if not path.parent.is_dir():
        pytest.skip("This test needs the repository's docs/ directory.")
    return path.read_text("utf-8")


def read_code_block(heading):
    return re.search(rf"# {heading}\n.*?```\w+\n(.*?)```", read_page(), re.DOTALL)[1]


@pytest.mark.filterwarnings("ignore:.*Any type hint", "ignore:codecs.open")  # in MLflow's own code
@pytest.mark.parametrize(
    ("heading", "packages"),
    [
        ("scikit-learn", []),
        ("ONNX Runtime", ["onnxruntime", "onnx"]),
        ("joblib", []),
        ("skops", ["skops"]),
        pytest.param("MLflow", ["mlflow", "skops"], marks=pytest.mark.slow),
    ],
)
def test_a_recipe_gives_the_models_labels(heading, packages):
    for package in packages:
        pytest.importorskip(package)
    exec(read_code_block("Recipes") + read_code_block(heading), namespace := {})
    np.testing.assert_array_equal(namespace["labels"], namespace["model"].predict(namespace["X"]))


def test_the_libsvm_recipe():
    write_rows("train.txt", X, FOUR_CLASS_LABELS)
    write_rows("test.txt", X_TEST)
    train, predict = read_code_block("LIBSVM's models").splitlines()
    run_libsvm(train)
    run_successfully(predict.removeprefix("gpusmo "))
    actual = np.loadtxt("predictions.txt", comments="prediction")
    np.testing.assert_array_equal(actual, run_svm_predict("model.txt", "test.txt"))


@parametrize_svm_types
@parametrize_containers
def test_skops_needs_to_trust_only_public_classes(name, target, container):
    skops = pytest.importorskip("skops.io")
    model = make_pipeline(
        make_scaler("unit").fit(X), fit_estimator(gpusmo, name, target, container=container)
    )
    copy = skops.loads(skops.dumps(model), trusted=[*map(type, model), sparse.csr_matrix])
    assert_same_results(copy, model, atol=0)


def test_the_table_names_only_real_options():
    rows = [line.split("|") for line in read_page().splitlines() if line.count("|") == 6][2:]
    options = {option for row in rows for option in re.findall(r"`(-[\w-]+)", row[4])}
    assert len(options) > 10
    assert options <= set(re.findall(r"-[\w-]+", run_successfully("train --help").out))
    parameters = {name for row in rows for name in re.findall(r"^ `(\w+)", row[5])}
    assert parameters <= {*gpusmo.__all__, *gpusmo.SVC().get_params(), "nu", "epsilon"}
