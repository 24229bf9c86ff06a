"""Each operator's type rule holds for what its NumPy meaning computes."""

import random

import numpy as np
import pytest

from netkiln import ops, reference
from netkiln.ir import Graph, Range, TensorType
from netkiln.ir.errors import ModelError
from netkiln.ops import build
from netkiln.ops.elementwise import FUNCTIONS

SHAPE = (2, 5, 3)
WINDOWS = [ops.Window((3,), (2,), (1,), (1,), (2,)), ops.Window((2,), (1,), (7,), (1,), (3,))]


def draw_input(rng, name, dtype):
    """An input with a narrow range, and values that crowd at its ends."""
    limits = np.iinfo(dtype)
    reach = rng.choice([3, 12, limits.max])
    low, high = sorted(rng.randint(max(limits.min, -reach), reach) for _ in range(2))
    bipolar = limits.min < 0 and rng.random() < 0.15
    pool = [-1, 1] if bipolar else [low, high, rng.randint(low, high)]
    values = Range(-1, 1, True) if bipolar else Range(low, high)
    node = ops.Input(name, TensorType(dtype, SHAPE, values))()
    return node, np.array(rng.choices(pool, k=30), dtype).reshape(SHAPE)


def results(a, b, weights):
    for name, function in FUNCTIONS.items():
        if function.domain != "float" and function.arity < 3:
            yield ops.Map(name)(*(a, b)[: function.arity])
    yield build.where(build.apply("lt", a, b), a, b)
    yield from (ops.Cast(np.dtype(dtype))(a) for dtype in (np.int8, np.uint8, np.int64))
    for combine in ("add", "mul", "min", "max"):
        yield ops.Reduce(combine, (1, 2))(a)
        yield ops.Cumulative(combine, 1)(a)
        yield ops.Scatter(0, combine)(a, b, build.constant([1, 1]))
    for window in WINDOWS:
        yield from (ops.Pool(combine, window)(a) for combine in ("add", "min", "max"))
        yield ops.Conv(window)(a, build.constant(weights.reshape(-1, 3, 2)[: window.size[0]]))
    yield ops.MatMul()(a, build.transpose(b, (0, 2, 1)))
    yield ops.MatMul()(a, build.constant(weights.swapaxes(1, 2)))
    yield build.pad(a, (0, 1, 0), (2, 0, 0), 7)
    yield build.concat([a, build.flip(b, 1)], 2)
    yield ops.Gather(1)(a, ops.TopK(2, 1)(b))
    yield ops.ArgReduce("max", 1)(a)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_values_lie_in_the_inferred_range(dtype):
    for seed in range(40):
        rng = random.Random(seed)
        (a, x), (b, y) = draw_input(rng, "a", dtype), draw_input(rng, "b", dtype)
        graph = Graph({"a": a, "b": b}, {str(i): n for i, n in enumerate(results(a, b, y))})
        for node, value in reference.trace(graph, {"a": x, "b": y}):
            assert (value.dtype, value.shape) == (node.dtype, node.shape), node.op
            if node.type.range is not None:
                assert Range.of_values(value).within(node.range), (seed, node.op, node.inputs)
                assert not node.range.bipolar or value.all(), (seed, node.op, node.inputs)


@pytest.mark.parametrize(
    ("values", "bits"),
    [
        (Range(-1, 1, bipolar=True), 1),
        (Range(-1, 1), 2),
        (Range(0, 0), 1),
        (Range(0, 255), 8),
        (Range(0, 256), 9),
        (Range(-128, 127), 8),
        (Range(-128, 128), 9),
        (Range(-129, -3), 9),
    ],
)
def test_bit_widths_are_the_least_that_fit(values, bits):
    assert values.bits == bits


def test_an_accumulator_s_range_is_exact_for_constant_weights():
    x = ops.Input("x", TensorType(np.uint8, (1, 3), Range(0, 3)))()
    y = ops.MatMul()(x, build.constant([[1, -2], [-1, -2], [2, 1]], np.int8))
    assert y.type == TensorType(np.int32, (1, 2), Range(-12, 9))


def test_floats_saturate_into_integers():
    values = np.float32([np.nan, np.inf, -np.inf, 2.9, -2.9, 3e9])
    result = ops.Cast(np.dtype(np.int32)).evaluate(values)
    assert result.tolist() == [0, 2**31 - 1, -(2**31), 2, -2, 2**31 - 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: build.add(x, build.cast(x, np.int32)), "types must match"),
        (lambda x: build.reshape(x, (7,)), "keep the number of elements"),
        (lambda x: ops.MatMul()(x, x), "inner sizes must agree"),
        (lambda x: build.narrow(x, 1, 2, 2), "inside its input"),
        (lambda x: build.transpose(x, (0, 0)), "not an order"),
        (lambda x: ops.Gather(0)(x, x), "indices must be integers"),
        (lambda x: ops.TopK(4, 1)(x), "k must fit"),
    ],
)
def test_operands_that_cannot_fit_are_refused(make, message):
    with pytest.raises(ModelError, match=message):
        make(build.placeholder("x", np.float32, (2, 3)))


def test_numbers_beside_a_condition_do_not_take_its_type():
    x = build.constant(np.float32([-1, 2]))
    negative = build.apply("lt", x, 0)
    assert build.where(negative, 0.5, x).dtype == np.float32
    with pytest.raises(AssertionError, match="needs a node"):
        build.where(negative, 0.1, 1.0)
