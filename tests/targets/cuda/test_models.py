"""Real models against the cpu target: all of them on a GPU, and a few at length under emulation."""

import pytest

import netkiln
from netkiln.verification import samples
from tests.onnx_models import assert_close_to_largest, unpacked
from tests.verification.test_sound_builds import ON_CPU

BENCHMARKS = ["resnet18", "resnet50", "mobilenet_v2", "minilm"]


@pytest.fixture
def optimized(gpu, monkeypatch):
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", "-O2")


def check(path, feed, precision="f32", calls=1):
    program = netkiln.compile(path, "cuda", precision=precision)
    expected = netkiln.compile(path, threads=1).runner.run(feed)
    for _ in range(calls):
        assert_close_to_largest(program.runner.run(feed), expected, program.report["tolerance"])


def check_shared(name, shared, folder, calls=1):
    path = unpacked(shared / "models" / name.removesuffix(".gz"), folder)
    check(path, samples.take(netkiln.read(path)).feed, calls=calls)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_CPU)
def test_every_shared_model_equals_cpu_when_launched_and_when_replayed(name, shared, tmp_path):
    check_shared(name, shared, tmp_path, calls=3)


@pytest.mark.slow
@pytest.mark.peer
@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_models_equal_cpu(optimized, name, precision):
    from benchmarks.models import CASES, model_path

    check(model_path(name), CASES[name].feed(), precision)


@pytest.mark.slow
@pytest.mark.peer
@pytest.mark.parametrize("name", ["qonnx/cnv_w1a1.onnx", "coreml/squeezenet_fp16.mlmodel"])
def test_quantised_and_core_ml_models_equal_cpu(optimized, name, shared, tmp_path):
    check_shared(name, shared, tmp_path)
