import pytest

import netkiln
from netkiln.targets.cpu.isa import runnable
from tests.targets.cuda.conftest import emulated_nvcc, emulation  # noqa: F401


@pytest.fixture(scope="module", params=["reference", *runnable(), "cuda"])
def target(request):
    """The reference, the cpu at each instruction set that runs here, and an emulated GPU."""
    if request.param == "cuda":
        with emulated_nvcc(request.getfixturevalue("emulation")):
            yield request.param
    else:
        yield request.param


@pytest.fixture(scope="module")
def build(target):
    if target in ("reference", "cuda"):
        return lambda model: netkiln.compile(model, target)
    return lambda model: netkiln.compile(model, isa=target, threads=1)
