"""Loops, branches and measured sizes, built by hand and checked against NumPy."""

import pickle

import numpy as np
import pytest

import netkiln
from netkiln import ops
from netkiln.frontends.layers import control, recurrent
from netkiln.ir import Graph, Measure
from netkiln.ops import build
from tests.onnx_models import assert_close, normal

TARGETS = ["reference", "cpu"]
W, R = normal(5, 7), normal(7, 7) / 3


def simple_rnn():
    x = build.placeholder("x", np.float32, ("time", "batch", 5))
    start = build.broadcast(build.constant(0, np.float32), (x.shape[1], 7))
    cell = recurrent.simple_cell(build.constant(R))
    y, (last,) = recurrent.scan(cell, recurrent.project(x, build.constant(W)), [start], True)
    return Graph({"x": x}, {"y": y, "last": last})


@pytest.mark.parametrize("target", TARGETS)
def test_a_recurrent_layer_takes_any_number_of_steps(target):
    program = netkiln.compile(pickle.loads(pickle.dumps(simple_rnn())), target)
    for steps in (1, 2, 5):
        x, h, rows = normal(steps, 3, 5), np.zeros((3, 7), np.float32), []
        for row in x[::-1]:
            rows.insert(0, h := np.tanh(row @ W + h @ R))
        assert_close(program.run({"x": x}), {"y": np.stack(rows), "last": h})


def test_the_input_projection_stands_outside_the_loop():
    graphs = list(simple_rnn().nested())
    assert [sum(isinstance(n.op, ops.MatMul) for n in g.nodes) for g in graphs] == [1, 1]


def test_pinning_sizes_reaches_into_a_loop():
    x = normal(4, 2, 5)
    pinned = netkiln.compile(simple_rnn(), "reference", shapes={"x": x.shape})
    assert_close(pinned.run({"x": x}), netkiln.compile(simple_rnn(), "reference").run({"x": x}))


@pytest.mark.parametrize("target", TARGETS)
def test_only_the_branch_taken_runs_and_must_suit_the_sizes(target):
    x, test = build.placeholder("x", np.float32, ("n",)), build.placeholder("test", bool, ())
    third, first = (control.Block([build.narrow(x, 0, at, 1)]) for at in (2, 0))
    (y,) = control.branch(test, third, first, {x})
    program = netkiln.compile(Graph({"x": x, "test": test}, {"y": y}), target)
    assert program(np.float32([4, 5, 6]), True) == 6
    assert program(np.float32([4]), False) == 4
    with pytest.raises(netkiln.Error, match="must lie inside"):
        program(np.float32([4]), True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_size_without_a_bound_may_be_any_that_the_data_gives(target):
    x = build.placeholder("x", np.int64, (2,))
    count = Measure("count", build.reshape(build.reduce("add", x, [0]), ()))
    rows = build.broadcast(build.reshape(x, (2, 1)), (2, count.size))
    y = build.concat([build.reshape(build.mul(x, x), (2, 1)), rows], 1)
    program = netkiln.compile(Graph({"x": x}, {"y": y}, measures=[count]), target)
    for a, b in ((1, 2), (0, 0), (300, 5), (2, 2)):
        expected = [[a * a] + [a] * (a + b), [b * b] + [b] * (a + b)]
        assert program(np.array([a, b])).tolist() == expected
    with pytest.raises(netkiln.Error, match="out of range"):
        program(np.array([-3, 1]))
