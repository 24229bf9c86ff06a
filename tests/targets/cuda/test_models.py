"""Real models against the cpu target: on a GPU, and at length under emulation."""

import pytest

import netkiln
from netkiln.verification import samples
from tests.onnx_models import assert_close_to_largest, unpacked

BENCHMARKS = ["resnet18", "resnet50", "mobilenet_v2", "minilm"]
SHARED = ["qonnx/cnv_w1a1.onnx", "coreml/squeezenet_fp16.mlmodel"]


@pytest.fixture(
    params=[
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("emulated", marks=[pytest.mark.slow, pytest.mark.peer]),
    ]
)
def device(request, monkeypatch):
    if request.param == "emulated":
        request.getfixturevalue("gpu")
        monkeypatch.setenv("NVCC_PREPEND_FLAGS", "-O2")


def check(path, feed, precision="f32"):
    program = netkiln.compile(path, "cuda", precision=precision)
    expected = netkiln.compile(path).runner.run(feed)
    assert_close_to_largest(program.runner.run(feed), expected, program.report["tolerance"])


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_models_equal_cpu(device, name, precision):
    from benchmarks.models import CASES, model_path

    check(model_path(name), CASES[name].feed(), precision)


@pytest.mark.parametrize("name", SHARED)
def test_quantised_and_core_ml_models_equal_cpu(device, name, shared, tmp_path):
    path = unpacked(shared / "models" / name, tmp_path)
    check(path, samples.take(netkiln.read(path), None).feed)
