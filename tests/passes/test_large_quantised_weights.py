"""Large matrices whose weights alone are quantised, on each target, against ONNX Runtime."""

import numpy as np
import pytest

import netkiln
from netkiln.passes import levels, split_products
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime, side_by_side
from tests.targets.cuda.conftest import emulation, gpu  # noqa: F401


def tied(dtype, axis):
    """One matrix as a table, and as the weights of two products. No axis is one scale for all."""
    rng, limits, shape = np.random.default_rng(0), np.iinfo(dtype), (37, 52)
    count = () if axis is None else shape[axis]
    stored, zeros = (rng.integers(limits.min, limits.max + 1, n, dtype) for n in (shape, count))
    weights = {"stored": stored, "scales": np.float32(rng.normal(size=count) / 100), "zeros": zeros}
    nodes = [
        node("DequantizeLinear", [*weights], ["w"], axis=axis or 0),
        node("Gather", ["w", "i"], ["rows"]),
        node("MatMul", ["x", "w"], ["y"]),
        node("Gemm", ["y", "w"], ["z"], transB=1),
    ]
    return make_model(nodes, {"i": (np.int64, (2, 2)), "x": (3, 37)}, ["rows", "y", "z"], weights)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_every_layout_of_scales(target, monkeypatch, request):
    monkeypatch.setattr(levels, "_STAYS_QUANTIZED", 1000)
    monkeypatch.setattr(split_products, "_PART", 500)
    if target == "cuda":
        request.getfixturevalue("gpu")
    model = side_by_side([tied(t, axis) for t in (np.int8, np.uint8) for axis in (None, 0, 1)])
    program = netkiln.compile(model, target)
    picks = np.int64([[0, 36], [-37, 5]])
    feed = {name: picks if name.endswith("i") else normal(3, 37) for name in program.inputs}
    assert_close(program.run(feed), run_onnxruntime(model, feed))
    assert netkiln.verify(model, target, feed=feed).ok
    with pytest.raises(netkiln.Error, match="index"):
        program.run(feed | {"0/i": picks + 1})
