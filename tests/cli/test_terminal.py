"""The command as a process of its own: progress bars, Ctrl-C and `kill`."""

import os
import pty
import select
import shutil
import signal
import subprocess
import sys

import pytest

from tests.example import MODEL


@pytest.fixture
def start(tmp_path):
    """Starts a build whose C compiler makes a temporary file, says so on a pipe, and hangs."""
    compiler = tmp_path / "slow-cc"
    compiler.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exit\n'
        f"mktemp; (echo up; sleep 60) > {tmp_path}/pipe & wait\n"
    )
    compiler.chmod(0o755)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "tmp").mkdir()
    places = {"CC": compiler, "TMPDIR": tmp_path / "tmp", "NETKILN_CACHE": tmp_path / "cache"}

    def as_from_a_shell():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    return lambda stderr: subprocess.Popen(
        [sys.executable, "-m", "netkiln", "build", MODEL, "-o", tmp_path / "out/build"],
        env=os.environ | places | {"TERM": "xterm"},
        stderr=stderr,
        preexec_fn=as_from_a_shell,
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_compiler_and_leaves_nothing(number, start, tmp_path):
    with start(subprocess.PIPE) as command, (tmp_path / "pipe").open("rb") as pipe:
        assert pipe.readline() == b"up\n"
        assert not select.select([command.stderr], [], [], 1)[0]  # A pipe gets no bars.
        command.send_signal(number)
        assert command.wait() == 128 + number and command.stderr.read().strip() == b""
        while select.select([pipe], [], [], 20)[0] and (line := pipe.readline()):
            assert line == b"up\n"
        assert select.select([pipe], [], [], 0)[0], "the compiler's child still holds the pipe"
    assert not (tmp_path / "out").exists() and not list((tmp_path / "tmp").iterdir())
    assert not list(tmp_path.glob("cache/*/library/*")) + list(tmp_path.glob("cache/*/scratch/*"))


def test_a_terminal_gets_a_bar_and_its_cursor_back(start):
    ours, theirs = pty.openpty()
    drawn = b""
    with start(theirs) as command:
        while b"Compiling" not in drawn and len(drawn) < 100_000:
            assert select.select([ours], [], [], 120)[0]
            drawn += os.read(ours, 4096)
        command.send_signal(signal.SIGINT)
    while select.select([ours], [], [], 0)[0]:
        drawn += os.read(ours, 4096)
    assert b"Compiling" in drawn
    assert drawn.rindex(b"\x1b[?25h") > drawn.rindex(b"\x1b[?25l")


def test_a_signal_ends_a_call_that_python_cannot_interrupt():
    """A thread that waits for a lock that it holds stands for a compiled model's endless loop."""
    script = (
        "import ctypes; from netkiln.cli.signals import stopping_cleanly\n"
        "lock, wait = ctypes.create_string_buffer(64), ctypes.CDLL(None).pthread_mutex_lock\n"
        "with stopping_cleanly(): wait(lock); print('up', flush=True); wait(lock)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as command:
        assert command.stdout.readline() == b"up\n"
        assert not select.select([command.stdout], [], [], 0.3)[0]
        command.terminate()
        assert command.wait(60) == 128 + signal.SIGTERM


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
@pytest.mark.parametrize("buffering", ["", "1"])
def test_a_full_stdout_gets_one_message(buffering):
    script = '"$0" -m netkiln inspect "$1" > /dev/full'
    command, env = ["sh", "-c", script, sys.executable, MODEL], {"PYTHONUNBUFFERED": buffering}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == "netkiln: cannot write the output: No space left on device\n"
    command[2] += " 2>&1"
    assert subprocess.run(command, env=os.environ | env).returncode == 2


def test_a_terminal_that_has_only_ascii_gets_escapes(tmp_path):
    shutil.copy(MODEL, tmp_path / "é.onnx")
    command = [sys.executable, "-m", "netkiln", "inspect", tmp_path / "é.onnx"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert printed.startswith(rb"\xe9: ")
