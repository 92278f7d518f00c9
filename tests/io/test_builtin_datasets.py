import gzip
import hashlib
import os
import struct
import threading
from dataclasses import astuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from gpusmo.io.readers import builtin_datasets
from gpusmo.io.readers.builtin_datasets import (
    BUILTIN_DATASET_NAMES,
    get_data_directory,
    load_builtin_dataset,
)
from gpusmo.io.readers.idx import read_idx

RNG = np.random.default_rng(0)
ARRAYS = [RNG.integers(0, 10, shape, np.uint8) for shape in [(6, 28, 28), 6, (2, 28, 28), 2]]
FIRST_URL_PATH = f"/{builtin_datasets._FILE_NAMES[0]}.gz"


def encode_idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


CONTENTS = {
    file: encode_idx(array)
    for file, array in zip(builtin_datasets._FILE_NAMES, ARRAYS, strict=True)
}


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path not in self.server.files:
            self.send_error(404)
        elif self.server.files[self.path] is None:
            self.server.closing.wait()
        else:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.files[self.path])

    def log_message(self, *args):
        """Keep standard error for the messages under test."""


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server as the only source of "mnist", and an empty data directory."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.files = {f"/{file}.gz": gzip.compress(data) for file, data in CONTENTS.items()}
        server.requests, server.closing = [], threading.Event()
        digests = tuple(hashlib.sha256(data).hexdigest() for data in CONTENTS.values())
        source = builtin_datasets._Source(f"http://127.0.0.1:{server.server_port}/", digests)
        monkeypatch.setattr(builtin_datasets, "_SOURCES", {"mnist": source})
        monkeypatch.setenv("GPUSMO_DATA", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def assert_equals_mirrored_dataset(actual):
    for array, expected in zip(astuple(actual), ARRAYS, strict=True):
        expected = expected.reshape(-1, 784) if expected.ndim == 3 else expected
        np.testing.assert_array_equal(array, expected, strict=True)


def load_installed_dataset(name):
    if not os.environ.get("GPUSMO_DATA"):
        pytest.skip("GPUSMO_DATA is not set")
    try:
        return load_builtin_dataset(name, download=False)
    except FileNotFoundError as error:
        pytest.skip(str(error))


def test_the_embedded_set_needs_no_directory_and_no_server(mirror, tmp_path):
    actual = load_builtin_dataset("mnist-5k")
    assert [array.shape for array in astuple(actual)] == [
        (5000, 784),
        (5000,),
        (1000, 784),
        (1000,),
    ]
    assert all(array.dtype == np.uint8 for array in astuple(actual))
    assert actual.y[:5].tolist() == [5, 0, 4, 1, 9]
    assert not mirror.requests
    assert not list(tmp_path.iterdir())


def test_the_embedded_set_is_the_start_of_mnist():
    for embedded, full in zip(
        astuple(load_builtin_dataset("mnist-5k")),
        astuple(load_installed_dataset("mnist")),
        strict=True,
    ):
        np.testing.assert_array_equal(embedded, full[: len(embedded)])


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILTIN_DATASET_NAMES[1:])
def test_the_recorded_checksums_match_the_real_files(name):
    assert load_installed_dataset(name).X.shape == (60_000, 784)
    for file, expected in zip(
        builtin_datasets._FILE_NAMES, builtin_datasets._SOURCES[name].sha256, strict=True
    ):
        array = read_idx(builtin_datasets._locate_file(name, file, download=False))
        assert hashlib.sha256(encode_idx(array)).hexdigest() == expected


def test_each_file_is_downloaded_once_with_a_message(mirror, tmp_path, capsys):
    assert_equals_mirrored_dataset(load_builtin_dataset("mnist"))
    output = capsys.readouterr()
    assert (output.out, output.err.count("Downloading")) == ("", 4)
    assert_equals_mirrored_dataset(load_builtin_dataset("mnist"))
    assert mirror.requests == list(mirror.files)
    assert {f"/{path.name}" for path in (tmp_path / "mnist").iterdir()} == set(mirror.files)


@pytest.mark.skipif(os.name != "posix", reason="File modes are POSIX's.")
@pytest.mark.parametrize("umask", [0o022, 0o077], ids=oct)
def test_the_mode_of_a_download_follows_the_umask(mirror, tmp_path, umask):
    previous_umask = os.umask(umask)
    try:
        load_builtin_dataset("mnist")
    finally:
        os.umask(previous_umask)
    modes = {path.stat().st_mode & 0o777 for path in (tmp_path / "mnist").iterdir()}
    assert modes == {0o666 & ~umask}


def test_uncompressed_files_are_used_and_only_the_others_downloaded(mirror, tmp_path):
    (tmp_path / "mnist").mkdir()
    for file in builtin_datasets._FILE_NAMES[1:]:
        (tmp_path / "mnist" / file).write_bytes(CONTENTS[file])
    assert_equals_mirrored_dataset(load_builtin_dataset("mnist"))
    assert mirror.requests == [FIRST_URL_PATH]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (b"<html>Sign in</html>", "SHA-256"),
        (gzip.compress(encode_idx(ARRAYS[0]))[:-30], "truncated"),
        (gzip.compress(encode_idx(ARRAYS[2])), "SHA-256"),
        (None, "timed out"),
    ],
    ids=["page", "truncated", "other data", "timeout"],
)
def test_an_invalid_response_leaves_no_file(mirror, tmp_path, monkeypatch, response, cause):
    if response is None:
        monkeypatch.setattr(builtin_datasets, "_TIMEOUT_SECONDS", 0.05)
    mirror.files[FIRST_URL_PATH] = response
    with pytest.raises(OSError, match=f"{FIRST_URL_PATH}.*{cause}.*GPUSMO_DATA"):
        load_builtin_dataset("mnist")
    assert not list((tmp_path / "mnist").iterdir())


def test_an_http_error_is_named(mirror):
    del mirror.files[FIRST_URL_PATH]
    with pytest.raises(OSError, match=f"{FIRST_URL_PATH}.*404"):
        load_builtin_dataset("mnist")


def test_an_unusable_directory_is_named(mirror, tmp_path):
    (tmp_path / "mnist").touch()
    with pytest.raises(OSError, match=r"to .*mnist: .*GPUSMO_DATA"):
        load_builtin_dataset("mnist")


def test_downloads_can_be_disabled(mirror):
    with pytest.raises(FileNotFoundError, match="is absent"):
        load_builtin_dataset("mnist", download=False)
    assert not mirror.requests


def test_labels_must_match_their_images(mirror, tmp_path):
    load_builtin_dataset("mnist")
    (tmp_path / "mnist" / builtin_datasets._FILE_NAMES[1]).write_bytes(encode_idx(ARRAYS[3]))
    with pytest.raises(ValueError, match="one label each"):
        load_builtin_dataset("mnist")


def test_the_default_directory_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUSMO_DATA", raising=False)
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(tmp_path / name))
    assert get_data_directory() == tmp_path / "gpusmo"


def test_an_unknown_name_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'cifar'.*mnist-5k, mnist, fashion-mnist"):
        load_builtin_dataset("cifar")
