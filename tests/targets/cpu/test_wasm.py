"""Builds for WebAssembly, under Node."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import netkiln
from tests.frontends import test_classical
from tests.frontends.draws import Draw
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime
from tests.stateful_models import decoder, empty_caches, fed_back, turns
from tests.targets.cpu import test_packed
from tests.targets.cpu.test_cmake import build_alone
from tests.targets.cpu.test_export import make, saved
from tests.targets.cpu.test_lone_operators import FAMILIES, Cases
from tests.targets.cpu.test_toolchains import NETWORKS, WARNINGS
from tests.targets.cuda import cases

NAME = 'x"\n</script>'
MODELS = NETWORKS | {
    "trees": lambda: Draw(test_classical.float64_trees, 1).model,
    "packed": lambda: test_packed.float_cases()[0],
    "packed_int8": lambda: test_packed.int8_cases()[0],
    "functions": cases.every_function,
    "control": lambda: cases.control_flow()[0],
    **{family.__name__: lambda family=family: Cases(family, 0).model for family in FAMILIES},
}


def called(module, feeds, **sizes):
    """Each call's outputs as float32, or its error."""
    calls = [
        {k: {"data": np.ravel(x).tolist(), "dims": np.shape(x)} for k, x in feed.items()}
        for feed in feeds
    ]
    command = ["node", Path(__file__).with_name("call.mjs"), module.as_uri()]
    printed = subprocess.check_output(
        command, input=json.dumps({"calls": calls, "sizes": sizes}).encode()
    )
    return [
        x
        if isinstance(x, str)
        else {k: np.float32(y["data"]).reshape(y["dims"]) for k, y in x.items()}
        for x in json.loads(printed)
    ]


def open_sizes():
    """A lookup, a product, and a range whose length only the data bounds."""
    nodes = [
        node("Gather", [NAME, "picks"], ["rows"]),
        node("MatMul", ["rows", "w"], ["y"]),
        node("ReduceSum", [NAME], ["total"], keepdims=0),
        node("Range", ["zero", "total", "one"], ["steps"]),
    ]
    weights = {"w": normal(9, 21), "zero": np.float32(0), "one": np.float32(1)}
    inputs = {NAME: ("n", 9), "picks": (np.int64, ("k",))}
    return make_model(nodes, inputs, ["y", "steps"], weights)


def test_javascript_calls_a_model_and_explains_mistakes(tmp_path):
    model = open_sizes()
    folder = saved(model, tmp_path / "a build", isa="wasm", name="net")
    assert "ok y" in make(folder, "all", "check", WARNINGS)
    feeds = [
        {NAME: np.round(abs(normal(n, 9))), "picks": np.arange(k) % n}
        for n, k in ((2, 3), (900, 5000))
    ]
    wrong = [feeds[0] | {NAME: normal(2, 8)}, feeds[0] | {"picks": [2]}, {NAME: normal(2, 9)}]
    shape, index, missing, *outputs = called(folder / "net.mjs", wrong + feeds)
    assert "is [2,8], but the model takes [n,9]" in shape
    assert "an index is out of range" in index
    assert 'input "picks" must be { data: BigInt64Array' in missing
    for feed, actual in zip(feeds, outputs, strict=True):
        assert_close(actual, run_onnxruntime(model, feed))
    assert_close(netkiln.load(folder).run(feeds[0]), outputs[0])
    saved(model, folder, isa="wasm", name="net")
    assert not (folder / "net.wasm").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_family_of_kernel_passes_its_check(name, tmp_path):
    folder = saved(MODELS[name](), tmp_path / "build", isa="wasm", name="net")
    assert "largest error" in make(folder, "all", "check", WARNINGS)
    assert called(folder / "net.mjs", []) == []


@pytest.mark.slow
def test_cmake_builds_a_module_that_keeps_a_state(tmp_path):
    model = decoder("GroupQueryAttention")
    folder = saved(model, tmp_path / "a build", isa="wasm", state="auto", name="net")
    feeds = [*turns(model, [5, 1, 1, 1])]
    *outputs, full = called(build_alone(folder) / "net.mjs", feeds, batch=1, capacity=7)
    for actual, expected in zip(
        outputs, fed_back(model, feeds[:3], empty_caches(model)), strict=True
    ):
        assert_close(actual, expected)
    assert "no room" in full


@pytest.mark.parametrize("options", [{"isa": "wasm", "threads": 2}, {"isa": "wasm,generic"}])
def test_what_webassembly_lacks_is_refused(options):
    with pytest.raises(netkiln.Error, match="isa wasm runs on one thread"):
        netkiln.compile(open_sizes(), **options)
