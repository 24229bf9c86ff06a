import ctypes
import gc
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

EMULATION = Path(__file__).with_name("emulation")
SWITCHES = (
    "has_driver processors generation capacity kernels_fault calls_until_failure dead_stream "
    "allocated handles launches graph_launches waits copies last_stream overlaps"
)


class Switches(ctypes.Structure):
    """As in emulation/host.cpp."""

    _fields_ = [(name, ctypes.c_int64) for name in SWITCHES.split()]


def build_emulation(folder):
    path = folder / "libemulation.so"
    sources = sorted(EMULATION.glob("*.cpp"))
    flags = ["-std=c++17", "-O2", "-fPIC", "-shared", "-fcf-protection=none"]
    subprocess.run(["g++", *flags, *sources, "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture(scope="session")
def emulation(tmp_path_factory):
    return build_emulation(tmp_path_factory.mktemp("emulation"))


@contextmanager
def emulated_nvcc(emulation):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVCC", str(EMULATION / "nvcc"))
        patch.setenv("EMULATION_LIBRARY", emulation._name)
        yield


@pytest.fixture
def gpu(emulation):
    """Builds for the cuda target run on an emulated GPU, whose switches and counters this gives."""
    switches = Switches.in_dll(emulation, "emulated")
    before = {name: getattr(switches, name) for name in SWITCHES.split()[:7]}
    with emulated_nvcc(emulation):
        yield switches
    for name, value in before.items():
        setattr(switches, name, value)
    gc.collect()


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    """The test runs on the emulated GPU, and under `make test-gpu` on a real one."""
    if request.param == "emulated":
        request.getfixturevalue("gpu")
