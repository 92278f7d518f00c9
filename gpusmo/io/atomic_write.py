"""Atomic output: write to a temporary file, and rename it to the target once it is complete."""

import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

FilePath = str | os.PathLike[str]


def check_writable(path: FilePath) -> None:
    """Raise the `OSError` that `atomic_write` would, before any work depends on `path`."""
    if not is_stream(path):
        with _add_path_to_errors(path), _create_temporary_file(_resolve_target(path)):
            pass


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` if the block ends without an error.

    A symbolic link is followed, and an existing file's permissions are kept. Devices, pipes and
    the standard streams cannot be replaced, and are written directly.
    """
    with _add_path_to_errors(path):
        if is_stream(path):
            descriptor = _find_standard_descriptor(path)
            sys.stdout.flush()
            # Opening a redirected stream by name would give it a second, independent file offset.
            with open(os.dup(descriptor) if descriptor else path, "ab") as stream:
                yield stream
            return
        target = _resolve_target(path)
        with _create_temporary_file(target) as temporary_path:
            with open(temporary_path, "r+b") as file:
                if target.exists():
                    shutil.copymode(target, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary_path, target)


def is_stream(path: FilePath) -> bool:
    """Return whether `path` is a device, a pipe, or the target of standard output or error."""
    is_special_file = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special_file or _find_standard_descriptor(path) is not None


@contextmanager
def _add_path_to_errors(path: FilePath) -> Iterator[None]:
    """Make an `OSError` name `path`, where it would name the temporary file or nothing."""
    try:
        yield
    except OSError as error:
        if error.strerror is None or isinstance(error, BrokenPipeError):
            raise
        message = f"Cannot write {os.fspath(path)}: {error.strerror}. Choose another path."
        raise type(error)(message) from error


def _find_standard_descriptor(path: FilePath) -> int | None:
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
    return None


def _resolve_target(path: FilePath) -> Path:
    """Return `path` with its links resolved, after checking that a file can be written there."""
    name = os.fspath(path)
    target = Path(os.path.realpath(path))
    with suppress(FileNotFoundError, NotADirectoryError):
        target.stat()  # `is_dir` and `exists` hide errors, such as a name that is too long
    if target.is_dir() or name.endswith(("/", os.sep)):
        raise IsADirectoryError(
            f"Cannot write {name or repr(name)}: it is a directory. Name a file."
        )
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {name}: there is no directory {target.parent}. Create it first."
        )
    # A rename needs no permission on the old file, and so would bypass its write protection.
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {name}: the file is read-only. Choose another path.")
    return target


@contextmanager
def _create_temporary_file(target: Path) -> Iterator[Path]:
    """Yield a new empty file beside `target`, since a rename is atomic only in one file system.

    The files that killed writers of `target` left are removed first. A lock tells them from those
    of running writers; atomicity does not depend on it.
    """
    prefix = f".gpusmo-{zlib.crc32(os.fsencode(target.name)):08x}-"
    for other_path in target.parent.glob(f"{prefix}*.tmp"):
        with suppress(OSError), _try_lock(other_path, default=False) as is_stale:
            if is_stale:
                other_path.unlink()
    while True:
        temporary_path = target.with_name(f"{prefix}{secrets.token_hex(8)}.tmp")
        temporary_path.touch(exist_ok=False)
        try:
            with _try_lock(temporary_path, default=True) as is_acquired:
                if is_acquired:  # otherwise another writer locked it first, and removes it as stale
                    yield temporary_path
                    return
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def _try_lock(path: Path, default: bool) -> Iterator[bool]:
    """Yield whether the lock on `path` was acquired. It is released if the process dies.

    `default` is the result on a file system without locks. Windows needs no lock, since it cannot
    remove an open file.
    """
    with ExitStack() as stack:
        try:
            if sys.platform != "win32":
                fcntl.flock(stack.enter_context(open(path, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_acquired = path.exists()
        except (BlockingIOError, FileNotFoundError):
            is_acquired = False
        except OSError:
            is_acquired = default
        yield is_acquired
