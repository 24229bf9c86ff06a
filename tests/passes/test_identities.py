import numpy as np
import pytest

from netkiln import passes, reference
from netkiln.ir.errors import InputError
from netkiln.ops import (
    Broadcast,
    Cast,
    Concat,
    Gather,
    Pad,
    Pool,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    Window,
    build,
)
from tests.passes.checks import conv, feed_for, graph_of, optimized, tensor, weights, work

X = tensor(3, 1, 11)
OPEN = tensor(3, "n")


def gather(x, axis, indices):
    return Gather(axis)(x, build.constant(indices))


@pytest.mark.parametrize(
    "y",
    [
        Reshape(X.shape)(X),
        Broadcast(X.shape)(X),
        Transpose((0, 1, 2))(X),
        Slice((0, 0, 0), (1, 1, 1), X.shape)(X),
        Cast(X.dtype)(X),
        Pad((0, 0, 0), (0, 0, 0))(X, build.like(1, X)),
        Concat(1)(X),
        Reduce("max", (1,))(X),
        build.mul(np.ones(11), X),
        build.add(X, -0.0),
        build.sub(X, 0),
        build.div(X, 1),
        build.flip(build.flip(X, 2), 2),
        Reshape(X.shape)(Reshape((33,))(X)),
        Transpose((2, 0, 1))(Transpose((1, 2, 0))(X)),
        Concat(2)(tensor(3, 1, 0, name="empty"), X),
        gather(X, 0, [0, 1, -1]),
    ],
)
def test_a_step_that_does_nothing_goes(y):
    assert work(optimized(y)) == []


@pytest.mark.parametrize(
    ("y", "left"),
    [
        (Reshape((11, 3))(Reshape((33,))(X)), ["Reshape"]),
        (Transpose((1, 0, 2))(Transpose((1, 2, 0))(X)), ["Transpose"]),
        (Transpose((1, 0, 2))(X), ["Reshape"]),
        (Broadcast((2, 3, 5, 11))(Broadcast((3, 5, 11))(X)), ["Broadcast"]),
        (build.narrow(build.narrow(X, 2, 10, 5, -2), 2, 1, 2, 3), ["Slice"]),
        (build.sub(X, weights(11)), ["add"]),
        (build.apply("pow", X, 2), ["mul"]),
        (build.add(Broadcast((3, 5, 11))(X), weights(5, 1)), ["add"]),
        (build.add(Broadcast((3, 5, 11))(X), 2), ["Broadcast", "add"]),
        (build.mul(X, np.ones((5, 1))), ["mul"]),
        (gather(X, 2, -2), ["Slice", "Reshape"]),
        (gather(X, 2, [9, 6, 3]), ["Slice"]),
        (gather(X, 2, [[1, 3], [5, 7]]), ["Slice", "Reshape"]),
        (gather(X, 2, [1, 2, 4]), ["Gather"]),
        (gather(X, 2, [4, 4]), ["Gather"]),
        (gather(OPEN, 1, [-3, -2]), ["Slice"]),
        (gather(OPEN, 1, [-1, 0]), ["Gather"]),
        (build.narrow(Concat(2)(weights(3, 1, 2), X), 2, 12, 4, -3), ["Slice"]),
        (build.narrow(Concat(2)(weights(3, 1, 2), X), 2, 1, 4), ["Concat", "Slice"]),
        (Concat(1)(X, Concat(1)(weights(3, 2, 11), X)), ["Concat"]),
        (Concat(0)(X, Concat(0)(X, X), Concat(0)(weights(2, 1, 11), X)), ["Concat"]),
    ],
)
def test_a_chain_becomes_its_simplest_form(y, left):
    assert work(optimized(y)) == left


def test_constants_move_to_the_right():
    assert optimized(build.maximum(0.5, X)).outputs["y0"].inputs[0] is X


def test_subtracting_the_least_integer_is_not_negated():
    x = tensor(9, dtype=np.int8)
    assert work(optimized(build.sub(x, -128))) == ["sub"]


def test_multiplying_by_zero_still_gives_nan():
    x = tensor(3)
    feed = {"x": np.array([np.inf, np.nan, 1], np.float32)}
    result = reference.run(optimized(build.mul(x, 0), feed=feed), feed)["y0"]
    np.testing.assert_array_equal(result, [np.nan, np.nan, 0])


def test_an_index_out_of_range_stays_an_error():
    graph = passes.optimize(graph_of(gather(X, 2, [11])))
    with pytest.raises(InputError, match="out of range"):
        reference.run(graph, feed_for(graph))


@pytest.mark.parametrize(
    ("kind", "fill", "channels", "merges"),
    [
        ("conv", 0, 0, True),
        ("conv", 1, 0, False),
        ("conv", 0, 1, False),
        ("add", 0, 0, True),
        ("max", -np.inf, 0, True),
        ("max", 0, 0, False),
    ],
)
def test_only_neutral_spatial_padding_joins_a_window(kind, fill, channels, merges):
    x = build.pad(tensor(2, 7, 5, 3), (0, 1, 0, channels), (0, 2, 1, 0), fill)
    window = Window((3, 3), (2, 1), (1, 1), (1, 0), (0, 1))
    y = conv(x, 5) if kind == "conv" else Pool(kind, window)(x)
    assert ("Pad" not in work(optimized(y))) == merges
