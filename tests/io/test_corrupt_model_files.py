"""Loading a corrupt file gives a working model, or a one-line error that names the file."""

import json
import pickle
import re
import struct
import tracemalloc
import warnings
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusmo import load
from tests.io.fuzzing import parametrize_example_count
from tests.support.command import run_command

FILES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("models/*/*.gsmo"))]
COMMAND_LINE_FILE = (Path(__file__).parent / "models/version-1/command-line.gsmo").read_bytes()
VALUES = st.sampled_from(
    [None, True, -1, 0, 1, 2, 2**31, 10**30, 10**400, 0.5, float("nan"), "", "\x1b[2J\n", "|O",
     "<f8", "<i4", "<U1", "svr", "c-svc", "precomputed", "minmax", [], [0], [0, 2**62], [2**40] * 2,
     ["a"], {}, {"float": "inf"}, {"dict": [1]}, {"mt19937": [[1] * 624, 10**6, 0, 0.0]}]
)  # fmt: skip
EXPECTED_PREDICTION_ERROR = re.compile(r"Negative values|kernel overflows|X has 100 features, but")


def split_file(data):
    (length,) = struct.unpack_from("<Q", data, 12)
    return json.loads(data[28 : 28 + length]), data[28 + length : -4]


def build_file(header, arrays, version=1):
    """Return a file with correct sizes and checksum, in the documented layout."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    sizes = struct.pack("<IQQ", version, len(text), 32 + len(text) + len(arrays))
    data = b"\x89GSMO\r\n\x1a" + sizes + text + arrays
    return data + struct.pack("<I", zlib.crc32(data))


def list_entries(value):
    """Yield every (container, key) within a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 16)):
            yield value, key
            yield from list_entries(value[key])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "broken.gsmo"


def get_load_error(path, data):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"broken\.gsmo") as caught:
        load(path)
    return str(caught.value)


def assert_predicts_or_rejects_rows(model):
    """Changed numbers make another model. It may reject the rows, but only for a listed cause."""
    rows = np.ones((3, min(model.n_features_in_, 100)))
    if hasattr(model, "feature_names_in_"):
        rows = pd.DataFrame(rows, columns=model.feature_names_in_)
    try:
        with warnings.catch_warnings(action="ignore"):
            predictions = model.predict(rows)
    except ValueError as error:
        if not EXPECTED_PREDICTION_ERROR.search(str(error)):
            raise
    else:
        assert predictions.shape == (3,)
        if hasattr(model, "classes_"):
            assert np.isin(predictions, model.classes_).all()
        else:
            assert np.isfinite(predictions).all()


def assert_works_or_is_rejected(path, data):
    path.write_bytes(data)
    try:
        model = load(path, "cpu")
    except ValueError as error:
        message = str(error)
    else:
        assert_predicts_or_rejects_rows(model)
        return
    assert message.startswith((f"{path} is damaged: ", f"{path} has the parameter "))
    assert message.isprintable()


@given(st.sampled_from(FILES), st.data())
def test_any_changed_byte_is_detected(path, file, data):
    changed = bytearray(file)
    changed[data.draw(st.integers(0, len(file) - 1))] ^= data.draw(st.integers(1, 255))
    message = get_load_error(path, changed)
    assert "is damaged" in message or "is not a gpusmo model" in message


@given(st.sampled_from(FILES), st.data())
def test_any_truncation_is_detected(path, file, data):
    assert "truncated" in get_load_error(path, file[: data.draw(st.integers(1, len(file) - 1))])


@parametrize_example_count(quick=150, full=1000)
def test_any_header_field_with_a_valid_checksum(path, example_count):
    @settings(max_examples=example_count)
    @given(st.sampled_from(FILES), st.randoms(use_true_random=False), VALUES, st.booleans())
    def check_example(file, random, value, remove):
        header, arrays = split_file(file)
        container, key = random.choice(list(list_entries(header)))
        if remove:
            del container[key]
        else:
            container[key] = value
        assert_works_or_is_rejected(path, build_file(header, arrays))

    check_example()


def predict_with_header(path, header):
    path.write_bytes(build_file(header, split_file(COMMAND_LINE_FILE)[1]))
    (rows := path.with_name("rows.csv")).write_text("a,b\n9,1\n1,9\n")
    return run_command(f"predict {path} {rows}")


@parametrize_example_count(quick=30, full=300)
def test_any_metadata_field_with_a_valid_checksum(path, example_count):
    @settings(max_examples=example_count)
    @given(st.randoms(use_true_random=False), VALUES)
    def check_example(random, value):
        header, _ = split_file(COMMAND_LINE_FILE)
        container, key = random.choice(list(list_entries(header["conventions"])))
        container[key] = value
        result = predict_with_header(path, header)
        # Other names make another schema, which may reject the rows.
        assert result.status == 0 or re.search(r"gsmo is damaged: |rows\.csv: it lacks", result.err)

    check_example()


def test_a_metadata_key_of_a_later_release_is_ignored(path):
    header, _ = split_file(COMMAND_LINE_FILE)
    header["conventions"]["layout"]["new_key"] = header["conventions"]["targets"]["new_key"] = 1
    assert predict_with_header(path, header).out.split() == ["+1", "-1"]


@parametrize_example_count(quick=60, full=300)
def test_any_array_bytes_with_a_valid_checksum(path, example_count):
    @settings(max_examples=example_count)
    @given(st.sampled_from(FILES), st.data(), st.binary(min_size=1, max_size=8))
    def check_example(file, data, noise):
        header, arrays = split_file(file)
        start = data.draw(st.integers(0, len(arrays) - len(noise)))
        assert_works_or_is_rejected(
            path, build_file(header, arrays[:start] + noise + arrays[start + len(noise) :])
        )

    check_example()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>" * 9, "not a gpusmo model"),
        (b"svm_type c_svc\n", "ends before the line"),
        (pickle.dumps({}), "not a gpusmo model"),
        (FILES[0] + b"\n", "too long"),
        (build_file(b"[" * 100_000, b""), "header"),
        (build_file(b"\xff", b""), "header"),
        (build_file([], b""), "header"),
        (build_file(b"any layout", b"", version=4), "version 4, and this release"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_cause(path, data, cause):
    assert cause in get_load_error(path, data)


def test_a_parameter_of_a_later_release_is_rejected(path):
    header, arrays = split_file(FILES[0])
    header["estimator"]["parameters"]["new_key"] = 1
    assert "'new_key', which SVC lacks here. Upgrade" in get_load_error(
        path, build_file(header, arrays)
    )


def test_false_sizes_allocate_nothing(path):
    header, arrays = split_file(FILES[0])
    header["arrays"][0]["shape"] = [10**9]
    huge_file = FILES[0][:20] + struct.pack("<Q", 10**9) + FILES[0][28:]
    tracemalloc.start()
    try:
        assert "sizes" in get_load_error(path, build_file(header, arrays))
        assert "truncated" in get_load_error(path, huge_file)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
