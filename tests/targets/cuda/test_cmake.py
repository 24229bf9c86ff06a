"""Exports in CMake projects, with NVIDIA's own compiler."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import netkiln
from netkiln.targets.cuda import nvcc
from tests.targets.cpu.test_cmake import build, run
from tests.targets.cpu.test_export import dense, lookup

pytestmark = pytest.mark.slow

PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(user {languages})
add_compile_options(-Wall $<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math>)
add_subdirectory(dense)
add_subdirectory(lookup)
add_executable(program program.c)
target_link_libraries(program netkiln::dense netkiln::lookup)
"""
PROGRAM = """
#include <stdio.h>
#include <stdlib.h>

#include "dense_cuda.h"
#include "lookup_cuda.h"

int main(void) {
    float x[DENSE_IN_X_COUNT] = {0}, y[67];
    int64_t id = 3;
    size_t first = dense_workspace_size(), second = lookup_workspace_size(1);
    puts(dense_status_text(dense_run(x, y, malloc(first), first, NULL)));
    puts(lookup_status_text(lookup_run(1, &id, y, malloc(second), second, NULL)));
    return 0;
}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    try:
        monkeypatch.setenv("CUDACXX", nvcc.find())
    except netkiln.Error:
        pytest.skip("nvcc is not installed")

    def write(languages="C", **options):
        folder = tmp_path / "a project"
        for name, graph in (("dense", dense()), ("lookup", lookup())):
            netkiln.compile(graph, "cuda", name=name, **options).save(folder / name)
        (folder / "CMakeLists.txt").write_text(PROJECT.format(languages=languages))
        (folder / "program.c").write_text(PROGRAM)
        return folder

    return write


def test_a_project_in_c_links_two_models(project):
    said = run(build(project(), "-DCMAKE_CUDA_ARCHITECTURES=80-real") / "program").splitlines()
    assert len(said) == 2
    assert all(("no NVIDIA GPU" in x) != Path("/dev/nvidiactl").exists() for x in said)


def test_an_export_builds_alone(project):
    assert (build(project(arch="sm_90") / "lookup") / "run-check").exists()


@pytest.mark.parametrize(
    ("languages", "settings", "real"),
    [
        ("C", [], [75, 80, 90, 100, 110, 120]),
        ("C CUDA", ["-DCMAKE_CUDA_FLAGS=-use_fast_math"], [75, 80, 90, 100, 110, 120]),
        ("C CUDA", ["-DCMAKE_CUDA_ARCHITECTURES=86-real;89"], [86, 89]),
    ],
)
def test_every_family_is_built_unless_the_project_chooses(project, languages, settings, real):
    folder = project(languages)
    run("cmake", "-S", folder, "-B", folder / "obj", "-DCMAKE_EXPORT_COMPILE_COMMANDS=1", *settings)
    known = subprocess.check_output([nvcc.find(), "--list-gpu-code"], text=True).split()
    real = [str(x) for x in real if f"sm_{x}" in known]
    entries = json.loads((folder / "obj/compile_commands.json").read_text())
    commands = [x["command"] for x in entries if x["file"].endswith("nk_plan.cu")]
    assert len(commands) == 2
    for command in commands:
        assert re.findall(r"sm_(\d+)", command) == real
        assert re.findall(r"code=\[compute_(\d+)", command) == real[-1:]
        assert "-fmad=false" in command and "fast_math" not in command
