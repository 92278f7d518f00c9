import bz2
import gzip
import lzma
import struct
import tracemalloc

import numpy as np
import pytest

from gpusmo.io.readers.idx import read_idx

IMAGES = np.random.default_rng(0).integers(0, 256, (50, 4, 3), dtype=np.uint8)
VALID_FILE = struct.pack(">4B3I", 0, 0, 0x08, 3, *IMAGES.shape) + IMAGES.tobytes()
COMPRESSORS = [bytes, gzip.compress, bz2.compress, lzma.compress]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "images.gz"


@pytest.mark.parametrize("compress", COMPRESSORS)
@pytest.mark.parametrize("limit", [None, 0, 7, 50, 51])
def test_reads_leading_rows_whatever_the_suffix(path, compress, limit):
    path.write_bytes(compress(VALID_FILE))
    actual = read_idx(path, limit)
    np.testing.assert_array_equal(actual, IMAGES[:limit], strict=True)
    assert actual.flags.writeable


@pytest.mark.parametrize(
    ("code", "dtype"), [(0x09, "i1"), (0x0B, "i2"), (0x0C, "i4"), (0x0D, "f4"), (0x0E, "f8")]
)
def test_every_dtype_is_read_in_native_byte_order(path, code, dtype):
    values = np.array([-3, 0, 100], dtype)
    path.write_bytes(struct.pack(">4BI", 0, 0, code, 1, 3) + values.astype(f">{dtype}").tobytes())
    np.testing.assert_array_equal(read_idx(path), values, strict=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (VALID_FILE[:10], "truncated.*sizes"),
        (VALID_FILE[:-1], "truncated: 599 of 600 bytes"),
        (gzip.compress(VALID_FILE[:-1]), "truncated: 599 of 600 bytes"),
        *[(compress(VALID_FILE)[:-20], "truncated") for compress in COMPRESSORS],
        *[(compress(VALID_FILE)[:-8] + b"\xff" * 8, "damaged") for compress in COMPRESSORS[1:]],
        (VALID_FILE + b"\0", "more values"),
        (b"<!DOCTYPE html><title>404</title>", "HTML"),
        (gzip.compress(b"\r\n<html></html>"), "HTML"),
        (b"1,2,3\n", "no IDX header"),
        (b"\0\0\x07\x01\0\0\0\0", "no IDX header"),
        (b"\0\0\x08\0", "no IDX header"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_an_invalid_file_is_named_with_its_cause(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"images\.gz as an IDX file: .*{cause}"):
        read_idx(path)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_header_that_claims_gigabytes_allocates_none(path, compress):
    path.write_bytes(compress(struct.pack(">4B2I", 0, 0, 0x08, 2, 2**22, 2**10) + bytes(100)))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="truncated: 100 of"):
            read_idx(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_a_negative_limit_is_rejected(path):
    with pytest.raises(ValueError, match="limit=-1"):
        read_idx(path, -1)
