"""The IDX format of MNIST.

A file is two zero bytes, a type code, the number of dimensions, one 32-bit size per dimension,
then the values in C order. Everything is big-endian.
"""

import math
import os
import struct
from pathlib import Path
from typing import IO

import numpy as np

from gpusmo.io.readers.input_file import CORRUPT_FILE_ADVICE, InputFile, raise_if_web_page

_DTYPE_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_COMPRESSION_SUFFIXES = ("", ".gz", ".bz2", ".xz")
_CHUNK_BYTES = 1 << 20


def read_idx(path: str | os.PathLike[str], limit: int | None = None) -> np.ndarray:
    """Return the array in an IDX file, which may be compressed by gzip, bzip2 or xz.

    With `limit`, only that many leading rows are read. A truncated or invalid file raises a
    `ValueError` that names it and the cause.
    """
    if limit is not None and limit < 0:
        raise ValueError(f"limit={limit} is negative; give a number of rows, or None for all.")
    with InputFile(os.fspath(path)).open_stream("an IDX file") as stream:
        return parse_idx(stream, limit)


def find_label_file(images_path: Path) -> Path | None:
    """Return the file that MNIST's naming pairs with `images_path`, under any compression."""
    is_compressed = images_path.suffix in _COMPRESSION_SUFFIXES
    images_name = images_path.stem if is_compressed else images_path.name
    labels_name = images_name.replace("images", "labels").replace("idx3", "idx1")
    if labels_name == images_name:
        return None
    candidates = (images_path.with_name(labels_name + suffix) for suffix in _COMPRESSION_SUFFIXES)
    return next((path for path in candidates if path.is_file()), None)


def parse_idx(stream: IO[bytes], limit: int | None) -> np.ndarray:
    magic = bytes(_read_bytes(stream, 4, "header"))
    raise_if_web_page(magic)
    type_code, ndim = magic[2:]
    if magic[:2] != b"\0\0" or type_code not in _DTYPE_BY_CODE or ndim == 0:
        raise ValueError(f"it starts with {magic!r}, which is no IDX header. {CORRUPT_FILE_ADVICE}")
    dtype = np.dtype(_DTYPE_BY_CODE[type_code])
    row_count, *row_shape = struct.unpack(f">{ndim}I", _read_bytes(stream, 4 * ndim, "sizes"))

    shape = (row_count if limit is None else min(row_count, limit), *row_shape)
    values = _read_bytes(stream, math.prod(shape) * dtype.itemsize, "values")
    # Reading past the end also makes the decompressor verify its checksum.
    if shape[0] == row_count and stream.read(1):
        raise ValueError(
            f"it holds more values than the shape {shape} in its header. {CORRUPT_FILE_ADVICE}"
        )
    return np.frombuffer(values, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def _read_bytes(stream: IO[bytes], byte_count: int, section: str) -> bytearray:
    """Read exactly `byte_count` bytes, in chunks, so that a false header allocates nothing."""
    data = bytearray()
    while len(data) < byte_count:
        chunk = stream.read(min(_CHUNK_BYTES, byte_count - len(data)))
        if not chunk:
            raise ValueError(
                f"it is truncated: {len(data)} of {byte_count} bytes of {section}. "
                f"{CORRUPT_FILE_ADVICE}"
            )
        data += chunk
    return data
