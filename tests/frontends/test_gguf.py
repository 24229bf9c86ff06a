"""DequantizePacked, against onnx's own evaluator."""

import numpy as np
import pytest
from onnx.helper import make_node as node
from onnx.reference import ReferenceEvaluator

import netkiln
from netkiln import reference
from netkiln.frontends.layers.gguf import LAYOUTS
from netkiln.ir.errors import ModelError, UnsupportedError
from netkiln.ops import BlockDequantize
from tests.onnx_models import assert_close, make_model, normal, one_operator, side_by_side


def payload(name, shape):
    size = np.prod(shape) // LAYOUTS[name].weights * LAYOUTS[name].nbytes
    return np.random.default_rng(size).integers(0, 256, size, np.uint8)


def decoder(name, x, shape):
    return one_operator("DequantizePacked", x, opset=29, format=f"gguf:{name}", shape=shape)


def decoded(name, x, shape):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(decoder(name, x, shape)).run(None, {"x": x})[0]


def finite_weights(name, shape):
    """A payload of blocks whose weights are of ordinary size, one of them all zeros; and those."""
    layout = LAYOUTS[name]
    blocks = np.concatenate([payload(name, (n, 256)) for n in (8, 16, 32)])
    blocks = blocks.reshape(-1, layout.nbytes)
    blocks[0] = 0 if name != "mxfp4" else blocks[0]
    values = decoded(name, blocks.ravel(), (len(blocks), layout.weights))
    peaks = np.abs(values).max(1)
    (usual,) = np.nonzero((peaks == 0) | ((peaks > 1e-12) & (peaks < 1e12)))
    picks = np.resize(usual, np.prod(shape) // layout.weights)
    return blocks[picks].ravel(), values[picks].reshape(shape)


def stored(name, x, shape):
    nodes = [
        node("DequantizePacked", ["p"], ["w"], format=f"gguf:{name}", shape=shape),
        node("Gemm", ["x", "w"], ["y"], transB=1),
    ]
    return make_model(nodes, {"x": (2, shape[1])}, weights={"p": x}, opset=29)


@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_every_layout_decodes_any_bytes_exactly(target):
    shape = (2, 3, 512)
    feed = {f"{i}/x": payload(name, shape) for i, name in enumerate(LAYOUTS)}
    pairs = list(zip(LAYOUTS, feed.values(), strict=True))
    model = side_by_side([decoder(name, x, shape) for name, x in pairs])
    for (name, x), y in zip(pairs, netkiln.compile(model, target).run(feed).values(), strict=True):
        np.testing.assert_array_equal(y, decoded(name, x, shape), name)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_stored_matrix_stays_packed_with_the_same_weights(name):
    x, w = finite_weights(name, (64, 256))
    graph = netkiln.read(stored(name, x, w.shape))
    assert any(isinstance(x.op, BlockDequantize) for x in graph.nodes)
    found = reference.intermediates(graph, {"x": normal(2, 256)})["w"]
    largest = np.abs(w).reshape(-1, 16).max(1).repeat(16).reshape(w.shape)
    assert (np.abs(found - w) <= 1e-5 * largest).all()


def test_the_cpu_multiplies_by_packed_gguf_weights():
    cases = {name: finite_weights(name, (64, 256)) for name in ("q4_k", "iq4_nl", "q6_k")}
    program = netkiln.compile(side_by_side([stored(k, x, w.shape) for k, (x, w) in cases.items()]))
    assert program.report["weight_bytes"] <= 1.5 * sum(x.size for x, _ in cases.values())
    x = normal(2, 256)
    for y, (_, w) in zip(program(x, x, x), cases.values(), strict=True):
        assert_close(y, np.float32(np.float64(x) @ w.T))


@pytest.mark.parametrize(
    ("name", "size", "shape", "error", "words"),
    [
        ("iq2_xxs", 66, (256,), UnsupportedError, "cannot decode 'gguf:iq2_xxs'.* q4_0"),
        ("q4_0", 17, (32,), ModelError, "takes a vector of 18 bytes"),
        ("q4_0", 18, (2, 16), ModelError, "whole blocks of 32"),
    ],
)
def test_what_cannot_be_decoded_is_refused_with_the_cause(name, size, shape, error, words):
    with pytest.raises(error, match=words):
        netkiln.read(decoder(name, np.zeros(size, np.uint8), shape))
