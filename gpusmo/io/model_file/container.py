"""The bytes of a model file: a JSON header and named arrays, under one checksum.

The prefix and the checksum are the same in every version, so that any release can tell a newer
file from a damaged one. docs/model-files.md is the specification.
"""

import json
import math
import re
import struct
import zlib
from typing import Any, BinaryIO

import numpy as np

FORMAT_VERSION = 3  # the latest that this release reads and writes
MAGIC = b"\x89GSMO\r\n\x1a"  # as in PNG, a transfer as text changes it
PREFIX = struct.Struct("<8sIQQ")  # magic, version, bytes of the header, bytes of the file
CHECKSUM = struct.Struct("<I")  # CRC-32 of all earlier bytes

_DTYPE_PATTERN = re.compile(r"\|[biu]1|<[iu][248]|<f[248]|(<U|\|S)[1-9]\d{0,6}|<[Mm]8\[\w{1,8}\]")
_MAX_CODE_POINT = 0x10FFFF

Arrays = dict[str, np.ndarray]


class ModelFormatError(ValueError):
    """An unreadable model file. The message continues a sentence that starts with its path."""

    cause = ""  # without the advice, if `make_corruption_error` created the error


def make_corruption_error(cause: str) -> ModelFormatError:
    error = ModelFormatError(f"is damaged: {cause}. Copy it again from its source, or train again.")
    error.cause = cause
    return error


def write_container(file: BinaryIO, header: dict[str, Any], arrays: Arrays, version: int) -> None:
    arrays = {
        name: np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        for name, array in arrays.items()
    }
    for name, array in arrays.items():
        if not _DTYPE_PATTERN.fullmatch(array.dtype.str):
            raise ValueError(f"Cannot save {name} of type {array.dtype}. Use numbers or text.")
    descriptors = [
        {"name": name, "type": array.dtype.str, "shape": array.shape}
        for name, array in arrays.items()
    ]
    header_bytes = json.dumps({**header, "arrays": descriptors}).encode()
    parts: list[bytes | memoryview] = [header_bytes]
    parts += [array.reshape(-1).view(np.uint8).data for array in arrays.values()]
    file_size = PREFIX.size + sum(map(len, parts)) + CHECKSUM.size
    checksum = 0
    for part in (PREFIX.pack(MAGIC, version, len(header_bytes), file_size), *parts):
        file.write(part)
        checksum = zlib.crc32(part, checksum)
    file.write(CHECKSUM.pack(checksum))


def read_container(file: BinaryIO) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays. No size that `file` states causes an allocation."""
    prefix = file.read(PREFIX.size)
    if not prefix:
        raise make_corruption_error("it is empty")
    if not MAGIC.startswith(prefix[: len(MAGIC)]):
        raise ModelFormatError(
            "is not a gpusmo model file. Name a file written by `gpusmo train -o`, `gpusmo.save` "
            "or LIBSVM's svm-train."
        )
    rest = memoryview(file.read())
    if len(rest) < CHECKSUM.size:
        raise make_corruption_error("it is truncated")
    _, version, header_size, expected_size = PREFIX.unpack(prefix)
    actual_size = len(prefix) + len(rest)
    if actual_size != expected_size:
        cause = "it is truncated" if actual_size < expected_size else "it is too long"
        raise make_corruption_error(
            f"{cause}, with {actual_size:,} bytes where there should be {expected_size:,}"
        )
    body = rest[: -CHECKSUM.size]
    checksum = rest[-CHECKSUM.size :]
    if CHECKSUM.pack(zlib.crc32(body, zlib.crc32(prefix))) != checksum:
        raise make_corruption_error("its checksum does not match its contents")
    if version > FORMAT_VERSION:
        raise ModelFormatError(
            f"has format version {version}, and this release of gpusmo reads up to version "
            f"{FORMAT_VERSION}. Upgrade gpusmo."
        )
    if version < 1 or header_size > len(body):
        raise make_corruption_error("its first bytes are not valid")
    try:
        header = json.loads(bytes(body[:header_size]))
        return header, _read_arrays(header["arrays"], body[header_size:])
    except ModelFormatError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise make_corruption_error("its header is not valid") from error


def _read_arrays(descriptors: list[dict[str, Any]], data: memoryview) -> Arrays:
    byte_counts = []
    for entry in descriptors:
        has_valid_lengths = all(type(length) is int and length >= 0 for length in entry["shape"])
        if (
            not has_valid_lengths
            or len(entry["shape"]) > 2
            or not _DTYPE_PATTERN.fullmatch(entry["type"])
        ):
            raise make_corruption_error("an array has no valid type and shape")
        byte_counts.append(np.dtype(entry["type"]).itemsize * math.prod(entry["shape"]))
    if sum(byte_counts) != len(data):
        raise make_corruption_error("the sizes of its arrays do not add up to its own")
    arrays = {}
    start = 0
    for entry, byte_count in zip(descriptors, byte_counts, strict=True):
        stored = np.frombuffer(data[start : start + byte_count], entry["type"])
        if stored.dtype.kind == "U" and (stored.view("<u4") > _MAX_CODE_POINT).any():
            raise make_corruption_error("an array of text is not Unicode")
        # The copy is aligned, writable and in this machine's byte order.
        native = stored.astype(stored.dtype.newbyteorder("="))
        arrays[entry["name"]] = native.reshape(entry["shape"])
        start += byte_count
    return arrays
