import inspect
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from gpusmo.io.atomic_write import atomic_write, check_writable

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def write_file(path, data=b"new", error=None):
    with atomic_write(path) as file:
        file.write(data)
        if error:
            raise error


def run_script(script, *arguments, stdout=None):
    """Run `script` with `atomic_write` imported on its own, since gpusmo takes seconds to load."""
    script = f"import os, sys\nfrom atomic_write import atomic_write\n{script}"
    environment = os.environ | {"PYTHONPATH": str(Path(inspect.getfile(check_writable)).parent)}
    command = [sys.executable, "-B", "-c", script, *arguments]
    return subprocess.run(command, stdout=stdout, env=environment).returncode


@pytest.fixture
def old_path(tmp_path):
    (tmp_path / "old").write_bytes(b"old")
    return tmp_path / "old"


def test_the_old_file_stays_until_the_new_one_is_complete(old_path):
    with atomic_write(old_path) as file:
        file.write(b"new")
        file.flush()
        assert old_path.read_bytes() == b"old"
    assert [path.read_bytes() for path in old_path.parent.iterdir()] == [b"new"]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_write_leaves_no_temporary_file(old_path, error):
    with pytest.raises(type(error)):
        write_file(old_path, error=error)
    assert [path.read_bytes() for path in old_path.parent.iterdir()] == [b"old"]


def test_check_writable_changes_nothing(old_path):
    check_writable(old_path)
    check_writable(old_path.parent / "new")
    assert [path.read_bytes() for path in old_path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize("action", [check_writable, write_file])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent/m", "no directory"),
        ("old/m", "no directory"),
        (".", "a directory"),
        ("new/", "a directory"),
    ],
)
def test_the_error_names_an_invalid_path(old_path, action, name, cause):
    path = f"{old_path.parent}/{name}"
    with pytest.raises(OSError, match=cause) as caught:
        action(path)
    assert path in str(caught.value)


@requires_posix
@pytest.mark.parametrize("action", [check_writable, write_file])
def test_a_name_too_long(tmp_path, action):
    with pytest.raises(OSError, match=r"Cannot write .*too long"):
        action(tmp_path / ("m" * 300))


@requires_posix
@pytest.mark.parametrize("action", [check_writable, write_file])
def test_read_only_files_and_directories(old_path, action):
    old_path.chmod(0o444)
    if os.access(old_path, os.W_OK):
        pytest.skip("this user is exempt from file permissions")
    with pytest.raises(PermissionError, match="read-only"):
        action(old_path)
    (old_path.parent / "locked").mkdir(0o555)
    with pytest.raises(PermissionError, match="locked/m: Permission denied"):
        action(old_path.parent / "locked" / "m")


@requires_posix
def test_permissions_are_those_of_a_direct_write(old_path):
    write_file(old_path.parent / "new")
    assert (old_path.parent / "new").stat().st_mode == old_path.stat().st_mode
    old_path.chmod(0o600)
    write_file(old_path)
    assert stat.S_IMODE(old_path.stat().st_mode) == 0o600


@requires_posix
def test_a_link_is_followed(old_path):
    (link := old_path.parent / "link").symlink_to(old_path)
    write_file(link)
    assert link.is_symlink()
    assert old_path.read_bytes() == b"new"


@requires_posix
def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    check_writable(pipe)  # would block if it opened the pipe
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(pipe)
        assert reader.read() == b"new"
    assert pipe.is_fifo()


@requires_posix
@pytest.mark.parametrize(("mode", "before"), [("wb", b""), ("ab", b"old")])
def test_redirected_standard_output_keeps_its_order(old_path, mode, before):
    script = "print('a')\nwith atomic_write('/dev/stdout') as file: file.write(b'b')\nprint('c')"
    with open(old_path, mode) as file:
        assert run_script(script, stdout=file) == 0
    assert old_path.read_bytes() == before + b"a\nbc\n"


@requires_posix
def test_the_next_write_removes_the_temporary_file_of_a_killed_process(old_path):
    script = "with atomic_write(sys.argv[1]): os.kill(os.getpid(), 9)"
    assert run_script(script, old_path) == -9
    assert (old_path.read_bytes(), len(os.listdir(old_path.parent))) == (b"old", 2)
    write_file(old_path)
    assert [path.read_bytes() for path in old_path.parent.iterdir()] == [b"new"]


def test_a_write_does_not_disturb_a_concurrent_one(old_path):
    with atomic_write(old_path) as file:
        file.write(b"slow")
        write_file(old_path, b"fast")
        assert old_path.read_bytes() == b"fast"
    assert [path.read_bytes() for path in old_path.parent.iterdir()] == [b"slow"]
