"""A table's parse depends on its cells alone, and `TableEncoder` applies it to data frames."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

from gpusmo import SVC, load, save
from gpusmo.io.encoding import TableEncoder
from gpusmo.io.readers.column import Column
from gpusmo.io.readers.dataset import ReaderOptions
from gpusmo.io.readers.dataset_reader import read_dataset
from tests.io.fuzzing import parametrize_example_count

FRAME = pd.DataFrame({"colour": ["red", "blue", "red"], "age": [30, None, 50], "pay": [1, 2, 3]})


def generate_table(rng, row_count):
    numbers = rng.normal(0, 3000, row_count)
    return pd.DataFrame(
        {
            "id": rng.permutation(row_count) * 3,
            "unformatted": numbers.round(2),
            "three_decimals": [f"{value:.3f}" for value in rng.uniform(1, 99, row_count)],
            "amount": [f"${value:,.2f}" for value in np.abs(numbers)],
            "count": [f"{value:,}" for value in rng.integers(0, 9000, row_count)],
            "rate": [f"{value:.1%}" for value in rng.random(row_count)],
            "incomplete": np.where(rng.random(row_count) < 0.2, "NA", numbers.round().astype(str)),
            "code": rng.choice(["900000000000000001", "900000000000000002", "07", "7"], row_count),
            "rooms": rng.choice(["1", "2", "3+"], row_count),
            "day": pd.date_range("2001-01-01", periods=row_count),
            "label": rng.choice(["01", "02"], row_count),
        }
    )


def read_columns(frame, path):
    """Return each column's parsed cells, and the reasons for the columns that are excluded."""
    frame.to_csv(path, index=False)
    data = read_dataset(ReaderOptions(str(path), categorical=("code",)))
    return data.X.to_pydict() | {"label": list(data.labels)}, data.excluded_columns


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]
)
def test_a_parse_depends_neither_on_length_nor_on_column_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame = generate_table(rng, 6000)
    expected, expected_excluded = read_columns(frame, tmp_path / "t.csv")
    assert expected_excluded == {"id": "identifier", "day": "date or time"}
    assert expected["count"] == [int(text.replace(",", "")) for text in frame["count"]]
    assert (expected["code"], expected["label"]) == (list(frame.code), list(frame.label))
    for row_count in 25, int(rng.integers(30, 2500)), 6000:
        part = frame[rng.permutation(frame.columns)][:row_count]
        actual, actual_excluded = read_columns(part, tmp_path / "t.csv")
        assert actual_excluded == expected_excluded
        np.testing.assert_equal(actual, {name: expected[name][:row_count] for name in expected})


CELLS = st.from_regex(r"[+-]?[0-9]{0,4}\.?[0-9]{0,4}(e-?[0-9])?", fullmatch=True)


@parametrize_example_count(quick=40, full=100)
def test_the_fast_cast_agrees_with_the_general_parser(example_count):
    @settings(max_examples=example_count)
    @example(["1.250", "."])
    @example(["7", "."])
    @given(
        st.lists(
            CELLS | st.sampled_from(["NA", "nan", "inf", "-9", ".", "1.250", "0x1"]),
            min_size=1,
            max_size=4,
        )
    )
    def check_example(cells):
        for missing_values in None, ("-9",):
            fast = Column(pa.array(cells), missing_values=missing_values)
            general = Column(pa.array(cells).dictionary_encode(), missing_values=missing_values)
            np.testing.assert_array_equal(fast.numbers, general.numbers)
            if not general.proven_marks:
                assert fast.ambiguous_separators == general.ambiguous_separators
            assert (fast.proven_marks, fast.number_format) == (
                general.proven_marks,
                general.number_format,
            )

    check_example()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["1.234.567", "1.234"], [1234567, 1234]),
        (["12,34,567.5", "1'200"], [1234567.5, 1200]),
        (["-$1,200.50", "($3)", "$-4", "0"], [-1200.5, -3, -4, 0]),
        (["1 200,5 €", "\N{MINUS SIGN}3 €"], [1200.5, -3]),
        (["5%", "6 %", "0.07"], [5, 6, np.inf]),
        (["$5", "$6", "€7"], [5, 6, np.inf]),
        (["1,23,4", "12 kg", "1e5"], [np.inf, np.inf, 1e5]),
    ],
)
def test_number_formats(cells, expected):
    assert Column(pa.array(cells)).numbers.tolist() == expected


def test_an_unfitted_encoder_raises_not_fitted_error():
    for call in lambda: TableEncoder().transform(FRAME), TableEncoder().get_feature_names_out:
        with pytest.raises(NotFittedError):
            call()


def test_an_encoder_takes_the_columns_of_its_fit_by_name():
    encoder = TableEncoder(categorical=(0,))
    expected = encoder.fit_transform(FRAME)
    np.testing.assert_array_equal(encoder.transform(FRAME.iloc[:, ::-1]), expected)
    assert encoder.fit(FRAME.to_numpy()).get_feature_names_out()[-1] == "x0_red"


def test_a_pipeline_can_pass_data_frames(tmp_path):
    model = make_pipeline(TableEncoder(categorical=(0,)), SVC()).set_output(transform="pandas")
    save(model.fit(FRAME, [0, 1, 0]), tmp_path / "m")
    for fitted in model, load(tmp_path / "m"):
        assert list(fitted[0].transform(FRAME)) == ["age", "pay", "colour_blue", "colour_red"]
        assert fitted.predict(FRAME.iloc[:, ::-1]).tolist() == model.predict(FRAME).tolist()
