"""What exporters do: odd orders, functions, and arithmetic on shapes."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

from netkiln import reference
from netkiln.frontends import read
from netkiln.frontends.onnx.registry import Operator
from netkiln.ir import Graph, Source, dims
from netkiln.ir.errors import InputError, ModelError, UnsupportedError
from netkiln.ops import MatMul, Reshape, build
from tests.onnx_models import assert_close, make_model, node, normal, one_operator, run_onnxruntime


def check(model, *feeds):
    graph = read(model)
    for feed in feeds:
        assert_close(reference.run(graph, feed), run_onnxruntime(model, feed))
    return graph


def test_a_file_in_onnx_runtimes_blocked_layout_says_how_to_save_it_again():
    model = one_operator("ReorderOutput", [1, 8, 2, 2], domain="com.microsoft.nchwc")
    with pytest.raises(UnsupportedError, match=r"(?s)ReorderOutput.*ORT_ENABLE_EXTENDED"):
        read(model)


def test_order_listed_initialisers_empty_names_and_scalars():
    nodes = [
        node("Clip", ["t", "", "top"], ["y"]),
        node("Mul", ["x", "w"], ["t"]),
        node("Constant", [], ["top"], value_float=0.25),
    ]
    model = make_model(nodes, {"x": [3, 5], "w": [5]}, ["y", "w", "x"], {"w": normal(5)})
    assert list(check(model, {"x": normal(3, 5)}).inputs) == ["x"]


def test_declared_shapes_of_results_are_ignored():
    model = one_operator("Relu", [3, 5])
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [7]))
    assert read(model).outputs["y"].shape == (3, 5)


def test_a_long_chain_needs_no_recursion():
    nodes = [node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in reversed(range(3001))]
    graph = read(make_model(nodes, {"t0": [3]}, ["t3001"]))
    assert_close(reference.run(graph, {"t0": normal(3)})["t3001"], -normal(3))


def function(name, inputs, nodes, **options):
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["out"], nodes, opsets, **options)


def referring(inner, name, outer):
    inner.attribute.add(name=name, ref_attr_name=outer, type=AttributeProto.FLOAT)
    return inner


def test_local_functions_nest_with_defaults_and_optional_inputs():
    leak = [referring(node("LeakyRelu", ["a"], ["t"]), "alpha", "slope")]
    leak.append(node("Clip", ["t", "low"], ["out"]))
    twice = [
        referring(node("Leak", ["a"], ["t"], domain="local"), "slope", "first"),
        node("Leak", ["t", "low"], ["out"], domain="local"),
    ]
    functions = [
        function(
            "Leak", ["a", "low"], leak, attribute_protos=[helper.make_attribute("slope", 0.5)]
        ),
        function("Twice", ["a", "low"], twice, attributes=["first"]),
    ]
    call = node("Twice", ["x", "floor"], ["y"], name="call", domain="local", first=0.3)
    model = make_model([call], {"x": [7, 5]}, ["y"], {"floor": np.float32(-0.2)}, 20, functions)
    graph = check(model, {"x": normal(7, 5)})
    assert {source for n in graph.nodes for source in n.sources} == {Source("call", "Twice")}


@pytest.mark.parametrize(
    ("inner", "error", "message"),
    [("F", ModelError, "'F' calls itself"), ("G", UnsupportedError, r"local\.G, at y \(F\)")],
)
def test_a_function_that_cannot_be_expanded_is_named(inner, error, message):
    body = function("F", ["a"], [node(inner, ["a"], ["out"], domain="local")])
    with pytest.raises(error, match=message):
        read(make_model([node("F", ["x"], ["y"], domain="local")], {"x": [3]}, functions=[body]))


def test_the_standard_s_definition_serves_an_operator_without_a_function():
    check(one_operator("Shrink", ["n", 5], bias=0.25), {"x": normal(3, 5)})


def test_sources_carry_the_module_path():
    model = one_operator("Relu", [3], name="node_7")
    scopes = ": my.Net/layer1: torch.nn.Sequential/layer1.0.act: torch.nn.ReLU/relu: aten.relu"
    model.graph.node[0].metadata_props.add(key="namespace", value=scopes)
    assert read(model).outputs["y"].sources == (Source("node_7", "Relu", "layer1.0.act"),)


def with_sizes(nodes, outputs=("y",), **weights):
    """A model of "x", `[batch, length, 6]`, whose sizes are at hand as scalars and vectors."""
    numbers = {f"s{i}": np.int64(i) for i in (-1, 0, 1, 2)}
    numbers |= {f"v{i}": np.int64([i]) for i in (-1, 0, 1, 2)}
    prelude = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "s0"], ["batch"]),
        node("Gather", ["shape", "s1"], ["length"]),
        node("Unsqueeze", ["batch", "v0"], ["batches"]),
        node("Unsqueeze", ["length", "v0"], ["lengths"]),
    ]
    return make_model(prelude + nodes, {"x": ["batch", "length", 6]}, outputs, numbers | weights)


FEEDS = [{"x": normal(*shape, 6)} for shape in [(1, 1), (2, 5), (3, 8)]]


def test_shape_arithmetic_becomes_expressions():
    nodes = [
        node("Mul", ["batches", "lengths"], ["rows"]),
        node("Concat", ["rows", "v2", "v-1"], ["to"], axis=0),
        node("Reshape", ["x", "to"], ["y"]),
    ]
    graph = check(with_sizes(nodes), *FEEDS)
    assert graph.nodes[-1].op == Reshape((dims.size("batch") * dims.size("length"), 2, 3))
    assert (len(graph.nodes), graph.conditions) == (2, ())


def test_causal_attention_takes_any_batch_and_length():
    nodes = [
        node("Range", ["s0", "length", "s1"], ["columns"]),
        node("Unsqueeze", ["columns", "v1"], ["rows"]),
        node("LessOrEqual", ["columns", "rows"], ["triangle"]),
        node("Concat", ["batches", "v-1", "lengths"], ["wanted"], axis=0),
        node("Equal", ["wanted", "s-1"], ["kept"]),
        node("Where", ["kept", "s1", "wanted"], ["to"]),
        node("Expand", ["triangle", "to"], ["mask"]),
        node("Transpose", ["x"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["x", "keys"], ["scores"]),
        node("Where", ["mask", "scores", "never"], ["masked"]),
        node("Softmax", ["masked"], ["weights"]),
        node("MatMul", ["weights", "x"], ["y"]),
    ]
    graph = check(with_sizes(nodes, never=np.float32(-np.inf)), *FEEDS)
    assert graph.conditions == ()
    assert sum(isinstance(n.op, MatMul) for n in graph.nodes) == 2


def test_a_position_table_bounds_the_length():
    nodes = [node("Slice", ["table", "v0", "lengths"], ["p"]), node("Add", ["x", "p"], ["y"])]
    graph = check(with_sizes(nodes, table=normal(8, 6)), *FEEDS)
    with pytest.raises(InputError, match=r"y \(Add\).*length = 9"):
        reference.run(graph, {"x": normal(1, 9, 6)})


@pytest.mark.parametrize("table", [normal(9), np.arange(9) ** 2], ids=["float", "integer"])
def test_a_constant_is_picked_from_by_an_open_size(table):
    nodes = [node("Min", ["length", "s2"], ["i"]), node("Gather", ["table", "i"], ["y"])]
    check(with_sizes(nodes, table=table), *FEEDS)


def test_sizes_serve_as_numbers():
    nodes = [
        node("Cast", ["length"], ["count"], to=1),
        node("Range", ["zero", "count", "one"], ["ramp"]),
        node("Div", ["ramp", "count"], ["y"]),
        node("Neg", ["lengths"], ["back"]),
        node("Slice", ["x", "back", "v-1", "v2"], ["tail"]),
    ]
    weights = {"zero": np.float32(0), "one": np.float32(1)}
    check(with_sizes(nodes, ["y", "tail", "shape"], **weights), *FEEDS)


def test_an_operator_may_name_inputs_before_any_number_of_others():
    scaled_sum = Operator(lambda gain, *terms: build.mul(gain, build.add(*terms)))
    given = [build.constant(np.float32(x)) for x in (2, 3, 4)]
    [total] = scaled_sum(given, {})
    assert reference.run(Graph({}, {"total": total}), {})["total"] == 14
