import json
import pickle
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import netkiln
from netkiln import ops
from netkiln.api.program import verify_build
from netkiln.driver import targets
from netkiln.driver.partition import partition
from netkiln.ir import Graph, Range, Source
from netkiln.ops import build
from tests.driver import toy_target

RNG = np.random.default_rng(0)
W1, W2, W3 = (RNG.integers(-9, 10, shape).astype(np.int8) for shape in [(7, 5), (5, 5), (5, 30)])
X = RNG.uniform(-60, 60, (6, 1, 7)).astype(np.float32)


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(targets.MODULES, "toy", toy_target.__name__)
    monkeypatch.setattr(targets, "HARDWARE", ("toy",))


def named(node, name, kind):
    return replace(node, name=name, sources=(Source(name, kind),))


def shifted(name, *terms):
    ones = np.ones((len(terms), 1), np.int64)
    constants = map(build.constant, (ones, np.zeros(1, np.int64), np.full(1, 4)))
    op = ops.Requantize(Range(-128, 127), np.dtype(np.int8), 0, "down")
    return named(op(*terms, *constants), name, "Relu")


def dense(name, x, weights):
    return named(ops.MatMul()(x, build.constant(weights)), name, "Gemm")


def network(batch="batch"):
    """Float ends, and in the middle an operator that the target lacks."""
    x = build.placeholder("x", np.float32, (batch, 7))
    q = named(build.cast(x, np.int8), "quantise", "Cast")
    a = shifted("a", dense("fc1", q, W1))
    b = named(build.apply("xor", a, 5), "odd", "BitwiseXor")
    c = shifted("c", dense("fc2", b, W2), build.cast(a, np.int32))
    y = named(build.mul(build.cast(dense("fc3", c, W3), np.float32), 0.5), "scale", "Mul")
    return Graph({"x": x}, {"y": y, "a": a, "again": a, "x_too": x})


def expected(x):
    def shift(total):
        return np.clip(total >> 4, -128, 127)

    a = shift(x.astype(np.int64) @ W1)
    y = shift((a ^ 5) @ W2 + a) @ W3 * 0.5
    return {"y": y, "a": a, "again": a, "x_too": x}


def assert_right(outputs, x):
    assert list(outputs) == ["y", "a", "again", "x_too"]
    for name, y in expected(x).items():
        np.testing.assert_array_equal(outputs[name], y)


def test_host_and_hardware_take_turns_behind_one_program():
    program = netkiln.compile(network(), "toy")
    assert program.inputs["x"].shape == (1, 7)
    assert program.report["host_nodes"] == ["quantise", "odd", "scale"]
    assert program.report["host_reasons"]["odd"] == (
        "odd (BitwiseXor) cannot go to the toy target: it has no unit for that."
    )
    assert program.report["predicted"] == {"cycles": 200}
    assert "measured" not in program.report
    outputs = program.run({"x": X[0]})
    assert_right(outputs, X[0])
    assert not np.shares_memory(outputs["a"], outputs["again"])
    assert not np.shares_memory(outputs["x_too"], X)


def test_samples_reach_each_core_together():
    program = netkiln.compile(network(), "toy")
    assert_right(program.run_many({"x": X}), X)
    assert program.report["measured"] == {"cycles": 202, "frames": [6, 6]}
    assert program.run_many({"x": X[:0]})["y"].shape == (0, 1, 30)
    with pytest.raises(netkiln.Error, match=r"has shape \[7\], but the model takes \[1, 7\]"):
        program.run_many({"x": X[0]})


def test_a_narrow_tensor_crosses_the_host_rather_than_its_widened_copy():
    second = partition(network(1), "toy").cores[1]
    assert {name: x.dtype for name, x in second.inputs.items()} == {"odd": np.int8, "a": np.int8}


def test_a_target_with_one_design_keeps_the_heaviest_segment(monkeypatch):
    monkeypatch.delattr(toy_target, "split")
    parts = partition(network(1), "toy")
    assert [segment.on_host for segment in parts.segments] == [True, False, True]
    assert list(parts.reasons) == ["quantise", "fc1", "a", "odd", "scale"]
    assert "odd (BitwiseXor) on the host parts it from" in parts.reasons["fc1"]


def test_what_the_target_declines_in_context_goes_to_the_host():
    x = build.placeholder("x", np.int8, (1, 7))
    wide = named(build.cast(shifted("a", dense("fc1", x, W1)), np.int32), "widen", "Cast")
    parts = partition(Graph({"x": x}, {"y": wide}), "toy")
    assert list(parts.cores[0].outputs) == ["a"]
    assert parts.reasons["widen"].endswith("a widened tensor cannot leave.")


def test_a_transpose_counts_as_a_host_node_only_between_layers():
    x = build.placeholder("x", np.int8, (7, 5))
    a = shifted("a", dense("fc1", named(build.transpose(x, (1, 0)), "entry", "Transpose"), W1))
    y = dense("fc2", named(build.transpose(a, (1, 0)), "middle", "Transpose"), W2)
    graph = Graph({"x": x}, {"y": named(build.transpose(y, (1, 0)), "exit", "Transpose")})
    assert list(partition(graph, "toy").reasons) == ["middle"]


def test_a_float_model_is_refused_with_the_way_forward():
    x = build.placeholder("x", np.float32, (1, 7))
    y = dense("fc2", named(build.apply("tanh", x), "act1", "Tanh"), W1.astype(np.float32))
    with pytest.raises(netkiln.Error) as caught:
        netkiln.compile(Graph({"x": x}, {"y": y}), "toy")
    assert str(caught.value).splitlines()[1] == (
        "fc2 (Gemm) cannot go to the toy target: its input is float32, because nothing quantises "
        "the output of act1. Add a quantiser there, or run `netkiln quantize` first."
    )


def test_only_the_batch_size_may_be_open():
    x = build.placeholder("x", np.int8, (1, "length", 7))
    with pytest.raises(netkiln.Error, match=r"needs fixed sizes.*'x'.*--shape"):
        netkiln.compile(Graph({"x": x}, {"y": dense("fc", x, W1)}), "toy")


def test_a_saved_build_checks_loads_and_pickles(tmp_path):
    netkiln.compile(network(), "toy").save(tmp_path / "b", {"x": X[1]})
    stored = json.loads((tmp_path / "b/check/toy.json").read_text())
    assert stored["a"][0] == expected(X[1])["a"].tolist()
    loaded = pickle.loads(pickle.dumps(netkiln.load(tmp_path / "b")))
    assert_right(loaded.run({"x": X[2]}), X[2])
    assert verify_build(loaded).ok
    assert netkiln.load(tmp_path / "b/host/0")(X[0]).dtype == np.int8
    made = subprocess.run(["make", "-sC", tmp_path / "b", "check"], capture_output=True, text=True)
    assert made.returncode == 0, made.stderr
    assert sum(line.startswith("ok ") for line in made.stdout.splitlines()) == 3


def test_verify_runs_each_unit_alone():
    rows = netkiln.verify(network(), "toy").rows
    assert [row.stage for row in rows[-3:]] == ["unit a", "unit c", "toy"]
    assert all(row.ok for row in rows)
    wrong = netkiln.verify(network(), "toy", fault="c").first_difference
    assert (wrong.stage, wrong.node) == ("unit c", "c (Relu)")
    slow = netkiln.verify(network(), "toy", fault="slow").first_difference
    assert slow.detail == "takes 103 cycles, but 100 were predicted"
