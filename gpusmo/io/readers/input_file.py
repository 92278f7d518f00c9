"""Opening a data file, compressed or not, so that every error names the file."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

MAX_LINE_LENGTH = 1 << 26
CORRUPT_FILE_ADVICE = "Get a fresh copy of it"
# Compression is detected by content, because browsers decompress a download and keep its suffix.
_DECOMPRESSOR_BY_MAGIC: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_CORRUPTION_ERRORS = zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException


@dataclass(frozen=True)
class InputFile:
    """A file that can be read more than once. The bytes of a pipe are therefore held in memory."""

    name: str
    content: bytes | None = None  # None for a regular file, which is opened by `name`

    @classmethod
    def from_source(cls, source: str) -> "InputFile":
        """Return the file at the path `source`, or standard input for "-"."""
        if source == "-":
            return cls("standard input", sys.stdin.buffer.read())
        return cls(source, None if Path(source).is_file() else Path(source).read_bytes())

    @contextmanager
    def open_stream(self, format_name: str = "") -> Iterator[IO[bytes]]:
        """Yield the decompressed bytes.

        An error in the block becomes a `ValueError` that names the file and `format_name`.
        """
        raw: Any = io.FileIO(self.name) if self.content is None else io.BytesIO(self.content)
        with io.BufferedReader(raw) as file:
            decompressor = _find_decompressor(file.peek(8))
            try:
                with decompressor(file) if decompressor else file as stream:
                    yield stream
            except (ValueError, EOFError, OSError, *_CORRUPTION_ERRORS) as error:
                subject = f"{self.name} as {format_name}" if format_name else self.name
                raise ValueError(f"Cannot read {subject}: {_describe_error(error)}.") from error

    def to_arrow_file(self, stream: IO[bytes]) -> pa.NativeFile:
        """Return the `stream` of `open_stream` as a file that Arrow reads without the GIL."""
        is_uncompressed_file = isinstance(getattr(stream, "raw", None), io.FileIO)
        return pa.OSFile(self.name) if is_uncompressed_file else pa.BufferReader(stream.read())


def raise_if_web_page(first_bytes: bytes) -> None:
    if first_bytes.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!", b"<h", b"<?")):
        raise ValueError(
            f"it is an HTML or XML page, as a failed download leaves. {CORRUPT_FILE_ADVICE}"
        )


def read_lines(stream: IO[bytes], encoding: str) -> Generator[str, None, None]:
    """Yield the lines of `stream`, each without a byte-order mark."""
    with io.TextIOWrapper(stream, encoding) as text:
        while line := text.readline(MAX_LINE_LENGTH):
            if len(line) == MAX_LINE_LENGTH:
                raise ValueError(f"a line is over the limit of {MAX_LINE_LENGTH >> 20} MB")
            yield line.removeprefix("\ufeff")


def _find_decompressor(first_bytes: bytes) -> Callable[..., Any] | None:
    for magic, decompressor in _DECOMPRESSOR_BY_MAGIC.items():
        if first_bytes.startswith(magic):
            return decompressor
    return None


def _describe_error(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "its text is in another encoding. Name it, as in --encoding cp1252, or save as UTF-8"
    if isinstance(error, EOFError):
        return f"it is truncated. {CORRUPT_FILE_ADVICE}"
    if isinstance(error, (OSError, *_CORRUPTION_ERRORS)):
        return f"it is damaged ({str(error).strip()}). {CORRUPT_FILE_ADVICE}"
    return str(error).rstrip(".")
