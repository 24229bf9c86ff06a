import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import netkiln
from netkiln import reference
from netkiln.targets.cuda.kernels import tiles
from tests.onnx_models import (
    assert_close,
    assert_close_to_largest,
    make_model,
    node,
    normal,
    one_operator,
    run_onnxruntime,
    side_by_side,
)
from tests.targets.cuda import cases

TOLERANCES = {"f32": 1e-4, "tf32": 2e-3, "f16": 2e-3}


def assert_right(actual, expected, precision):
    assert_close(actual, expected, 1e-4 if precision == "f32" else 2e-2)
    assert_close_to_largest(actual, expected, TOLERANCES[precision])


def check(model, feed, precision="f32"):
    program = netkiln.compile(model, "cuda", precision=precision)
    assert_right(program.run(feed), run_onnxruntime(model, feed), precision)
    return program


def check_exactly(model, feed):
    program, expected = netkiln.compile(model, "cuda"), ReferenceEvaluator(model).run(None, feed)
    assert_close(program.run(feed), dict(zip(program.outputs, expected, strict=True)))
    return program


def kinds(program):
    return {layer["kind"] for layer in program.report["layers"]}


def sources(program, folder):
    program.save(folder)
    return "".join(path.read_text() for path in folder.glob("nk_*.cu"))


def test_a_small_padded_convolution_with_a_bias(device):
    x = normal(4, 2, 5, 5)
    check(one_operator("Conv", x, normal(3, 2, 3, 3), normal(3), pads=[1] * 4), {"x": x})


@pytest.mark.parametrize("precision", TOLERANCES)
def test_grouped_dilated_and_deep_products(device, precision, tmp_path):
    program = check(*cases.convolutions(), precision)
    text = sources(program, tmp_path / "build")
    assert f"nk_product<nk_{precision}," in text and "nk_splits(" in text


def test_depthwise_convolutions_and_pools(device):
    assert {"depthwise", "pool"} <= kinds(check(*cases.windows()))


def test_short_and_long_rows_and_reductions(device):
    assert {"softmax", "normalize", "reduce"} <= kinds(check(*cases.reductions()))


def test_top_k_arg_max_and_scatter_keep_their_order(device):
    graph, feed = cases.orders()
    assert_close(netkiln.compile(graph, "cuda").run(feed), reference.run(graph, feed))


@pytest.mark.parametrize("flags", ["", "-DNK_TENSOR_CORES=0"])
def test_integer_products_are_exact(device, flags, monkeypatch, tmp_path):
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", flags)
    text = sources(check_exactly(*cases.integer_products()), tmp_path / "build")
    assert "nk_product<nk_u8," in text and "nk_product<nk_s8," in text


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_every_tile_gives_the_same_product(device, precision, monkeypatch):
    choices = iter([(tile, 1 + i % 3) for i, tile in enumerate(tiles.TILES)])
    monkeypatch.setattr(tiles, "choose", lambda *sizes, **more: next(choices))
    layers = [
        ("MatMul", normal(131 + i, 328), (normal(328, 136 + i % 2),), {})
        for i in range(len(tiles.TILES))
    ]
    check(*cases.side_by_side(layers), precision)
    assert next(choices, None) is None


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_an_open_batch_takes_small_and_large_tiles(gpu, precision):
    gpu.processors = 4
    model = cases.residual_network("batch")
    for batch in (1, 7):
        check(model, {"x": normal(batch, 3, 10, 10)}, precision)


def test_indices_whose_terms_pass_32_bits_are_right(device):
    nodes = [
        node("Transpose", ["x"], ["t"]),
        node("Reshape", ["t", "flat"], ["once"]),
        node("Add", ["once", "z"], ["sum"]),
        node("Transpose", ["w"], ["u"]),
        node("Reshape", ["u", "wide"], ["v"]),
        node("Transpose", ["v"], ["again"]),
        node("Reshape", ["again", "flat"], ["twice"]),
        node("Slice", ["twice", "zero", "flat"], ["cut"]),
    ]
    feed = {"x": normal(3, 30011), "z": normal(90033), "w": normal(10000, 14)}
    constants = {"flat": [-1], "zero": [0], "wide": [7, 20000]}
    check(make_model(nodes, feed, ["sum", "cut"], constants), feed)


def test_integer_arithmetic_wraps(device):
    nodes = [
        node("Mul", ["x", "large"], ["a"]),
        node("Add", ["a", "x"], ["b"]),
        node("Sub", ["b", "large"], ["c"]),
        node("Neg", ["x"], ["negated"]),
        node("Abs", ["x"], ["magnitude"]),
        node("MatMul", ["x", "x"], ["square"]),
    ]
    outputs = ["c", "negated", "magnitude", "square"]
    models, feed = [], {}
    for i, dtype in enumerate((np.int32, np.int64)):
        limits = np.iinfo(dtype)
        x = feed[f"{i}/x"] = np.array([[limits.min, limits.max], [limits.max // 3, -7]], dtype)
        models.append(make_model(nodes, {"x": x}, outputs, {"large": dtype(1103515245)}))
    check_exactly(side_by_side(models), feed)


def test_a_float16_model_multiplies_in_float32_by_default(device):
    """Rounding the product's operands to float16's digits would leave only the offset."""
    x, w = normal(5, 16).astype(np.float16), np.eye(16, 8) - np.eye(16, 8, -8)
    nodes = [
        node("Add", ["x", "offset"], ["raised"]),
        node("Relu", ["raised"], ["kept"]),
        node("MatMul", ["kept", "w"], ["y"]),
    ]
    weights = {"offset": np.float16(2048), "w": w.astype(np.float16)}
    y = netkiln.compile(make_model(nodes, {"x": x}, weights=weights), "cuda")(x)
    np.testing.assert_allclose(y, x.astype(float) @ w, rtol=2e-3, atol=1e-3)


def test_f16_halves_the_images_between_layers():
    model = cases.residual_network(64)
    full, half = (netkiln.compile(model, "cuda", precision=x).report for x in ("f32", "f16"))
    assert half["workspace_bytes"] < 0.6 * full["workspace_bytes"]


def test_f16_keeps_weights_beyond_its_range(device):
    scales = (np.float32(1e-8), np.float32(1e6))
    layers = [("MatMul", normal(5, 24) / x, (normal(24, 8) * x,), {}) for x in scales]
    check(*cases.side_by_side(layers), "f16")


def test_f16_attention_keeps_a_mask_beyond_its_range(device):
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 2, 1]),
        node("MatMul", ["q", "kt"], ["scores"]),
        node("Add", ["scores", "mask"], ["masked"]),
        node("Softmax", ["masked"], ["shares"]),
        node("MatMul", ["shares", "v"], ["y"]),
    ]
    model = make_model(nodes, dict.fromkeys("qkv", (2, "n", 16)) | {"mask": (2, 1, "n")})
    mask = np.zeros((2, 1, 21), np.float32)
    mask[0, :, 15:] = mask[1] = np.finfo(np.float32).min
    check(model, {x: normal(2, 21, 16, seed=ord(x)) / 2 for x in "qkv"} | {"mask": mask}, "f16")


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_recurrent_layer_is_one_graph(gpu, precision):
    model, feed, graphs = cases.recurrent(), {"x": normal(5, 3, 4)}, gpu.graph_launches
    program = check(model, feed, precision)
    assert_right(program.run(feed), run_onnxruntime(model, feed), precision)
    assert gpu.graph_launches == graphs + 1


def test_the_host_decides_branches_early_exits_and_sizes(device):
    model, feeds = cases.control_flow()
    program = netkiln.compile(model, "cuda")
    for feed in feeds:
        assert_close(program.run(feed), run_onnxruntime(model, feed))
