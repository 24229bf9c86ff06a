"""Single operators against ONNX Runtime, and the primitives that they become."""

import numpy as np
import pytest

import netkiln
from netkiln import reference
from netkiln.frontends import read
from netkiln.ops import Broadcast, Conv, Gather, Map, Normalize, Pad, Softmax
from netkiln.passes.expand import expand_layers
from tests.onnx_models import assert_close, make_model, node, normal, one_operator, run_onnxruntime


def check(op_type, x, *constants, open_axes=(), **attributes):
    """Compare with fixed sizes, and again with `open_axes` left open. Gives the first graph."""
    model = one_operator(op_type, x, *constants, **attributes)
    expected = run_onnxruntime(model, {"x": x})
    graphs = [read(model)]
    if open_axes:
        shape = [f"n{axis}" if axis in open_axes else n for axis, n in enumerate(x.shape)]
        graphs.append(read(one_operator(op_type, (x.dtype, shape), *constants, **attributes)))
    for graph in graphs:
        try:
            assert_close(reference.run(graph, {"x": x}), expected)
        except Exception as error:
            small = [c for c in constants if c is not None and c.size < 10]
            error.add_note(f"{op_type} {graph.inputs['x'].type} {x.shape} {attributes} {small}")
            raise
    return graphs[0]


def test_conv_transpose_multiplies_no_inserted_zeros():
    graph = check("ConvTranspose", normal(1, 3, 5, 7), normal(3, 5, 4, 4), strides=[2, 2])
    (conv,) = (node for node in graph.nodes if isinstance(node.op, Conv))
    assert conv.inputs[0].shape == (1, 5, 7, 3)
    assert conv.inputs[1].shape == (2, 2, 3, 20)
    assert not any(isinstance(node.op, Pad) for node in graph.nodes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [[2, 3], [1.5, 2.3]])
def test_old_upsampling(mode, scales):
    x, scales = normal(1, 2, 5, 7), np.float32([1, 1, *scales])
    check("Upsample", x, scales=scales.tolist(), mode=mode, opset=7)
    check("Upsample", x, scales, mode=mode, opset=9)
    check("Resize", x, scales, mode=mode, opset=10)
    check("Resize", x, np.float32([1, 1, 0.6, 0.5]), mode=mode, opset=10)


def test_nearest_resize_by_integers_is_a_view():
    graph = check("Resize", normal(1, 3, 5, 7), None, np.float32([1, 1, 2, 3]), open_axes=[0, 2, 3])
    kinds = {type(node.op) for node in expand_layers(graph).nodes}
    assert Broadcast in kinds
    assert Gather not in kinds


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bhqd,bhkd->bhqk", (2, 3, 5, 7), (2, 3, 4, 7)),
        ("...ij,...jk", (2, 1, 3, 5), (1, 4, 5, 7)),
        ("i,j->ji", (3,), (5,)),
        ("iij,jk->k", (3, 3, 5), (5, 2)),
        ("abc,cbd->da", (2, 3, 5), (5, 3, 7)),
        ("bi,bi->", (3, 5), (3, 5)),
    ],
)
def test_einsum(equation, left, right):
    check("Einsum", normal(*left), normal(*right, seed=1), equation=equation)


@pytest.mark.parametrize("exponent", [1, 2, 3, 4, -1, -2])
def test_small_powers_need_no_pow(exponent):
    graph = check("Pow", abs(normal(3, 5)) + 0.1, np.float32(exponent))
    assert Map("pow") not in {node.op for node in graph.nodes}


def test_norms_and_softmax_stay_composite():
    x, gain, bias = normal(2, 6, 5, 6), normal(6), normal(6, seed=1)
    for kind, graph in [
        (Normalize, check("LayerNormalization", x, gain, bias, open_axes=[0, 2])),
        (Normalize, check("InstanceNormalization", x, gain, bias, open_axes=[0, 2])),
        (Normalize, check("GroupNormalization", x, gain, bias, num_groups=3, opset=21)),
        (Softmax, check("Softmax", x, axis=1, open_axes=[0, 2])),
    ]:
        assert sum(isinstance(node.op, kind) for node in graph.nodes) == 1


@pytest.mark.parametrize("shape", [(1, 3, 20), (4, 3), (2, 3, 5, 7)])
def test_batch_norm_in_training_mode_takes_the_statistics_of_its_input(shape):
    statistics = [abs(normal(3, seed=seed)) for seed in range(4)]
    modes = {"training_mode": 1, "momentum": 0.7, "outputs": ("y", "mean", "variance")}
    check("BatchNormalization", normal(*shape) + 2, *statistics, open_axes=[0], **modes)


def test_batch_norm_takes_its_mean_off_before_it_scales():
    statistics = [abs(normal(3, seed=seed)) for seed in range(4)]
    graph = check("BatchNormalization", normal(2, 3, 5, 7), *statistics, opset=9)
    assert [node.op for node in graph.nodes if node.inputs] == [Map("sub"), Map("mul"), Map("add")]


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes"),
    [
        ("Softmax", 7, {}),
        ("Softmax", 11, {"axis": -2}),
        ("LogSoftmax", 11, {"axis": 2}),
        ("Hardmax", 11, {}),
        ("Clip", 7, {"min": -0.3}),
        ("Clip", 10, {"min": -0.3, "max": 0.5}),
        ("Pad", 7, {"pads": [0, 0, 1, 2, 0, 0, 3, 0], "value": 2.0}),
        ("Slice", 9, {"starts": [1, -3], "ends": [100, -1], "axes": [1, 3]}),
        ("Squeeze", 11, {}),
        ("Unsqueeze", 11, {"axes": [-1, 0]}),
        ("ReduceSum", 11, {"axes": [1, -1], "keepdims": 0}),
        ("ReduceMean", 13, {"axes": [2]}),
        ("Dropout", 7, {"ratio": 0.3}),
        ("LRN", 7, {"size": 3, "alpha": 0.5, "beta": 0.6}),
        ("TopK", 9, {"k": 3, "outputs": ["values", "indices"]}),
        ("Split", 11, {"axis": 2, "split": [2, 3], "outputs": ["a", "b"]}),
    ],
)
def test_older_opsets(op_type, opset, attributes):
    check(op_type, normal(1, 3, 5, 7), opset=opset, open_axes=[2], **attributes)


def test_an_old_prelu_has_a_slope_for_each_channel():
    x, slopes = normal(1, 3, 3), normal(3)
    y = reference.run(read(one_operator("PRelu", x, slopes, opset=6)), {"x": x})["y"]
    np.testing.assert_array_equal(y, np.where(x < 0, x * slopes[:, None], x))


def test_a_bool_that_decides_a_size_counts_as_a_number():
    graph = read(one_operator("OneHot", [3], True, [0, 1]))
    assert reference.run(graph, {"x": np.float32([0, 1, 0])})["y"].tolist() == [[1], [0], [1]]


def test_conv_transpose_refuses_an_enormous_stride():
    feed, weights = {"x": normal(1, 1, 1)}, {"w": normal(1, 1, 2)}
    nodes = [node("ConvTranspose", ["x", "w"], ["y"], strides=[1 << 26])]
    with pytest.raises(netkiln.Error, match="strides multiply to over 1,048,576"):
        netkiln.read(make_model(nodes, feed, weights=weights))
