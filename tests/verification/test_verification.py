import numpy as np
import onnx.parser
import onnxruntime
import pytest

import netkiln
from netkiln import ops, passes
from netkiln.driver import targets
from netkiln.verification import samples, tolerances
from tests.example import MODEL, pictures
from tests.onnx_models import make_model, normal
from tests.targets.cuda.conftest import emulation, gpu  # noqa: F401


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> model {text}')


CHAIN = parse("""(float[n, 5] x) => (float[n, 5] out) {
    sine = Sin(x)
    shifted = Sub(sine, x)
    out = Tanh(shifted)
}""")


def swap_subtraction(graph):
    """A rewrite with a bug in it."""
    new = {}
    for node in graph.nodes:
        operands = [new[x] for x in node.inputs]
        new[node] = node.with_inputs(operands[::-1] if isinstance(node.op, ops.Map) else operands)
    return graph.mapped(new)


@pytest.mark.parametrize("feed", [None, {"image": pictures(3)}])
def test_a_sound_compilation_has_a_good_row_for_each_stage(feed):
    result = netkiln.verify(MODEL, "cpu", feed, threads=1)
    assert result.ok and result.first_difference is None
    assert [row.stage for row in result.rows] == [*passes.STAGES, "lower", "cpu"]


def test_a_wrong_stage_is_named_with_its_first_wrong_tensor(empty_cache, monkeypatch):
    monkeypatch.setitem(passes.STAGES, "buggy", swap_subtraction)
    result = netkiln.verify(CHAIN, "reference")
    first = result.first_difference
    assert not result.ok
    assert (first.stage, first.tensor) == ("buggy", "shifted") and "Sub" in first.node
    assert [row.stage for row in result.rows if not row.ok] == ["buggy"]


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_wrong_lowering_is_named_with_its_first_wrong_tensor(
    target, empty_cache, monkeypatch, request
):
    if target == "cuda":
        request.getfixturevalue("gpu")
    module = targets.find(target)
    sound = module.lower
    monkeypatch.setattr(module, "lower", lambda g, options: swap_subtraction(sound(g, options)))
    result = netkiln.verify(CHAIN, target)
    assert [row.stage for row in result.rows if not row.ok] == ["lower", target]
    assert result.first_difference.tensor == "shifted"


def test_weights_that_the_lowering_packs_wrongly_are_found_there(empty_cache, monkeypatch):
    def with_weights_reversed(graph, options):
        graph, new = sound(graph, options), {}
        for node in graph.nodes:
            new[node] = node.with_inputs(new[x] for x in node.inputs)
            if isinstance(node.op, ops.Constant):
                new[node] = ops.Constant(np.flip(node.op.value, -2).copy())()
        return graph.mapped(new)

    cpu = targets.find("cpu")
    sound = cpu.lower
    monkeypatch.setattr(cpu, "lower", with_weights_reversed)
    nodes = [onnx.helper.make_node("MatMul", ["x", "w"], ["y"])]
    model = make_model(nodes, {"x": [9, 37]}, weights={"w": normal(37, 21)})
    first = netkiln.verify(model, "cpu").first_difference
    assert (first.stage, first.tensor) == ("lower", "y") and "MatMul" in first.node


def test_a_wrong_target_is_named_with_its_first_wrong_tensor(empty_cache, monkeypatch):
    cpu = targets.find("cpu")
    sound = cpu.compile
    monkeypatch.setattr(cpu, "compile", lambda g, options: sound(swap_subtraction(g), options))
    first = netkiln.verify(CHAIN, "cpu").first_difference
    assert (first.stage, first.tensor) == ("cpu", "shifted")


@pytest.mark.parametrize(
    ("actual", "expected", "ok"),
    [
        ([100.0, 0.009], [100.0, 0.0], True),
        ([100.0, 0.011], [100.0, 0.0], False),
        ([-1e9, 1.00019, 1.0], [-1e9, 1.0, 1.0], True),
        ([-1e9, 1.00021, 1.0], [-1e9, 1.0, 1.0], False),
        ([-1.00009e9, 1.0, 1.0], [-1e9, 1.0, 1.0], True),
        ([0.0, 0.0, 0.0, 2.0003], [0.0, 0.0, 0.0, 2.0], True),
        ([3e38], [np.inf], False),
        ([np.nan, np.inf, 1.00001], [np.nan, np.inf, 1.0], True),
        ([np.inf, 2.0], [np.inf, 1.0], False),
        ([np.inf, 1.0], [-np.inf, 1.0], False),
        ([np.nan, 1.0], [1.0, 1.0], False),
        ([1.0, 1.0], [np.nan, 1.0], False),
        ([1e-9], [0.0], False),
        ([2**60 + 1], [2**60], False),
        ([True], [False], False),
        ([[1.0]], [1.0], False),
        ([1], [1.0], False),
        ([], [], True),
        (1.0, 2.0, False),
    ],
)
def test_the_contract(actual, expected, ok):
    assert tolerances.compare(np.array(actual), np.array(expected), 1e-4).ok == ok


@pytest.mark.parametrize(
    "text",
    [
        "(int64[b, s] ids, float[11, 3] rows) => (float[b, s, 3] y) { y = Gather(rows, ids) }",
        "(float[1, 1, h, w] x, float[1, 1, 40, 9] k) => (float[1, 1, ?, ?] y) { y = Conv(x, k) }",
        "(float[n, k] a, float[37, 2] b) => (float[n, 2] y) { y = MatMul(a, b) }",
        "(float[n] x) => (float[?, 6] y) <int64[2] s = {-1, 6}> { y = Reshape(x, s) }",
        "(float[50] x) => (float[50] y) { y = Log(x) }",
    ],
)
def test_a_made_up_sample_is_valid_varied_and_finite(text):
    model = parse(text)
    sample = samples.take(netkiln.read(model))
    [expected] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, sample.feed)
    assert expected.size and np.isfinite(expected).all()
    assert all(np.unique(x).size > 1 for x in sample.feed.values())
    np.testing.assert_allclose(sample.outputs["y"], expected, atol=1e-4)
