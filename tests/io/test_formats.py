import gzip
import io
import lzma
import struct
import tarfile
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.io import savemat

from gpusmo.io.readers.dataset import ReaderOptions
from gpusmo.io.readers.dataset_reader import read_dataset
from tests.io.fuzzing import parametrize_example_count

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
y = np.array([3, 8, 3, 8, 8, 3])
LABELS = list("383883")
FRAME = pd.DataFrame({"embedding": list(X), "label": y}, index=[5, 3, 9, 1, 0, 2])


def write_to_bytes(write, *arguments, **keywords):
    file = io.BytesIO()
    write(file, *arguments, **keywords)
    return file.getvalue()


def encode_idx(array, code):
    return struct.pack(f">4B{array.ndim}I", 0, 0, code, array.ndim, *array.shape) + array.tobytes()


FILES = {
    "npy": write_to_bytes(np.save, np.column_stack([X, y]).astype(np.float32)),
    "fortran npy": write_to_bytes(
        np.save, np.asfortranarray(np.column_stack([X, y]).astype(">f4"))
    ),
    "npz": write_to_bytes(np.savez, X=X, y=y.astype(float)),
    "keras": write_to_bytes(np.savez_compressed, x_train=X.reshape(6, 2, 2), y_train=y[:, None]),
    "parquet": write_to_bytes(FRAME.to_parquet),
    "table": "".join(
        f"{label},{','.join(map(repr, row))}\n" for row, label in zip(X.tolist(), y, strict=True)
    ).encode(),
    "libsvm": "".join(
        f"{label} " + " ".join(f"{index}:{value}" for index, value in enumerate(row, 1)) + "\n"
        for row, label in zip(X.tolist(), y, strict=True)
    ).encode(),
    "idx": encode_idx(X.astype(">f4"), 0x0D),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    (directory / "my-labels.gz").write_bytes(gzip.compress(encode_idx(y.astype("u1"), 0x08)))

    def read_content(content, schema=None, labels=None, **options):
        (directory / "my-images").write_bytes(content)
        if labels is not None:
            (directory / "labels.txt").write_bytes(labels)
            options["labels"] = str(directory / "labels.txt")
        return read_dataset(ReaderOptions(str(directory / "my-images"), **options), schema)

    return read_content


@pytest.mark.parametrize("limit", [None, 4])
@pytest.mark.parametrize("compress", [bytes, lzma.compress])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(read, name, compress, limit):
    data = read(compress(FILES[name]), limit=limit)
    np.testing.assert_array_equal(data.X.toarray() if name == "libsvm" else data.X, X[:limit])
    assert list(data.labels) == LABELS[:limit]


@pytest.mark.parametrize(
    "labels",
    [
        write_to_bytes(np.save, np.array(list("ababab"))),
        b"a\nb\n" * 3,
        b"species\n" + b"a\nb\n" * 3,
        b"id,label\n" + b"1,a\n2,b\n" * 3,
        pd.Series(list("ababab")).to_csv().encode(),
        pd.Series(list("ababab")).to_csv(index=False).encode(),
    ],
)
def test_labels_in_a_separate_file(read, labels):
    assert list(read(write_to_bytes(np.save, X), labels=labels).labels) == list("ababab")


@pytest.mark.parametrize(
    ("content", "labels", "cause"),
    [
        (write_to_bytes(np.save, X), None, "--labels"),
        (write_to_bytes(np.save, X), b"1\n2\n", "2 labels for 6 rows"),
        (write_to_bytes(np.save, X), b"1\n2\n" * 4, "8 labels for 6 rows"),
        (write_to_bytes(np.save, X), write_to_bytes(np.save, np.eye(6)), "one-hot"),
        (write_to_bytes(np.save, X.astype(object)), None, "object values"),
        (write_to_bytes(np.savez, X=X * [1, np.nan, 1, 1], y=y), None, "row 1, column 2"),
        (write_to_bytes(np.savez, a=X, b=y), None, "Name them X and y"),
        (FILES["npy"].replace(b"(6, 5), }" + b" " * 9, b"(6000000000, 5), }"), None, "truncated"),
        (write_to_bytes(pd.DataFrame({"e": [[1], [1, 2]]}).to_parquet), None, "row 2, column 'e'"),
        (write_to_bytes(FRAME.assign(z=[1, np.inf] * 3).to_parquet), None, "row 2, column 6.*inf"),
        (b"0 0:1 1:1 2:0.5\n1 0:2 1:0.5 2:1\n", None, "--kernel precomputed"),
        (b"% a comment\n@RELATION made\n@attribute a numeric\n", None, "ARFF"),
        (write_to_bytes(savemat, {"X": X}), None, "MATLAB"),
        (b"svm_type c_svc\nkernel_type rbf\n", None, "LIBSVM model"),
        (tarfile.TarInfo("t.csv").tobuf(), None, "tar archive"),
        (b"1 1:1\n\n1 2:x\n1 1:1\n", None, "line 3"),
        (b"1 1:1\n1 2:1 1:1\n", None, "line 2.*sorted"),
        (b"1 1:1\n1 1:nan\n", None, "line 2.*NaN"),
        (b"1 1:1\n1 99999999999:1\n", None, "line 2.*limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_is_rejected_with_its_cause(read, content, labels, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, labels=labels)


@pytest.mark.parametrize("limit", [None, 4])
@pytest.mark.parametrize("heading", [b"", b"0\n"])
def test_the_heading_that_pandas_writes_does_not_shift_the_labels(read, heading, limit):
    data = read(write_to_bytes(np.save, X), labels=heading + b"0\n1\n1\n0\n1\n0\n", limit=limit)
    assert list(data.labels) == list("011010")[:limit]


def test_rows_of_zeros_are_read_for_a_model_of_libsvm_text(read):
    data = read(b"1\n-1\n", read(FILES["libsvm"]).schema)
    assert (data.X.shape, data.X.nnz, list(data.labels)) == ((2, 4), 0, ["1", "-1"])


def test_libsvm_comments_blank_lines_and_whitespace(read):
    data = read(b"\xef\xbb\xbf# a comment\r\n-1\r\n+1 1:2 3:4 # more\r\n\r\n2.000000\t2:1 \r\n")
    assert data.X.toarray().tolist() == [[0, 0, 0], [2, 0, 4], [0, 1, 0]]
    assert list(data.labels) == ["-1", "+1", "2.000000"]


def test_libsvm_columns_do_not_shift(read):
    schema = read(b"1 0:1 2:1\n").schema
    assert read(b"1 1:5\n", schema).X.toarray().tolist() == [[0, 5, 0]]
    assert read(b"1:5\n", schema).labels is None
    with pytest.raises(ValueError, match=r"uses index 0.*--index-base"):
        read(b"1 0:3 1:5 7:4\n", schema := read(b"1 2:1\n").schema)
    assert read(b"1 0:3 1:5\n", schema, index_base=0).X.toarray().tolist() == [[3, 5]]
    data = read(b"1 0:3 1:5 7:4\n", schema, index_base=1)
    assert (data.X.toarray().tolist(), data.extra_columns.toarray().tolist()) == (
        [[5, 0]],
        [[3, 4]],
    )


_REPLACEMENTS = st.binary(max_size=4) | st.sampled_from([c.encode() for c in ',;"\n \t:#-e\0'])


@pytest.mark.parametrize("name", [*FILES, "gzip"])
@parametrize_example_count(quick=20, full=120)
def test_corruption_gives_rows_or_an_error_that_names_the_file(read, name, example_count):
    @settings(max_examples=example_count)
    @given(
        st.lists(
            st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 1, 4, 9999]), _REPLACEMENTS),
            min_size=1,
            max_size=3,
        )
    )
    def check_example(edits):
        content = bytearray(FILES.get(name) or gzip.compress(FILES["table"], mtime=0))
        for position, length, replacement in edits:
            start = int(position * len(content))
            content[start : start + length] = replacement
        try:
            with warnings.catch_warnings(action="ignore"):
                data = read(content)
        except ValueError as error:
            message = str(error)
        else:
            encoder = data.schema.encoder
            rows = encoder.fit_transform(data.X) if encoder else data.X
            assert rows.shape[0] > 0
            assert data.labels is None or len(data.labels) == rows.shape[0]
            assert np.isfinite(rows.data if sparse.issparse(rows) else rows).all()
            return
        assert "my-images" in message

    check_example()


def test_a_limit_spans_parquet_row_groups(read):
    frame = FRAME.assign(colour=pd.Categorical(list("rgbrgb")))
    assert read(write_to_bytes(frame.to_parquet, row_group_size=2), limit=5).X.shape == (5, 5)
