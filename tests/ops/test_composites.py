"""Attention, resize and block dequantisation reach a target whole."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import netkiln
from netkiln import ops, passes
from netkiln.frontends.onnx import export
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime

MICROSOFT = "com.microsoft"
BYTES = np.random.default_rng(0).integers(0, 256, (24, 3, 8)).astype(np.uint8)
TOKENS = {name: normal(2, 7, 12, seed=i) for i, name in enumerate("qkv")}


def standard_attention():
    attend = node("Attention", [*"qkv"], ["y"], q_num_heads=3, kv_num_heads=3, is_causal=1)
    return ops.Attention, [attend], TOKENS, {}


def fused_attention():
    attend = node("MultiHeadAttention", [*"qkv"], ["y"], domain=MICROSOFT, num_heads=3)
    return ops.Attention, [attend], TOKENS, {}


def resize_between_convolutions():
    nodes = [
        node("Conv", ["x", "w"], ["a"]),
        node("Resize", ["a", "", "scales"], ["b"], mode="linear"),
        node("Conv", ["b", "w"], ["y"]),
    ]
    weights = {"w": normal(5, 5, 1, 1), "scales": np.float32([1, 1, 2, 1.5])}
    return ops.Resize, nodes, {"x": normal(1, 5, 3, 6)}, weights


def four_bit_product():
    sizes = {"K": 40, "N": 24, "block_size": 16}
    product = node("MatMulNBits", ["x", "w", "scales"], ["y"], domain=MICROSOFT, **sizes)
    return ops.BlockDequantize, [product], {"x": normal(3, 40)}, {"w": BYTES, "scales": normal(72)}


def blocked_dequantize():
    nodes = [
        node("DequantizeLinear", ["levels", "scales", "zeros"], ["w"], axis=0, block_size=5),
        node("MatMul", ["x", "w"], ["y"]),
    ]
    weights = {"levels": BYTES[:, 0], "scales": normal(5, 8), "zeros": BYTES[:5, 1]}
    return ops.BlockDequantize, nodes, {"x": normal(3, 24)}, weights


def four_bit_product_in_float16():
    kind, nodes, feed, weights = four_bit_product()
    scales = (weights["scales"] / 8).astype(np.float16)
    return kind, nodes, {"x": feed["x"].astype(np.float16)}, weights | {"scales": scales}


MODELS = [
    standard_attention,
    fused_attention,
    resize_between_convolutions,
    four_bit_product,
    blocked_dequantize,
]


def made(make):
    kind, nodes, feed, weights = make()
    declared = {name: (x.dtype, ("batch", *x.shape[1:])) for name, x in feed.items()}
    return kind, make_model(nodes, declared, weights=weights, opset=23), feed


@pytest.mark.parametrize("make", MODELS)
def test_a_composite_survives_every_stage_and_a_stage_file(make, tmp_path):
    kind, model, feed = made(make)
    passes.optimize(netkiln.read(model)).save(path := tmp_path / "stage.onnx")
    assert sum(isinstance(x.op, kind) for x in netkiln.read(path).nodes) == 1
    for target in ("reference", "cpu"):
        assert_close(netkiln.compile(path, target).run(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("make", MODELS)
def test_a_composite_is_exported_in_standard_operators(make):
    _, model, feed = made(make)
    exported = export.model(passes.optimize(netkiln.read(model)))
    assert_close(run_onnxruntime(exported, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("make", [fused_attention, four_bit_product, four_bit_product_in_float16])
def test_a_model_with_a_composite_verifies(make):
    assert netkiln.verify(made(make)[1]).ok


def test_a_query_with_no_key_gives_zeros():
    q, k, v = (normal(1, 4, 3, 5, seed=seed) for seed in range(3))
    feed = {"q": q, "k": k[:, :2], "v": v[:, :2], "mask": np.tri(3, 3, -1, bool)}
    model = make_model([node("Attention", list(feed), ["y"])], feed, opset=23)
    actual = netkiln.compile(model, "reference").run(feed)["y"]
    assert not actual[:, :, 0].any()
    assert_close(actual, *ReferenceEvaluator(model).run(None, feed))
