import numpy as np
import pytest

import netkiln
from netkiln import ops
from netkiln.ir import Graph
from netkiln.ops import build
from netkiln.targets.cpu import bands
from netkiln.targets.cpu.isa import runnable
from netkiln.targets.cpu.kernels import winograd
from tests.onnx_models import assert_close, make_model, node, normal, one_operator, run_onnxruntime


def check(model, feed, kind=None, **options):
    program = netkiln.compile(model, **options)
    assert_close(program.run(feed), run_onnxruntime(model, feed))
    kinds = [row["kind"].split()[0] for row in program.report["layers"]]
    assert kind is None or kind in kinds


@pytest.mark.parametrize("isa", runnable())
@pytest.mark.parametrize(
    ("x", "w", "attributes", "kind"),
    [
        ((4, 2, 5, 5), (3, 2, 3, 3), {"pads": [1, 1, 1, 1]}, None),
        ((1, 3, 37, 41), (33, 3, 7, 7), {"pads": [3, 2, 1, 0], "strides": [2, 3]}, "conv"),
        ((1, 130, 23, 19), (150, 130, 3, 3), {"dilations": [2, 1]}, None),
        ((2, 12, 5, 6, 7), (18, 4, 2, 3, 2), {"group": 3}, "conv"),
        ((1, 600, 5, 9), (70, 600, 3, 3), {"dilations": [1, 2], "strides": [2, 1]}, "conv"),
        ((2, 44, 9, 21), (44, 4, 3, 3), {"group": 11, "strides": [1, 2]}, None),
        ((1, 22, 50), (22, 2, 9), {"group": 11, "dilations": [2], "pads": [4, 1]}, None),
        ((2, 19, 7, 9), (57, 1, 3, 2), {"group": 19, "pads": [1, 0, 2, 1]}, None),
        ((2, 37, 15, 17), (37, 1, 3, 3), {"group": 37, "strides": [2, 2]}, "depthwise"),
        ((1, 64, 90), (64, 1, 9), {"group": 64, "dilations": [2], "pads": [4, 4]}, "depthwise"),
    ],
)
def test_direct_convolutions_equal_onnx_runtime(x, w, attributes, kind, isa, monkeypatch):
    monkeypatch.setattr(winograd, "offers", lambda node, machine: ())
    data = normal(*x)
    model = one_operator("Conv", data, normal(*w, seed=1), normal(w[0], seed=2), **attributes)
    check(model, {"x": data}, kind, isa=isa, threads=2)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 700, 1001), (301, 1100, 70), (103, 5001, 130), (97, 3, 5)]
)
def test_matrix_products_equal_onnx_runtime(m, k, n):
    x = normal(m, k)
    check(one_operator("MatMul", x, normal(k, n, seed=1)), {"x": x}, "matmul", threads=3)


@pytest.mark.parametrize("isa", runnable()[:-1])
@pytest.mark.parametrize("order", [(0, 3, 1, 2, 4), (3, 4, 2, 0, 1)])
def test_a_transpose_turns_squares_between_fused_expressions(order, isa):
    nodes = [
        node("Add", ["x", "bias"], ["a"]),
        node("Transpose", ["a"], ["b"], perm=order),
        node("Mul", ["b", "z"], ["y"]),
    ]
    x = normal(2, 37, 32, 19, 1)
    feed = {"x": x, "z": np.ascontiguousarray(x.transpose(order))}
    check(make_model(nodes, feed, weights={"bias": normal(19, 1)}), feed, "transpose", isa=isa)


@pytest.mark.parametrize("isa", runnable()[:-1])
def test_a_transposed_depthwise_convolution_keeps_channels_in_the_vector(isa):
    x, window = normal(2, 21, 6, 7), {"strides": [1, 3], "pads": [1, 1, 0, 2]}
    model = one_operator("ConvTranspose", x, normal(21, 1, 3, 4), normal(21), group=21, **window)
    check(model, {"x": x}, "depthwise", isa=isa)


def test_small_groups_share_a_vector():
    x = normal(1, 40, 9, 11)
    model = one_operator("Conv", x, normal(40, 2, 3, 3), group=20, pads=[1] * 4)
    check(model, {"x": x}, "conv" if runnable() == ["generic"] else "grouped")


@pytest.mark.parametrize("read_again", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_a_residual_lasts_until_its_last_reader(size, read_again, monkeypatch):
    monkeypatch.setattr(bands, "grouped", lambda items, machine: items)
    pads = [size // 2] * 4
    nodes = [
        node("Conv", ["x", "wide"], ["a"]),
        node("Conv", ["a", "narrow"], ["b"]),
        node("Conv", ["b", "back"], ["c"], pads=pads),
        node("Add", ["c", "a"], ["d"]),
        node("Conv", ["d", "narrow"], ["e"]),
        node("Conv", ["e", "back"], ["f"], pads=pads),
        node("Mul", ["f", "a" if read_again else "d"], ["g"]),
        node("Conv", ["g", "narrow"], ["y"]),
    ]
    shapes = {"wide": (200, 3, 1, 1), "narrow": (16, 200, 1, 1), "back": (200, 16, size, size)}
    feed = {"x": normal(1, 3, 17, 19)}
    model = make_model(nodes, feed, weights={k: normal(*x) / 8 for k, x in shapes.items()})
    program = netkiln.compile(model, threads=1)
    assert_close(program.run(feed), run_onnxruntime(model, feed))


def test_softmax_keeps_nan_and_infinity():
    x = normal(5, 37)
    x[0, 3], x[1, 36], x[2, :20], x[3] = np.nan, np.inf, -np.inf, -np.inf
    source = build.placeholder("x", np.float32, x.shape)
    result = netkiln.compile(Graph({"x": source}, {"y": ops.Softmax(1)(source)})).run({"x": x})["y"]
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(1, keepdims=True))
    np.testing.assert_allclose(result, powers / powers.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_sum_keeps_its_accuracy(axis):
    x = np.moveaxis(1 + np.abs(normal(3_000_001, 5)), 0, axis)
    source = build.placeholder("x", np.float32, x.shape)
    program = netkiln.compile(Graph({"x": source}, {"y": build.reduce("add", source, [axis])}))
    expected = x.sum(axis, np.float64, keepdims=True)
    np.testing.assert_allclose(program.run({"x": x})["y"], expected, rtol=1e-6)


def test_a_large_pool_and_a_long_dot_product_keep_their_accuracy():
    x = np.full((1, 1, 1024, 1024), 0.1, np.float32)
    pool = one_operator("AveragePool", x, kernel_shape=[1024, 1024])
    np.testing.assert_allclose(netkiln.compile(pool)(x), 0.1, rtol=1e-6)
    x = x.reshape(1, -1)
    dot = one_operator("MatMul", x, np.full((x.size, 1), 0.7, np.float32))
    np.testing.assert_allclose(netkiln.compile(dot)(x), 0.07 * x.size, rtol=1e-6)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_product_is_rounded_before_it_is_added_to(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    feed = {"a": normal(101), "b": normal(101, seed=1), "c": normal(101) * normal(101, seed=1)}
    a, b, c = (build.placeholder(name, np.float32, [101]) for name in feed)
    y = build.apply("sqrt", build.apply("sub", build.apply("mul", a, b), c))
    program = netkiln.compile(Graph({"a": a, "b": b, "c": c}, {"y": y}))
    np.testing.assert_array_equal(program.run(feed)["y"], 0)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [1, 2, 17, 50])
def test_top_k_breaks_ties_by_position(k, largest):
    x = np.random.default_rng(k).integers(0, 9, (3, 50, 2)).astype(np.float32)
    source = build.placeholder("x", np.float32, x.shape)
    program = netkiln.compile(Graph({"x": source}, {"y": ops.TopK(k, 1, largest)(source)}))
    expected = np.argsort(-x if largest else x, 1, kind="stable")[:, :k]
    np.testing.assert_array_equal(program.run({"x": x})["y"], expected)


@pytest.mark.parametrize("index", [7, -8, 2**40])
def test_an_index_out_of_range_is_an_error_that_names_the_node(index):
    ids = np.array([0, -7, 6])
    table = build.placeholder("table", np.float32, [7, 33])
    source = build.placeholder("ids", np.int64, [3])
    picked = ops.Gather(0)(table, source)
    program = netkiln.compile(Graph({"table": table, "ids": source}, {"y": picked}))
    feed = {"table": normal(7, 33), "ids": ids}
    np.testing.assert_array_equal(program.run(feed)["y"], feed["table"][ids])
    with pytest.raises(netkiln.Error, match=r"Gather.*out of range"):
        program.run(feed | {"ids": np.array([0, index, 1])})


@pytest.mark.parametrize("threads", [1, 3])
def test_a_recurrence_too_large_for_the_cache_equals_onnx_runtime(threads):
    x, w, r = normal(5, 1, 8), normal(1, 4 * 190, 8), normal(1, 4 * 190, 190) / 14
    model = one_operator("LSTM", x, w, r, hidden_size=190)
    program = netkiln.compile(model, threads=threads)
    assert_close(program.run({"x": x}), run_onnxruntime(model, {"x": x}), 1e-5)


@pytest.mark.parametrize(
    ("shape", "order"), [((2, 7, 3, 37), [0, 3, 1, 2]), ((2, 37, 3, 3, 3), [0, 2, 3, 4, 1])]
)
def test_short_axes_that_move_together_are_turned_as_one(shape, order):
    x = normal(*shape)
    nodes = [node("Transpose", ["x"], ["a"], perm=order), node("Add", ["a", "b"], ["y"])]
    model = make_model(nodes, {"x": x}, weights={"b": normal(shape[order[-1]])})
    check(model, {"x": x}, "transpose")


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("kind", ["MatMul", "MatMulInteger"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 4), (4,)),
        ((3, 4), (3, 1)),
        ((3, 1), (4,)),
        ((), (2, 3)),
        ((2, 3, 2), (2,)),
        ((), (1, 1)),
    ],
)
def test_a_product_broadcasts_its_batches(left, right, kind, is_constant):
    x, w = normal(*left, 5, 9), normal(*right, 9, 37, seed=1)
    if kind == "MatMulInteger":
        x, w = np.int8(x * 30), np.int8(w * 30)
    feed = {"x": x} if is_constant else {"x": x, "w": w}
    weights = {"w": w} if is_constant else {}
    model = make_model([node(kind, ["x", "w"], ["y"])], feed, weights=weights)
    check(model, feed, threads=1)


@pytest.mark.parametrize("rows", [1, "rows"])
def test_one_row_reads_large_float32_weights_in_two_halves(rows):
    w, x = normal(1201, 900), normal(1, 1201)
    model = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": (rows, 1201)}, weights={"w": w})
    assert_close(netkiln.compile(model)(x), np.float32(np.float64(x) @ w))
