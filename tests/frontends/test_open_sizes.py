"""Arithmetic on open sizes as exporters write it, against ONNX Runtime."""

from itertools import pairwise

import numpy as np
import pytest
from onnx import TensorProto

import netkiln
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime


def check(model, *shapes, target="reference"):
    program = netkiln.compile(model, target)
    for shape in shapes:
        feed = {"x": normal(*shape)}
        assert_close(program.run(feed), run_onnxruntime(model, feed))


def cast(x, y, to):
    return node("Cast", [x], [y], to=to)


def tiled_by(*steps, **weights):
    """Repeats "x" by "counts", which `steps` compute from its shape, "s", or "f" in floats."""
    nodes = [node("Shape", ["x"], ["s"]), cast("s", "f", TensorProto.FLOAT), *steps]
    nodes.append(node("Tile", ["x", "counts"], ["y"]))
    return make_model(nodes, {"x": ["h", "w"]}, weights=weights)


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
@pytest.mark.parametrize(
    ("scaling", "operands", "factors"),
    [("Mul", "fc", [2, 3]), ("Mul", "cf", [1.5, 0.75]), ("Div", "fc", [3, 0.5])],
)
def test_sizes_scaled_in_floats_decide_a_shape(rounding, scaling, operands, factors):
    steps = node(scaling, list(operands), ["a"]), node(rounding, ["a"], ["b"])
    model = tiled_by(*steps, cast("b", "counts", TensorProto.INT64), c=np.float32(factors))
    check(model, (3, 4), (7, 5), (8, 2))


def test_a_scale_that_floats_round_is_computed_as_the_model_runs():
    steps = node("Mul", ["f", "c"], ["a"]), cast("a", "counts", TensorProto.INT64)
    check(tiled_by(*steps, c=np.float32(0.7)), (10, 3), (2, 30))


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
def test_a_count_of_windows_in_floats_is_an_expression(rounding):
    steps = [node("Sub", ["f", "k"], ["a"]), node("Div", ["a", "stride"], ["b"])]
    steps += node("Add", ["k", "b"], ["c"]), node(rounding, ["c"], ["d"])
    weights = {"k": np.float32([4, 2.5]), "stride": np.float32([3, 5])}
    model = tiled_by(*steps, cast("d", "counts", TensorProto.INT64), **weights)
    assert not netkiln.read(model).measures
    check(model, *((h, h + 2) for h in range(1, 9)))


def test_one_pad_from_data_leaves_the_other_sizes_fixed():
    """PyTorch lists the pads by axis, and turns the list around."""
    nodes = [
        node("ArgMax", ["x"], ["i"], axis=1),
        node("Reshape", ["i", "one"], ["pad"]),
        node("Concat", ["one", "pad", "none"], ["listed"], axis=0),
        node("Reshape", ["listed", "square"], ["pairs"]),
        node("Slice", ["pairs", "last", "before", "zero", "last"], ["turned"]),
        node("Transpose", ["turned"], ["sides"]),
        node("Reshape", ["sides", "last"], ["pads"]),
        node("Pad", ["x", "pads"], ["y"]),
    ]
    weights = {"one": [1], "none": [0, 0], "square": [2, 2], "last": [-1], "before": [-9]}
    model = make_model(nodes, {"x": [1, "n"]}, weights=weights | {"zero": [0]})
    assert netkiln.read(model).outputs["y"].shape[0] == 1
    check(model, (1, 5), (1, 9))


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_sizes_that_are_made_of_sizes_many_times_over_stay_small(target):
    """Each step cuts at a limit of unknown sign, whose expression holds the size five times."""
    nodes, names = [], ["x", *(f"x{i}" for i in range(8)), "y"]
    for x, y in pairwise(names):
        nodes += node("Shape", [x], [f"{x}.n"]), node("Sub", [f"{x}.n", "three"], [f"{x}.end"])
        nodes.append(node("Slice", [x, "zero", f"{x}.end"], [y]))
    model = make_model(nodes, {"x": ["n"]}, weights={"three": [3], "zero": [0]})
    assert len(str(netkiln.read(model).outputs["y"].shape)) < 2000
    check(model, (40,), (26,), (100,), target=target)


def test_sizes_are_picked_in_floats():
    steps = node("Gather", ["f", "i"], ["a"]), cast("a", "b", TensorProto.INT32)
    check(tiled_by(*steps, cast("b", "counts", TensorProto.INT64), i=[1, 0]), (3, 4), (1, 2))


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize("division", [{"op_type": "Div"}, {"op_type": "Mod", "fmod": 1}])
def test_a_size_that_may_be_negative_divides_toward_zero(division, target):
    steps = node("Sub", ["s", "six"], ["a"]), node(inputs=["a", "d"], outputs=["b"], **division)
    model = tiled_by(*steps, node("Add", ["b", "six"], ["counts"]), six=6, d=4)
    check(model, (1, 3), (6, 11), target=target)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_one_column_of_an_open_axis_broadcasts(target):
    nodes = [
        node("Slice", ["x", "one", "two", "one"], ["column"]),
        node("Mul", ["x", "column"], ["y"]),
        node("Shape", ["x"], ["s"]),
        node("Expand", ["column", "s"], ["z"]),
    ]
    model = make_model(nodes, {"x": ["b", "n"]}, "yz", {"one": [1], "two": [2]})
    check(model, (3, 2), (1, 5), target=target)
