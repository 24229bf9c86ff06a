import ctypes
import os
import select
import signal
import subprocess
import sys

import pytest

from netkiln.ir.errors import BuildError
from netkiln.runtime import toolchain

SOURCES = ["answer.c", "half.c"]


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a folder's name"
    folder.mkdir()
    (folder / "half.h").write_text("#define HALF 21\nint half(void);\n")
    (folder / "half.c").write_text("#include <half.h>\nint half(void) { return HALF; }\n")
    (folder / "answer.c").write_text(
        "#include <half.h>\n#ifndef MORE\n#define MORE 0\n#endif\n"
        "int answer(void) { return 2 * half() + MORE; }\n"
    )
    return folder


def answer(folder, flags=()):
    return ctypes.CDLL(toolchain.shared_library(folder, SOURCES, flags)).answer()


def test_headers_flags_and_the_compiler_each_change_the_library(project, monkeypatch):
    assert answer(project) == 42
    assert answer(project, ["-DMORE=1"]) == 43
    (project / "half.h").write_text("#define HALF 5\nint half(void);\n")
    assert answer(project) == 10
    monkeypatch.setenv("CC", "cc -DMORE=2")
    assert answer(project) == 12


def test_the_cpu_changes_the_library_and_the_weights_do_not(project, monkeypatch):
    first = toolchain.shared_library(project, ["half.c"], [])
    (project / "weights.bin").write_bytes(b"new")
    assert toolchain.shared_library(project, ["half.c"], []) == first
    monkeypatch.setattr(toolchain, "cpu_features", lambda: frozenset({"other"}))
    assert toolchain.shared_library(project, ["half.c"], []) != first


def test_a_missing_compiler_says_how_to_get_one(project, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler -O2")
    with pytest.raises(BuildError, match=r"'no-such-compiler'.*C compiler.*CC"):
        answer(project)


def test_a_failure_carries_the_tools_own_words(project):
    (project / "half.c").write_text("#error out of cheese\n")
    with pytest.raises(BuildError, match=r"(?s)failed.*out of cheese"):
        answer(project)


def test_outputs_come_back_in_the_order_of_the_commands():
    commands = [["sh", "-c", f"sleep 0.0{5 - i}; echo {i}"] for i in range(5)]
    assert toolchain.run_tools(commands) == [f"{i}\n" for i in range(5)]


def test_a_tool_that_hangs_is_stopped():
    with pytest.raises(BuildError, match="sleep did not finish"):
        toolchain.run_tool(["sleep", "60"], timeout=0.05)


def test_ctrl_c_ends_a_tools_own_children(tmp_path):
    """The grandchild holds a pipe open, so the end of the pipe is the end of the grandchild."""
    os.mkfifo(tmp_path / "pipe")
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from netkiln.runtime import toolchain\n"
        "toolchain.run_tool(['sh', '-c', '(sleep 0.2; echo up; sleep 60) > pipe & wait'])"
    )
    command = [sys.executable, "-c", script]
    with (
        subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as parent,
        (tmp_path / "pipe").open("rb", buffering=0) as pipe,
    ):
        assert pipe.read(3) == b"up\n"
        parent.send_signal(signal.SIGINT)
        assert select.select([pipe], [], [], 20)[0]
        assert pipe.read() == b""


@pytest.mark.parametrize(
    ("listing", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        (
            "4:cpu:/docker/1",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_core_count_respects_a_containers_quota(
    listing, files, expected, tmp_path, monkeypatch
):
    for name, text in {**files, "listing": listing}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(toolchain, "_GROUPS", tmp_path)
    monkeypatch.setattr(toolchain, "_OWN_GROUPS", tmp_path / "listing")
    monkeypatch.setattr(toolchain.os, "sched_getaffinity", lambda _: range(64))
    assert toolchain.cores() == expected
