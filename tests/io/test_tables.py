import bz2
import gzip
import io
import lzma

import numpy as np
import pandas as pd
import pytest

from gpusmo.io.readers.dataset import ReaderOptions
from gpusmo.io.readers.dataset_reader import read_dataset

X = np.array([[5.1, 3.5, 1400], [4.9, -3, 0.25], [6.2, 2.9, 4.3], [5.9, 3, 5.1]])
LABELS = ["red fox", "red fox", "owl", "owl"]
BODY = "5.1,3.5,1400,red fox\n4.9,-3,0.25,red fox\n6.2,2.9,4.3,owl\n5.9,3,5.1,owl\n"
CLEAN = "a,b,c,kind\n" + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read_content(content, schema=None, **options):
        path = tmp_path / "t.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(ReaderOptions(str(path), **options), schema)

    return read_content


VARIANTS = {
    "clean": CLEAN,
    "no header": BODY,
    "no last newline": CLEAN[:-1],
    "decimal commas": GERMAN,
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "byte-order mark and CRLF": "\ufeff" + BODY.replace("\n", "\r\n"),
    "typographic minus": GERMAN.replace("-", "\N{MINUS SIGN}"),
    "thousands separators": CLEAN.replace("1400", '"1,400"'),
    "thousands separators beside decimal commas": GERMAN.replace("1400", "1.400"),
    "spaces between thousands": GERMAN.replace("1400", "1\u202f400"),
    "a negative number in parentheses": CLEAN.replace("-3", "(3)"),
    "a byte-order mark on each line": "".join(f"\ufeff{line}\n" for line in CLEAN.splitlines()),
    "a repeated header": CLEAN.replace("6.2", "\ufeffa,b,c,kind\n6.2"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": "Animals\nSeen in May, by ear\n\n" + CLEAN,
    "padded title": "Animals,,,\nYear:,2024,,\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "padded cells": CLEAN.replace(",", " , "),
    "aligned with spaces": CLEAN.replace("red fox", '"red fox"').replace(",", "   "),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "empty first column": "," + CLEAN.replace("\n", "\n,"),
    "wrapped heading": CLEAN.replace("a,", '"a\nin cm",', 1),
    "pandas index": pd.DataFrame(X).assign(label=LABELS).to_csv(),
    "pandas numbered columns": pd.DataFrame(X).assign(kind=LABELS).to_csv(index=False),
    "R's header, one cell short": '"a" "b" "c" "kind"\n'
    + "".join(f'"{n}" {a} {b} {c} "{LABELS[n]}"\n' for n, (a, b, c) in enumerate(X)),
    "labels in single quotes": CLEAN.replace("owl", "'owl'"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_of_a_table_reads_like_the_clean_one(read, name):
    data = read(VARIANTS[name])
    np.testing.assert_array_equal(data.X, X, strict=True)
    assert list(data.labels) == LABELS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("\n6.2,2.9", "\n\n6.2,3 kg"), r"line 5, column 2 \('b'\): '3 kg'"),
        (CLEAN.replace("4.9", "x").replace("4.3", "$4"), "line 3, column 1.*line 4, column 3"),
        (CLEAN + "Total,6.4,9,\n", "line 6, column 1.*is a total"),
        (BODY.replace("3.5", "3.5x"), "line 1, column 2: '3.5x'"),
        ("0.5x,1\n0.7,0\n0.1,1\n", "line 1, column 1: '0.5x'"),
        (BODY.replace("0.25", "inf"), "line 2, column 3: 'inf'"),
        (BODY.replace("0.25", "1e999"), "line 2, column 3"),
        ("1,400\t2\tz\n2,500\t3\tz\n3\t4\tz\n", "line 1, column 1.*thousands"),
        (CLEAN.replace("4.3,owl", "4.3,"), "line 4, column 4.*is no label"),
        ("0.5,1\n0.7,NA\n0.1,0\n", "line 2, column 2.*'NA'"),
        (CLEAN.replace("4.3,", ""), "line 4 has 3 cell"),
        (BODY.replace("1400,", "") + BODY, "line 1 has 3 cell"),
        (CLEAN.replace("4.3,", '4.3,"'), "line 4 has a stray quote"),
        (CLEAN.replace("b,", "a,"), "several columns named 'a'"),
        ("1,0.5,0\n2,0.7,1\n", "--label-column"),
        ("0.1,0.5\n0.2,0.7\n", "--label-column"),
        ("", "no rows"),
        ("a,b,c\n", "no rows"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("<!DOCTYPE html>\n<p>404</p>", "HTML"),
        (gzip.compress(CLEAN.encode())[:-12], "truncated"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_an_error_names_its_line_and_column(read, content, cause):
    with pytest.raises(ValueError, match=rf"t\.csv.*{cause}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "options", "labels"),
    [
        ("a,Class,b\n1,+1,2\n3,-1,4\n", {}, ["+1", "-1"]),
        ("cat,1,2\ndog,3,4\n", {}, ["cat", "dog"]),
        ("1,2,y\n3,4,n\n", {}, ["y", "n"]),
        ("08,0.5,0\n09,0.7,0\n", {}, ["08", "09"]),
        ("0,0.5,8\n0,0.7,9\n", {}, ["8", "9"]),
        ("1,0.5,0\n2,0.7,1\n", {"label_column": "last"}, ["0", "1"]),
        ("id,a,b,c\nx1,1,0.5,0.1\nx2,2,0.7,0.1\n", {"ignore": ("id",)}, ["1", "2"]),
        ("a;b;y\n1;2;0,5\n3;4;1,5\n", {"task": "regression"}, ["0.5", "1.5"]),
    ],
)
def test_the_label_column(read, content, options, labels):
    data = read(content, **options)
    assert (list(data.labels), data.X.shape) == (labels, (2, 2))


def test_a_header_of_numbers_is_not_silently_a_row(read):
    content = "400,410,420,kind\n" + BODY
    with pytest.raises(ValueError, match="--has-header or --no-header"):
        read(content)
    np.testing.assert_array_equal(read(content, header=True).X, X)
    assert len(read(content, header=False).X) == 5
    data = read(content, label_column="kind")
    np.testing.assert_array_equal(data.X, X)
    assert read("420,400,410\n3,1,2\n", data.schema).X.tolist() == [[1, 2, 3]]


def test_one_class_keeps_a_coordinate_named_y(read):
    assert read("x,y\n0.5,0.1\n0.2,0.3\n", task="one-class").X.shape == (2, 2)


def test_a_later_file_is_matched_by_name_or_by_column_count(read):
    schema = read(CLEAN).schema
    for content, has_labels in [
        ("Kind,note,C,a,b\nowl,,3,1,2\n", True),
        ("c,b,a,kind\n3,2,1,\n", False),
        ("1,2,3\n", False),
        ("1,2,3,owl\n", True),
    ]:
        data = read(content, schema, classes=("owl",))
        assert (data.X.tolist(), data.labels is not None) == ([[1, 2, 3]], has_labels)
    with pytest.raises(ValueError, match=r"lacks the column\(s\) 'b'"):
        read("a,c,d\n1,2,3\n", schema)
    with pytest.raises(ValueError, match="has 2 columns, but the model needs 3"):
        read("1,2\n", schema)


def test_an_ignored_column_is_never_taken_for_a_feature_later(read):
    schema = read("7,0.5,0.6,a\n8,0.1,0.2,b\n", ignore=("1",)).schema
    assert read("9,1,2,a\n", schema, classes=("a",)).X.tolist() == [[1, 2]]
    assert read("9,1,2\n", schema, id_column="first").X.tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="--label-column or --ignore"):
        read("9,1,2\n", schema)


def test_lines_are_counted_across_blocks(read):
    np.testing.assert_array_equal(read(BODY * 20_000, missing_values=()).X, np.tile(X, (20_000, 1)))
    with pytest.raises(ValueError, match="line 80002, column 2"):
        read(BODY * 20_000 + "\n1,x,3,owl\n")


def test_pixels_stay_bytes_only_while_all_fit(read):
    pixels = ("255," * 64 + "a\n") * 40
    np.testing.assert_array_equal(read(pixels).X, np.full((40, 64), 255, np.uint8), strict=True)
    wider = read(pixels + "256,-1,0.5,2," * 16 + "b\n", label_column="last").X
    assert wider.tolist() == [[255] * 64] * 40 + [[256, -1, 0.5, 2] * 16]


def test_a_limit_leaves_the_rest_unread(read):
    content = gzip.compress((BODY * 20_000).encode() + b"\xff,broken\n")[:-30]
    assert read(content, limit=50, missing_values=()).X.shape == (50, 3)
    with pytest.raises(ValueError, match="truncated"):
        read(content)


def test_real_tables(data_directory):
    digits = read_dataset(ReaderOptions(str(data_directory / "tables/mnist_train_100.csv")))
    assert (digits.X.shape, list(digits.labels[:3])) == ((100, 784), ["5", "0", "4"])
    assert np.isnan(
        read_dataset(ReaderOptions(str(data_directory / "tables/iris_blank_cells.data"))).X[6, 1]
    )


@pytest.mark.parametrize(
    ("content", "candidates"),
    [
        ("M,0.5,12\nF,0.7,9\nM,0.1,9\n", "column 1 or column 3"),
        ("stayed,age,port\n0,2.5,N\n1,3.5,W\n0,4.5,N\n", "'stayed'.*'port'"),
        ("lived,class,fare\n0,first,2.5\n1,third,3.5\n0,first,4.5\n", "'class'.*'lived'"),
    ],
)
def test_where_several_columns_could_be_the_label_they_are_named(read, content, candidates):
    with pytest.raises(ValueError, match=f"could be .*{candidates}.*--label-column"):
        read(content)


def test_the_header_of_pandas_over_integers(read):
    data = read("0,1,2,3\n" + "5,7,9,1\n5,8,7,2\n" * 3)
    assert (data.X.shape, set(data.labels)) == ((6, 3), {"1", "2"})


def test_a_class_named_target_is_no_header(read):
    content = "0.1,0.2,0.3,target\n0.5,0.1,0.2,other\n0.4,0.5,0.6,target\n"
    schema = (data := read(content)).schema
    assert len(data.X) == 3
    assert len(read(content[:37], schema, classes=("other", "target")).X) == 2


def test_an_identifier_is_never_taken_for_a_feature_of_a_model_without_names(read):
    schema = read(BODY).schema
    assert read("id,a,b,c\n7,1,2,3\n", schema).X.tolist() == [[1, 2, 3]]
    with pytest.raises(ValueError, match="--label-column or --ignore"):
        read("7,1,2,3\n", schema, classes=tuple(LABELS))


@pytest.mark.parametrize("limit", [None, 3])
def test_an_empty_row_keeps_its_index_among_rows_to_predict(read, limit):
    data = read("a,b,c\n1,2,3\n,,\n4,5,6\n,,\n", read(CLEAN).schema, limit=limit)
    np.testing.assert_array_equal(
        data.X, [[1, 2, 3], [np.nan] * 3, [4, 5, 6], [np.nan] * 3][:limit]
    )


def test_a_late_decimal_point_between_semicolons(read):
    assert read("a;b;label\n" + "1;2;u\n" * 40 + "5.5;2;v\n").X[-1].tolist() == [5.5, 2]


def test_options_override_format_detection(read):
    content = CLEAN.replace(",", ":").replace("owl", "h\xe9ron").encode("cp1252")
    with pytest.raises(ValueError, match="--encoding"):
        read(content)
    data = read(content, delimiter=":", encoding="cp1252", format="table")
    assert (data.X.tolist(), data.labels[-1]) == (X.tolist(), "h\xe9ron")


ROWS = np.arange(40)
CELLS_AND_TYPES = {
    "age": (ROWS % 7 * 1.5, "numbers"),
    "rooms": (np.where(ROWS % 5, ROWS % 3, "?"), "numbers"),
    "active": (ROWS % 2 == 0, "numbers"),
    "paid": (ROWS**2, "numbers"),
    "smoker": (np.where(ROWS % 2, "yes", "no"), "categories"),
    "term": (np.where(ROWS % 2, "36 months", "60 months"), "categories"),
    "band": (np.where(ROWS % 2, "18-25", "26-40"), "categories"),
    "customer_id": (ROWS // 2 * 11, "repeated identifier"),
    "store_id": (ROWS % 7, "categories"),
    "has_id": (ROWS % 2, "categories"),
    "uric_acid": (ROWS * 7 + 100, "numbers"),
    "sales_to_date": (ROWS * 500 + 30_000, "numbers"),
    "sale_date": (ROWS % 28 + 20_240_101, "date or time"),
    "dilution": (np.where(ROWS % 2, "1:10", "1:20"), "categories"),
    "children": (np.where(ROWS, ROWS % 3, "3+"), "categories"),
    "price": ([f"${n * 999:,.2f}" for n in ROWS * 2], "numbers"),
    "PassengerId": (ROWS * 3, "identifier"),
    "case": (ROWS[::-1] + 100, "identifier"),
    "remark": ([f"said {chr(0x3B1 + n)} twice" for n in ROWS], "free text"),
    "born": ([f"{n % 9 + 1}/3/1990" for n in ROWS], "date or time"),
    "seen": (pd.date_range("2024-01-01", periods=40), "date or time"),
    "opens": (np.where(ROWS % 2, "08:30", "09:00"), "date or time"),
    "blank": ([None] * 40, "empty"),
}


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet", "to_excel"])
def test_every_column_type_is_inferred(read, writer):
    frame = pd.DataFrame({name: cells for name, (cells, _) in CELLS_AND_TYPES.items()}).assign(
        label=ROWS % 2
    )
    getattr(frame, writer)(file := io.BytesIO(), index=False)
    data = read(file.getvalue())
    categorical = data.schema.encoder.categorical
    feature_types = {
        name: "categories" if index in categorical else "numbers"
        for index, name in enumerate(data.features)
    }
    assert feature_types | data.excluded_columns == {
        name: column_type for name, (_, column_type) in CELLS_AND_TYPES.items()
    }


def test_a_workbook_of_several_tables_needs_a_sheet(read):
    with pd.ExcelWriter(file := io.BytesIO(), engine="openpyxl") as book:
        for name, rows in {"old": X, "new": 2 * X}.items():
            pd.DataFrame(rows).assign(label=LABELS).to_excel(book, sheet_name=name, startrow=2)
    with pytest.raises(ValueError, match=r"'old', 'new'.*--sheet"):
        read(file.getvalue())
    for sheet in "new", "2":
        np.testing.assert_array_equal(read(file.getvalue(), sheet=sheet).X, 2 * X)


def test_many_distinct_strings_never_become_as_many_features(read):
    content = "name,a,label\n" + "".join(f"user{n}x,{n % 7},{n % 2}\n" for n in range(100_000))
    assert read(content).excluded_columns == {"name": "free text"}
    data = read(content, keep=("name",))
    assert len(data.schema.encoder.fit(data.X).categories_[0]) == 200


@pytest.mark.parametrize("is_workbook", [False, True])
def test_a_point_that_may_mark_thousands_is_not_guessed(read, is_workbook):
    frame = pd.DataFrame({"pay": ["38.100", "950", "1.250"], "label": list("uvu")})
    file = io.BytesIO()
    frame.to_excel(file, index=False) if is_workbook else frame.to_csv(file, sep=";", index=False)
    with pytest.raises(ValueError, match=r"38\.100.*thousands.*--decimal"):
        read(file.getvalue())
    assert read(file.getvalue(), decimal=".").X.tolist() == [[38.1], [950], [1.25]]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["1.250,1", "38.100,2"], [1.25, 38.1]),
        (['1.250,"0,5"', "950,2"], [1250, 950]),
        (["1.250,0.5", "950,2"], [1.25, 950]),
        (["1.250,1", "950,2"], None),
    ],
)
def test_other_cells_decide_what_a_point_before_three_digits_is(read, rows, expected):
    content = "a,b,label\n" + "".join(f"{row},u\n" for row in rows)
    if expected is None:
        with pytest.raises(ValueError, match=r"line 2.*'1\.250'.*--decimal"):
            read(content)
    else:
        assert read(content).X[:, 0].tolist() == expected


def test_a_long_file_keeps_spellings_and_reports_late_errors(read):
    head = "a,b,ticket,c,kind,d\n" + "0.5,1,7,0.25,1,0.5\n" * 5000
    data = read(head + "0.5,1,007,NA,+2,0.5\n", id_column="ticket", label_column="5")
    assert (data.ids[-1].as_py(), data.labels[-1]) == ("007", "+2")
    np.testing.assert_array_equal(data.X[-2:], [[0.5, 1, 0.25, 0.5], [0.5, 1, np.nan, 0.5]])
    with pytest.raises(ValueError, match=r"line 5002, column 4.*'3 kg'"):
        read(head + "0.5,1,7,3 kg,2,0.5\n", label_column="kind")


def test_an_empty_column_is_no_feature_whatever_the_options(read):
    with pytest.raises(ValueError, match=r"no feature is left.*'c'.*empty"):
        read("c,label\n,u\n,v\n", categorical=("c",))
