"""Runs the C programs that hold each micro-kernel to a plain loop."""

import subprocess
from importlib import resources
from pathlib import Path

import pytest

from netkiln.targets.cpu import wasm
from netkiln.targets.cpu.isa import INSTRUCTION_SETS, runnable, selector

PROGRAMS = sorted(Path(__file__).with_name("micro_kernels").glob("*.c"))
HEADERS = [resources.files(f"netkiln.{x}") / "c" for x in ("targets.cpu", "codegen")]
BEST = runnable()[0]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def built(program, folder, isa, lanes, *compiler):
    (folder / "nk_isa.h").write_text(selector(lanes))
    includes = [f"-I{path}" for path in (folder, *HEADERS)]
    flags = [*INSTRUCTION_SETS[isa].flags, "-O2", "-Wall", "-Wextra", "-Werror", *includes]
    done = subprocess.run(
        [*compiler, *flags, program, "-o", folder / "test", "-lm"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder / "test"


def check(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
@pytest.mark.parametrize(
    ("compiler", "isa", "lanes"),
    [
        ("cc", BEST, INSTRUCTION_SETS[BEST].lanes),
        *(slow("cc", isa, INSTRUCTION_SETS[isa].lanes) for isa in runnable()[1:]),
        *(slow("clang", isa, INSTRUCTION_SETS[isa].lanes) for isa in runnable()),
        *(slow("cc", isa, 16) for isa in runnable() if INSTRUCTION_SETS[isa].lanes < 16),
    ],
)
def test_micro_kernels_equal_plain_loops(program, compiler, isa, lanes, tmp_path):
    check(built(program, tmp_path, isa, lanes, compiler))


@pytest.mark.neon
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
@pytest.mark.parametrize("isa", ["neon", "neon_dot", "neon_i8mm"])
def test_arm_micro_kernels_equal_plain_loops(program, isa, tmp_path):
    check("qemu-aarch64", built(program, tmp_path, isa, 4, "aarch64-linux-gnu-gcc", "-static"))


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_wasm_micro_kernels_equal_plain_loops(program, tmp_path):
    runner = resources.files("netkiln.targets.cpu") / "js/check.mjs"
    compiler = ("clang", "--target=wasm32-wasi", wasm.STACK)
    check("node", runner, built(program, tmp_path, "wasm", 4, *compiler))
