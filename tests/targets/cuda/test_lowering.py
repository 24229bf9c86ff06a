"""The lowered graph means what the portable one does. No kernel is compiled here."""

import numpy as np
import pytest

import netkiln
from netkiln import passes, reference
from netkiln.targets import cuda
from netkiln.targets.cuda.kernels.product import Product
from tests.onnx_models import normal, one_operator
from tests.random_graphs import assert_close, random_graph
from tests.targets.cuda.test_random_graphs import HEAVY


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_the_reference_runs_the_lowered_graph(precision):
    kinds = set()
    for seed in range(30):
        graph, feed = random_graph(seed, open_sizes=seed % 2 == 1, steps=HEAVY)
        lowered = cuda.lower(passes.optimize(graph), cuda.Options(precision=precision))
        kinds |= {type(node.op).__name__ for node in lowered.nodes}
        tolerance = 1e-4 if precision == "f32" else 2e-2
        assert_close(reference.run(lowered, feed), reference.run(graph, feed), tolerance)
    assert {"Product", "Rows"} <= kinds


def test_a_lowered_product_of_bytes_is_exact():
    x, w = (
        (normal(2, 6, 5, 7) * 30 + 128).astype(np.uint8),
        (normal(4, 3, 3, 2) * 30).astype(np.int8),
    )
    graph = netkiln.read(one_operator("ConvInteger", x, w, group=2, pads=[1, 0, 1, 1]))
    lowered = cuda.lower(passes.optimize(graph), cuda.Options())
    assert any(isinstance(node.op, Product) for node in lowered.nodes)
    assert_close(reference.run(lowered, {"x": x}), reference.run(graph, {"x": x}))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_floats_are_multiplied_in_float32_by_default(dtype):
    model = one_operator("MatMul", normal(3, 8).astype(dtype), normal(8, 8).astype(dtype))
    lowered = cuda.lower(passes.optimize(netkiln.read(model)), cuda.Options())
    assert [node.op.math.name for node in lowered.nodes if isinstance(node.op, Product)] == [
        "nk_f32"
    ]
