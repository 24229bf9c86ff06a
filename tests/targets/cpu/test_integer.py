import subprocess

import numpy as np
import pytest

import netkiln
from netkiln import ops, reference
from netkiln.ir import Graph, Range
from netkiln.runtime.toolchain import cpu_features
from netkiln.targets.cpu.integer import uniform_thresholds
from netkiln.targets.cpu.integer.product import IntegerProduct
from netkiln.targets.cpu.isa import runnable
from tests.onnx_models import make_model, node, normal, one_operator, run_onnxruntime
from tests.random_graphs import assert_close
from tests.targets.cpu.integer_graphs import (
    BIPOLAR,
    INT8,
    TERNARY,
    UINT8,
    Network,
    random_network,
    window,
)
from tests.targets.cpu.lowering import lowered
from tests.targets.cpu.toolchains import ARM

ISAS = ["native", *runnable()]
SAME = window(3, 3, pads=(1, 1))
WIDE = Range(-300, 300)


def check(graph, feed, **options):
    """Returns the kinds of the kernels, without their tile sizes."""
    program = netkiln.compile(graph, **options)
    expected = reference.run(graph, feed)
    assert_close(program.run(feed), expected)
    assert_close(reference.run(lowered(graph, **options), feed), expected)
    kinds = (row["kind"].split() for row in program.report["layers"])
    return [" ".join(words[:2] + words[3:]) for words in kinds if words != ["pad"]]


def make_check(graph, feed, folder, *variables, **options):
    netkiln.compile(graph, **options).save(folder, feed)
    done = subprocess.run(["make", "-C", folder, "check", *variables], capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def mobile_block(seed=0, values=UINT8, channels=24):
    """Expand, depthwise and project, with a residual; then a strided 5 x 5 depthwise layer."""
    net = Network(seed, values, (1, 7, 6, channels))
    x = net.requantize(net.conv(net.x, 40, INT8, window(1, 1)), values)
    x = net.requantize(net.conv(x, 40, INT8, SAME, 40), values)
    x = net.requantize(net.conv(x, channels, INT8, window(1, 1)), values, bits=3)
    x = net.requantize([x, net.x], values, bits=4)
    y = net.conv(x, channels, INT8, window(5, 5, stride=2, pads=(2, 1)), channels)
    return net.graph(net.requantize(y, Range(-8, 7))), net.feed


def curved_network(seed=0, values=INT8):
    """A gated activation, a residual on raw sums of few bits, and an uneven staircase."""
    net = Network(seed, values, (1, 11, 12, 5))
    x = net.requantize(net.conv(net.x, 21, INT8, SAME), values)
    gate = net.threshold(x, UINT8, per_channel=False)
    product = ops.build.mul(*(ops.build.cast(each, np.int32) for each in (x, gate)))
    x = net.requantize(product, Range(0, 15), per_channel=False)
    branches = [net.conv(x, 19, Range(-7, 7), slide) for slide in (window(1, 1), SAME)]
    x = net.requantize(branches, values)
    return net.graph(x, net.threshold(x, Range(-20, 20), per_channel=False)), net.feed


def binary_network(seed=0, values=BIPOLAR):
    net = Network(seed, UINT8, (1, 12, 13, 3))
    x = net.threshold(net.conv(net.x, 64, values, window(3, 3)), values)
    x = net.threshold(net.conv(x, 96, values, window(3, 3)), values)
    x = ops.Pool("max", window(2, 2, stride=2))(x)
    x = net.threshold(net.conv(x, 64, values, SAME), values)
    return net.graph(net.dense(ops.build.reshape(x, (1, x.type.size)), 10, values)), net.feed


def wide_network(seed=0, shape=(1, 9, 14, 18), declared=None):
    """Weights that need 16 bits, in a residual layer and then a pooled one."""
    net, space = Network(seed, INT8, shape, declared), len(shape) - 2
    x = net.conv(net.x, shape[-1], WIDE, window(*[3] * space, pads=(1, 1)))
    x = net.requantize([net.requantize(x, INT8), net.x], WIDE)
    x = net.requantize(net.conv(x, 21, WIDE, window(*[3] * space, pads=(1, 0))), UINT8)
    return net.graph(ops.Pool("max", window(*[2] * space, stride=2))(x)), net.feed


def trained_network(seed=0):
    """Bell-shaped weights, a few pairs of which saturate 16 bits on these bright inputs."""
    net = Network(seed, UINT8, (1, 11, 12, 68))
    net.feed["x"][net.rng.random(net.x.shape) < 0.7] = 255

    def weights(*shape):
        w = net.rng.normal(0, 20, shape).clip(-128, 127).astype(np.int8)
        ends = net.rng.choice(np.int8([127, -128]), (*shape[:-2], 1, 3))
        w[..., :4, :3] = w[..., -4:, -3:] = ends
        return ops.build.constant(w)

    x = ops.Conv(window(1, 1), 1)(net.x, weights(1, 1, 68, 68))
    x = net.requantize([net.requantize(x, UINT8), net.x], INT8)
    x = ops.Conv(window(3, 3, stride=2, pads=(1, 1)), 1)(x, weights(3, 3, 68, 36))
    x = ops.Pool("max", window(2, 2, stride=2))(net.requantize(x, UINT8))
    y = ops.MatMul()(ops.build.reshape(x, (1, x.type.size)), weights(x.type.size, 70))
    y = net.dense(net.threshold(y, BIPOLAR), 9, BIPOLAR)
    return net.graph(x, y), net.feed


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("isa", ISAS)
def test_random_networks_equal_the_reference(isa, seed):
    check(*random_network(11 * ISAS.index(isa) + seed), isa=isa, threads=1 + seed % 3)


@pytest.mark.parametrize("isa", ISAS)
def test_requantising_and_residuals_are_fused(isa):
    kinds = check(*mobile_block(1, INT8 if isa == "avx2" else UINT8), isa=isa)
    products = [kind.replace("int16", "int8") for kind in kinds if kind != "map"]
    assert products == ["conv int8", "depthwise int8", "conv int8 add", "depthwise int8"]


def test_steps_pools_and_channel_multipliers_without_a_product_get_the_same_kernels():
    net = Network(3, INT8, (1, 15, 16, 14))
    x = net.requantize(net.requantize(net.x, UINT8), INT8, bits=5)
    x = net.ramp(net.requantize([x, net.x], INT8), Range(0, 15))
    sums = ops.Pool("add", window(3, 3, pads=(1, 0)))(ops.build.cast(x, np.int32))
    x = net.requantize(net.conv(net.requantize(sums, UINT8), 42, INT8, SAME, 14), UINT8)
    kinds = check(net.graph(x), net.feed)
    assert [kind for kind in kinds if kind != "map"] == [
        "depthwise int8 add",
        *["depthwise int8"] * 2,
    ]


@pytest.mark.parametrize(
    ("isa", "values"), [("native", INT8), ("native", UINT8), ("generic", INT8)]
)
def test_curves_on_bytes_and_residuals_on_sums_are_fused(isa, values):
    kinds = [kind for kind in check(*curved_network(0, values), isa=isa) if kind != "map"]
    kinds = [kind.replace("int16", "int8") for kind in kinds]
    assert kinds == ["conv int8 lookup", "conv int8", "conv int8 add", "depthwise int8 lookup"]


@pytest.mark.parametrize("isa", ["native", "generic"])
def test_bits_stay_packed_through_thresholds_and_pools(isa):
    kinds = check(*binary_network(), isa=isa)
    assert "conv bits pool pack" in kinds
    assert kinds[-1] == "matmul bits"


def test_ternary_networks_equal_the_reference():
    check(*binary_network(1, TERNARY))


@pytest.mark.parametrize("isa", ISAS)
def test_the_largest_products_do_not_saturate(isa):
    rng = np.random.default_rng(0)
    x = rng.choice(np.uint8([255, 255, 254, 0]), (5, 300))
    w = np.repeat(rng.choice(np.int8([127, -128]), (150, 19)), 2, 0)
    [y] = netkiln.compile(one_operator("MatMulInteger", x, w), isa=isa).run({"x": x}).values()
    np.testing.assert_array_equal(y, x.astype(np.int64) @ w)


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa.startswith("avx")])
def test_trained_weights_stay_bytes_without_vnni(isa):
    kinds = [kind for kind in check(*trained_network(), isa=isa) if kind != "map"]
    assert kinds == ["conv int8 add", "conv int8 pool", "matmul int8 pack", "matmul bits"]


@pytest.mark.parametrize("isa", ISAS[:-1])
def test_narrow_sums_are_widened_before_they_overflow(isa):
    """Every product is as large as it can be, in runs longer than a burst and shorter than one."""
    nets = [Network(0, values, (1, 3, 5, 1100)) for values in (BIPOLAR, TERNARY, Range(0, 15))]
    inputs, outputs, feed = {}, {}, {}
    for i, (net, largest) in enumerate(zip(nets, (1, 1, 127), strict=True)):
        values = net.x.range
        x = inputs[f"x{i}"] = ops.Input(f"x{i}", net.x.type)()
        feed[f"x{i}"] = np.full(x.shape, values.high, x.dtype)
        feed[f"x{i}"][:, :, 3:] = values.low
        for channels, slide in ((1100, window(1, 1)), (112, window(3, 2, pads=(i % 2, 0)))):
            w = np.broadcast_to(net.draw(BIPOLAR, 16) * largest, (*slide.size, channels, 16))
            part = ops.build.narrow(x, -1, 0, channels)
            outputs[f"y{len(outputs)}"] = ops.Conv(slide, 1)(part, ops.build.constant(w, np.int8))
    check(Graph(inputs, outputs), feed, isa=isa)


@pytest.mark.parametrize(
    ("isa", "shape", "declared"),
    [
        ("native", (2, 9, 14, 18), ("n", "h", 14, 18)),
        (ISAS[-2], (1, 101, 16), None),
        ("generic", (1, 4, 5, 12, 16), None),
        ("native", (2, 15, 14, 20), ("n", 15, 14, 20)),
        pytest.param("generic", (1, 3, 8, 11, 16), None, marks=pytest.mark.slow),
        pytest.param("avx512", (1, 30, 17, 36), None, marks=pytest.mark.slow),
    ],
)
def test_products_of_shorts_go_by_winograd(isa, shape, declared):
    kinds = check(*wide_network(0, shape, declared), isa=isa, threads=2)
    assert kinds.count("winograd int16 add") == 1


@pytest.mark.parametrize(
    ("channels", "largest", "rows"), [(448, 130, 4), (112, 130, 16), (16, 668, 16), (16, 669, 4)]
)
def test_winograd_is_exact_up_to_where_its_points_or_sums_overflow(channels, largest, rows):
    x = np.full((1, 16, 12, channels), 255, np.uint8)
    x[:, 8:, 1::5] = x[:, 9::5, :] = 0
    w = np.broadcast_to(np.int16([largest, -largest] * 8), (3, 3, channels, 16))
    image = ops.build.placeholder("x", x.dtype, x.shape)
    graph = Graph({"x": image}, {"y": ops.Conv(SAME, 1)(image, ops.build.constant(w))})
    assert "winograd int16" in check(graph, {"x": x})
    [kernel] = (x.op for x in lowered(graph).nodes if isinstance(x.op, IntegerProduct))
    assert kernel.layout.dot.rows_a_sum == rows


@pytest.mark.parametrize("levels", [Range(0, 1), TERNARY, Range(0, 15), Range(-4, 3)])
@pytest.mark.parametrize("seed", range(5))
def test_even_thresholds_become_a_requantise_with_the_same_steps(seed, levels):
    net = Network(seed, Range(-700, 900), (200, 30))
    stairs = net.ramp(ops.build.cast(net.x, np.int32), levels)
    ramp = uniform_thresholds.as_requantize(stairs)
    every = np.arange(-700, 901)[:, None].repeat(30, 1)
    expected, actual = (
        y.op.evaluate(every, *(x.op.value for x in y.inputs[1:])) for y in (stairs, ramp)
    )
    np.testing.assert_array_equal(actual, expected)


def test_uneven_thresholds_stay_thresholds():
    net = Network(0, Range(-700, 900), (200, 30))
    assert uniform_thresholds.as_requantize(net.threshold(net.x, Range(0, 15))) is None


def test_a_dynamically_quantised_product_equals_onnx_runtime():
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        node("MatMulInteger", ["q", "w", "zero"], ["sums"]),
        node("Cast", ["sums"], ["real"], to=1),
        node("Mul", ["real", "scale"], ["y"]),
    ]
    w = np.random.default_rng(0).integers(-64, 64, (70, 45), np.int8)
    model = make_model(nodes, {"x": (2, "length", 70)}, weights={"w": w})
    program = netkiln.compile(model)
    assert any(row["kind"].startswith("matmul int") for row in program.report["layers"])
    for length in (1, 13):
        feed = {"x": normal(2, length, 70)}
        assert_close(program.run(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize(
    ("case", "isa"),
    [
        (mobile_block, "native"),
        pytest.param(binary_network, "native", marks=pytest.mark.slow),
        *(
            pytest.param(case, ISAS[1], marks=pytest.mark.slow)
            for case in (binary_network, trained_network, wide_network)
        ),
    ],
)
def test_a_build_runs_in_narrower_vectors_and_keeps_in_bounds(case, isa, tmp_path):
    flags = "CFLAGS=-fsanitize=address" + " -mno-avx512f" * ("avx512f" in cpu_features())
    make_check(*case(), tmp_path / "build", flags + " -O1 -Wall -Wextra -Werror", isa=isa)


def test_a_threshold_of_bytes_with_no_product_before_it():
    check(*random_network(261))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 300))
def test_many_random_networks_equal_the_reference(seed):
    isas = ["native", "neon", "neon_i8mm", *ISAS]
    check(*random_network(seed), isa=isas[seed // 2 % len(isas)], threads=1 + seed % 3)


@pytest.mark.neon
@pytest.mark.parametrize("isa", ["neon", "neon_dot", "neon_i8mm"])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "case", [mobile_block, curved_network, binary_network, wide_network, random_network]
)
def test_neon_equals_the_reference(case, seed, isa, tmp_path):
    make_check(*case(seed), tmp_path / "build", *ARM, isa=isa)


def test_arm_matrix_products_mean_the_same_on_any_processor():
    assert "conv int8 add" in check(*mobile_block(2, channels=21), isa="neon_i8mm")


@pytest.mark.parametrize("space", [(5, 7), (9,)])
def test_a_linear_resize_between_quantised_layers_keeps_channels_last(space):
    def levels(x, y):
        q = node("QuantizeLinear", [x, "scale", "zero"], [f"{y}_levels"])
        return q, node("DequantizeLinear", [f"{y}_levels", "scale", "zero"], [y])

    nodes = [
        node("DequantizeLinear", ["w", "scale"], ["k"]),
        *levels("x", "a"),
        node("Conv", ["a", "k"], ["b"]),
        *levels("b", "c"),
        node("Resize", ["c", "", "factors"], ["d"], mode="linear"),
        *levels("d", "e"),
        node("Conv", ["e", "k"], ["y"]),
    ]
    weights = {"scale": np.float32(1 / 16), "zero": np.uint8(120)}
    weights["w"] = np.int8(normal(12, 12, *[1] * len(space)) * 5)
    weights["factors"] = np.float32([1, 1, *[2] * len(space)])
    feed = {"x": normal(2, 12, *space)}
    program = netkiln.compile(model := make_model(nodes, feed, weights=weights))
    np.testing.assert_array_equal(program.run(feed)["y"], run_onnxruntime(model, feed)["y"])
    assert all(", 12]" in row["output"] for row in program.report["layers"][:-1])
