"""What needs NVIDIA's own compiler, and what needs a GPU as well."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import netkiln
from netkiln.cli import doctor
from netkiln.targets.cuda import nvcc
from netkiln.targets.cuda.device import Devices
from tests.random_graphs import random_graph
from tests.targets.cuda import cases

BUILDS = {
    "network": lambda: (cases.residual_network("batch"), {"precision": "f16"}),
    "products": lambda: (cases.convolutions()[0], {"precision": "tf32"}),
    "float32": lambda: (cases.convolutions()[0], {}),
    "integers": lambda: (cases.integer_products()[0], {}),
    "functions": lambda: (cases.every_function(), {}),
    "orders": lambda: (cases.orders()[0], {}),
    "control": lambda: (cases.control_flow()[0], {}),
    "windows": lambda: (cases.windows()[0], {}),
    "reductions": lambda: (cases.reductions()[0], {}),
} | {f"random{i}": lambda i=i: (random_graph(i, open_sizes=i % 2)[0], {}) for i in range(6)}
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
QUICK = [("network", "sm_90"), ("integers", "sm_75")]
SLOW = [(name, arch) for name in BUILDS for arch in ("sm_75", "sm_90") if (name, arch) not in QUICK]
SLOW += [("network", "auto")]


@pytest.fixture
def make(tmp_path):
    try:
        compiler = nvcc.find()
    except netkiln.Error:
        pytest.skip("nvcc is not installed")

    def run(*goals):
        command = ["make", "-C", tmp_path / "build", f"NVCC={compiler}", *goals]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0 and "warning" not in done.stderr, done.stdout + done.stderr
        return done.stdout

    def save_and_run(model, options, *goals):
        netkiln.compile(model, "cuda", **options).save(tmp_path / "build")
        run(*goals)
        return run

    return save_and_run


@pytest.mark.parametrize(
    ("name", "arch"), QUICK + [pytest.param(*x, marks=pytest.mark.slow) for x in SLOW]
)
def test_nvcc_builds_and_links_the_export(make, name, arch):
    make(*BUILDS[name](), f"ARCH={arch}", "obj/run-check")


def test_the_export_builds_for_every_family_and_keeps_ptx_for_later_ones(make):
    run = make(cases.lookup(), {}, "clean")
    for goals, real in (
        ([], ["75", "80", "90", "100", "110", "120"]),
        (["ARCH=sm_86 sm_89"], ["86", "89"]),
        (["ARCH=native"], []),
    ):
        [command] = re.findall(r".* -c nk_plan.cu", run("-n", *goals))
        known = subprocess.check_output([nvcc.find(), "--list-gpu-code"], text=True).split()
        real = [x for x in real if f"sm_{x}" in known]
        assert re.findall(r"code=sm_(\d+)", command) == real
        assert re.findall(r"code=compute_(\d+)", command) == real[-1:]
        assert ("-arch=native" in command) == (not real)


@pytest.mark.parametrize(
    ("supported", "said"),
    [(12080, "supports CUDA 12.8, which is too old for nvcc's release 13.1"), (13000, None)],
)
def test_doctor_names_a_driver_that_is_too_old(supported, said, tmp_path, monkeypatch):
    source = f"int cuDriverGetVersion(int *version) {{ *version = {supported}; return 0; }}"
    command = ["cc", "-shared", "-x", "c", "-", "-o", tmp_path / "libcuda.so"]
    subprocess.run(command, input=source, text=True, check=True)
    (tmp_path / "nvcc").write_text("#!/bin/sh\necho Cuda compilation tools, release 13.1, V13.1.80")
    (tmp_path / "nvcc").chmod(0o755)
    monkeypatch.setenv("NVCC", str(tmp_path / "nvcc"))
    monkeypatch.setattr(nvcc, "_DRIVER", str(tmp_path / "libcuda.so"))
    [row] = [doctor._check(probe) for name, _, probe in doctor._PROBES if name == "GPU driver"]
    assert row["ok"] == (said is None) and (said or "supports CUDA 13.0") in row["detail"]


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="there is a driver")
def test_the_real_runtime_says_that_there_is_no_driver(make, monkeypatch):
    graph, feed = random_graph(1, open_sizes=True)
    program = netkiln.compile(graph, "cuda")
    with pytest.raises(netkiln.Error, match="cannot find an NVIDIA GPU"):
        program.run(feed)
    # Told of a GPU, it builds the model's library, loads it, and comes as far as its first call.
    monkeypatch.setattr(Devices, "architectures", lambda self: [80])
    with pytest.raises(netkiln.Error, match=r"there is no NVIDIA GPU.*: cudaGetDevice"):
        program.run(feed)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BUILDS)
def test_compute_sanitizer_is_clean(make, name):
    """In a rehearsal, the emulation's own checks stand in for it."""
    run = make(*BUILDS[name](), "ARCH=native", "check")
    for tool in () if "EMULATION_LIBRARY" in os.environ else SANITIZERS:
        run("ARCH=native", "check", f"RUN=compute-sanitizer --error-exitcode 1 --tool {tool}")
