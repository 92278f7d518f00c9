"""Exported models match every spelling of a category as `TableEncoder` does."""

import random
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

from gpusmo import MultiOutputSVR, to_onnx, to_sklearn
from gpusmo.io.encoding import TableEncoder
from tests.support.exchange import pickle_without_gpusmo, run_onnx

CATEGORY_SETS = {
    "words": ["owner", "Rent free", "NA.", "yes", "yes.", "etc...", "a|b", "(c)*", "[^\\]", "x\ny"],
    "codes": ["AA", "Aa", "aa", "b", "B.", "5'", "c .", "'q'", " pad", "None"],
    "unicode": [
        "Straße",
        "café",
        "Việt",
        "İzmir",
        "ΟΔΟΣ",
        "東京",
        "한국",
        "ｶﾞ",
        "kg",
        "office",
        "sss",
    ],
    "numbers": ["0", "1", "-1", "1.5", "250.0", "250.00", "1234567", "0.001", "1e4", "-2500,75"],
    "ambiguous": ["1234", "1.234", "2,500", "7000", "3.125", "-4321", "-4.321", "9" * 31, "3+"],
}
OTHER_CELLS = [
    "c ",
    *["", " ", "''", "'", ".", "-", "NA", "n/a", "null", "nan", "none", "unseen", "true", "-999"],
    *["㎏", "oﬃce", "STRASSE", "ßs", "sß", "etc…", "Viê\u0323t", "\uff2fwner", "ガ", "ow\ufeffner"],
    *[
        "-0",
        ".0",
        "0e9",
        "1.",
        "1,",
        "1e0001",
        "15e-1",
        "12,34,567",
        "9" * 30 + "8",
        "①",
        "0owner0",
    ],
]


def list_number_spellings(value):
    grouped = f"{value:,f}"
    texts = [f"{value:{spec}}" for spec in ["f", "+f", "012f", ".3f", ",.2f", "e", ".6E"]]
    texts += [grouped, grouped.replace(",", " "), grouped.replace(",", "'")]
    texts += [f"{value * 100:f}e-2", f"{value / 1000:f}E+03", f"{value * 10:f}", f"{-value:f}"]
    texts += [text.translate(str.maketrans(".,", ",.")) for text in texts]
    return [*texts, *(text.replace("-", "\N{MINUS SIGN}") for text in texts)]


def generate_cells(categories):
    """Return variants of `categories`, of which some match and others do not."""
    rng = random.Random(0)
    cells = [*categories, *OTHER_CELLS]
    for category in categories:
        if category.removeprefix("-").replace(".", "").replace(",", "").replace("e", "").isdigit():
            cells += list_number_spellings(Decimal(category.replace(",", ".")))
    edits = [
        str.upper,
        str.lower,
        str.swapcase,
        *(
            text.format
            for text in ["{}.", " {}", "{}\t\n", "\ufeff{}\xa0", "'{}'", '"{}"', "'{}\""]
        ),
        lambda cell: cell[:-1],
        lambda cell: unicodedata.normalize("NFD", cell),
        lambda cell: unicodedata.normalize("NFKC", cell),
    ]
    for cell in [*categories * 30, *cells]:
        for edit in rng.choices(edits, k=rng.randint(1, 3)):
            cell = edit(cell)
        cells.append(cell)
    return cells


def fit_indicator_model(categories, missing_values):
    """Return a pipeline whose predictions are the indicators of `categories`."""
    encoder = TableEncoder(categorical=(0,), missing_values=missing_values).fit({"c": ["a"]})
    encoder.categories_ = [categories]  # `fit` would merge some of them
    indicators = np.eye(len(categories) + 1, len(categories))
    regressor = MultiOutputSVR(kernel="linear", C=10, epsilon=0.01).fit(indicators, indicators)
    return make_pipeline(encoder, regressor)


@pytest.mark.parametrize("target", ["onnx", "sklearn"])
@pytest.mark.parametrize(
    ("name", "missing_values"),
    [*((name, None) for name in CATEGORY_SETS if name != "codes"), ("codes", ("-999", "b."))],
)
def test_every_spelling_gets_the_encoders_category(name, missing_values, target):
    categories = CATEGORY_SETS[name]
    model = fit_indicator_model(categories, missing_values)
    table = pd.DataFrame({"c": generate_cells(categories)})
    expected = model[0].transform(table)
    assert 0.1 < expected.sum(axis=1).mean() < 0.9
    if target == "onnx":
        pytest.importorskip("onnx")
        actual = run_onnx(to_onnx(model), table)["variable"].round()
    else:
        actual = pickle_without_gpusmo(to_sklearn(model))[0].transform(table)
    assert table["c"][(actual != expected).any(axis=1)].tolist() == []


@pytest.mark.parametrize("missing_values", [None, ()])
@pytest.mark.parametrize(
    "cells",
    [
        [1, 2, 3],
        [1.0, np.nan, 2.5],
        [True, False],
        pd.Series(["None", None, np.nan, "nan", 1], dtype=object),
        pd.Series(["1", None], dtype="category"),
        pd.Series(["1", None], dtype="str"),
    ],
)
def test_scikit_learn_takes_categories_of_any_type(cells, missing_values):
    categories = ["01", "2.50", "true", *(["None", "nan"] if missing_values == () else [])]
    model = fit_indicator_model(categories, missing_values)
    table = pd.DataFrame({"c": cells})
    np.testing.assert_array_equal(to_sklearn(model)[0].transform(table), model[0].transform(table))
