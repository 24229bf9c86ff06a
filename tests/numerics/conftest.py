import pytest

import netkiln
from netkiln.targets.cpu.isa import runnable
from tests.targets.cuda.conftest import emulated_nvcc, emulation  # noqa: F401

REAL_GPU = pytest.param("real", marks=pytest.mark.gpu)


@pytest.fixture(scope="module", params=["reference", *runnable(), "cuda", REAL_GPU])
def target(request):
    """The reference, the cpu at each instruction set that runs here, and emulated or real cuda."""
    if request.param == "cuda":
        with emulated_nvcc(request.getfixturevalue("emulation")):
            yield request.param
    else:
        yield "cuda" if request.param == "real" else request.param


@pytest.fixture(scope="module")
def build(target):
    if target in ("reference", "cuda"):
        return lambda model: netkiln.compile(model, target)
    return lambda model: netkiln.compile(model, isa=target, threads=1)
