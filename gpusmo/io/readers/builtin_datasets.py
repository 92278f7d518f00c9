"""The built-in data sets: one embedded, two downloaded on first use."""

import hashlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from gpusmo.imports import load_module
from gpusmo.io.readers.idx import read_idx
from gpusmo.io.readers.input_file import InputFile


@dataclass(frozen=True)
class BuiltinDataset:
    """Training and test rows of 784 raw pixels (0 to 255) with their labels, all uint8."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


class _Source(NamedTuple):
    url: str
    # Of each of _FILE_NAMES after decompression, because mirrors compress differently.
    sha256: tuple[str, ...]


_FILE_NAMES = [
    f"{split}-{content}-ubyte"
    for split in ("train", "t10k")
    for content in ("images-idx3", "labels-idx1")
]
_SOURCES = {
    "mnist": _Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": _Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
}
_EMBEDDED_NAME = "mnist-5k"
_TIMEOUT_SECONDS = 30.0

BUILTIN_DATASET_NAMES = (_EMBEDDED_NAME, *_SOURCES)


def get_data_directory() -> Path:
    """Return the directory of the data sets: `$GPUSMO_DATA`, or else the user's cache directory."""
    return Path(os.environ.get("GPUSMO_DATA") or platformdirs.user_cache_dir("gpusmo")).expanduser()


def load_builtin_dataset(name: str, *, download: bool = True) -> BuiltinDataset:
    """Load the data set `name`, first downloading what `get_data_directory() / name` lacks.

    Raises `ValueError` for an unknown `name` or an invalid file, `OSError` for a failed download,
    and `FileNotFoundError` for an absent file when `download` is false.
    """
    if name not in BUILTIN_DATASET_NAMES:
        raise ValueError(
            f"Unknown data set {name!r}; choose one of {', '.join(BUILTIN_DATASET_NAMES)}."
        )
    if name == _EMBEDDED_NAME:
        paths = [Path(__file__).with_name(name) / f"{file_name}.xz" for file_name in _FILE_NAMES]
    else:
        paths = [_locate_file(name, file_name, download) for file_name in _FILE_NAMES]
    return BuiltinDataset(*_read_split(*paths[:2]), *_read_split(*paths[2:]))


def _read_split(images_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    X = read_idx(images_path)
    y = read_idx(labels_path)
    if y.ndim != 1 or X.shape != (len(y), 28, 28) or not X.dtype == y.dtype == np.uint8:
        raise ValueError(
            f"{images_path} and {labels_path} are not uint8 images of 28 x 28 with one label each. "
            "Delete them to have them downloaded again."
        )
    return X.reshape(len(y), 28 * 28), y


def _locate_file(dataset_name: str, file_name: str, download: bool) -> Path:
    """Return the path of the file, compressed or not, after downloading it if it is absent."""
    directory = get_data_directory() / dataset_name
    if (directory / file_name).exists():
        return directory / file_name
    path = directory / f"{file_name}.gz"
    if not path.exists():
        source = _SOURCES[dataset_name]
        url = source.url + path.name
        if not download:
            raise FileNotFoundError(f"{path} is absent; get it from {url} or set GPUSMO_DATA.")
        _download_file(url, path, source.sha256[_FILE_NAMES.index(file_name)])
    return path


def _download_file(url: str, path: Path, expected_sha256: str) -> None:
    pooch = load_module("pooch")

    def fetch_and_verify(url: str, temporary_path: str, _: None) -> None:
        # pooch creates the file with mode 0600. A new one follows the umask, so others can read it.
        os.remove(temporary_path)
        pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)(url, temporary_path, None)
        with InputFile(temporary_path).open_stream() as stream:
            sha256 = hashlib.sha256(stream.read()).hexdigest()
            if sha256 != expected_sha256:
                raise ValueError(f"its uncompressed SHA-256 is {sha256}, not {expected_sha256}")

    print(f"Downloading {url} to {path.parent}", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")
    try:  # the file is renamed to `path` only once verified, so no process reads a partial one
        pooch.retrieve(url, None, path.name, path.parent, downloader=fetch_and_verify)
    except (OSError, ValueError) as error:
        advice = f"Try again, put the file there yourself, set GPUSMO_DATA, or use {_EMBEDDED_NAME}"
        raise OSError(f"Cannot download {url} to {path.parent}: {error}. {advice}.") from error
