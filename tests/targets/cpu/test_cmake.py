"""Exports in CMake projects, which lie outside the checkout."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from netkiln.targets.cpu.isa import runnable
from tests.targets.cpu.test_export import FIRST, MIX, SECOND, TABLE, dense, lookup, saved

PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(user CXX)
set(CMAKE_C_STANDARD 90)
add_compile_options($<$<COMPILE_LANGUAGE:C>:-Wall$<SEMICOLON>-Wextra$<SEMICOLON>-Werror>)
add_subdirectory(dense)
add_subdirectory(../lookup lookup)
add_executable(program two_models.cpp)
target_link_libraries(program netkiln::dense netkiln::lookup)
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr.lower(), done.stdout + done.stderr
    return done.stdout


def build(folder, *settings):
    run("cmake", "-S", folder, "-B", folder / "obj/cmake", *settings)
    run("cmake", "--build", folder / "obj/cmake")
    return folder / "obj/cmake"


def build_alone(folder, *settings):
    built = build(folder, *settings)
    assert "largest error" in run("ctest", "--verbose", "--test-dir", built)
    return built


def test_a_project_links_two_models(tmp_path):
    project = tmp_path / "a project"
    saved(dense(), project / "dense", threads=1, name="dense")
    saved(lookup(), tmp_path / "lookup", threads=2, name="lookup")
    shutil.copy(Path(__file__).with_name("two_models.cpp"), project)
    (project / "CMakeLists.txt").write_text(PROJECT)
    program = build(project, "-DCMAKE_C_FLAGS=-ffast-math") / "program"
    rng = np.random.default_rng(1)
    x, ids = rng.standard_normal((5, 13), np.float32), rng.integers(50, size=1001)
    x[2, 4] = np.nan
    printed = subprocess.check_output([program], input=x.tobytes() + ids.tobytes())
    expected = np.append(np.tanh(x @ FIRST) @ SECOND, TABLE[ids] @ MIX)
    np.testing.assert_allclose(np.frombuffer(printed, np.float32), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [["-DCMAKE_INTERPROCEDURAL_OPTIMIZATION=ON"], ["-DCMAKE_C_COMPILER=clang"]]
)
def test_an_export_builds_alone_and_passes_its_check(tmp_path, settings):
    folder = saved(lookup(), tmp_path / "a build", name="test", isa=[runnable()[0], "generic"])
    build_alone(folder, *settings)
    makefile = (folder / "Makefile").read_text()
    done = subprocess.run(["cmake", "."], cwd=folder, capture_output=True, text=True)
    assert "would replace the Makefile" in done.stderr
    assert (folder / "Makefile").read_text() == makefile
