"""Margins for ill-conditioned models: wide enough for any honest engine, and no wider."""

import numpy as np
import pytest

import netkiln
from netkiln import reference
from netkiln.verification import conditioning, tolerances
from tests.onnx_models import make_model, node, normal, one_operator, run_onnxruntime
from tests.verification.test_vectors import change_weight, verdicts
from tests.verification.test_verification import parse


def cancelling():
    """`near` is the difference of two products that agree to five digits, and `far` is one."""
    weights = {"a": normal(64, 9), "bias": np.full(9, 0.375, np.float32)}
    weights["b"] = weights["a"] * (1 + np.float32(1e-5) * normal(64, 9, seed=1))
    nodes = [node("MatMul", ["x", name], [f"x{name}"]) for name in "ab"]
    nodes += node("Sub", ["xa", "xb"], ["near"]), node("Add", ["xa", "bias"], ["far"])
    return make_model(nodes, {"x": [30, 64]}, ["near", "far"], weights)


def test_another_engine_is_within_the_margins_and_a_small_fault_is_not():
    graph, feed = netkiln.read(cancelling()), {"x": normal(30, 64)}
    exact, theirs = reference.run(graph, feed), run_onnxruntime(cancelling(), feed)
    margins = conditioning.margins(graph, feed)
    assert not tolerances.compare(theirs["near"], exact["near"], 1e-4).ok
    assert tolerances.compare(theirs["near"], exact["near"], 1e-4, margins["near"]).ok
    assert not tolerances.compare(exact["far"] * 1.0003, exact["far"], 1e-4, margins["far"]).ok


def test_both_checks_say_so_and_still_notice_a_fault(tmp_path):
    result = netkiln.verify(cancelling(), threads=1)
    assert result.ok and result.rows[-1].ill_conditioned and result.rows[-1].error > 1e-4
    netkiln.compile(cancelling(), threads=1).save(tmp_path)
    made, verified, printed = verdicts(tmp_path)
    assert made and verified and printed.count("ill-conditioned") == 1
    assert "ill-conditioned" in (tmp_path / "report.html").read_text()
    change_weight(tmp_path, 0.375, 0.385)
    assert verdicts(tmp_path)[:2] == (False, False)


@pytest.mark.parametrize(
    ("steps", "x"),
    [
        ("a = Neg(x) b = Add(a, one) c = Add(b, tiny) y = Log(c)", [1, 0.3, 0.7]),
        ("a = Sub(x, offset) y = Mul(a, three)", [1013.251, 1013.2, 1013.3]),
        ("a = Add(x, one) b = Div(a, three) y = Floor(b)", [2, 0.1, 5]),
    ],
)
def test_exact_cancellations_and_steps_get_no_margin(steps, x):
    constants = "float one = {1}, float three = {3}, float tiny = {1e-8}, float offset = {1013.25}"
    graph = netkiln.read(parse(f"(float[3] x) => (float[3] y) <{constants}> {{ {steps} }}"))
    feed = {"x": np.float32(x)}
    allowance = tolerances.allowance(reference.run(graph, feed)["y"], 1e-4)
    assert (conditioning.margins(graph, feed)["y"] <= allowance).all()


def test_only_a_build_that_used_a_lower_precision_gets_its_tolerance():
    model = one_operator("MatMul", normal(64, 64), normal(64, 64, seed=1))
    report = netkiln.compile(model, precision="bf16", isa="generic").report
    assert (report["precision"], report["tolerance"]) == ("f32", 1e-4)
    assert netkiln.compile(model, "cuda", precision="tf32").report["tolerance"] == 2e-2
    no_product = one_operator("Exp", normal(3))
    assert netkiln.compile(no_product, "cuda", precision="tf32").report["tolerance"] == 1e-4


@pytest.mark.peer
def test_a_piper_voice_passes_both_checks(tmp_path):
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, phonemes = hf_hub_download("rhasspy/piper-voices", voice), np.arange(3, 120, 4)[None]
    feed = {"input": phonemes, "input_lengths": [30], "scales": [0.667, 1, 0.8], "netkiln_seed": 1}
    result = netkiln.verify(path, "cpu", feed, threads=1)
    assert result.ok and result.rows[-1].ill_conditioned, result.first_difference
    netkiln.compile(path, threads=1).save(tmp_path, feed)
    assert verdicts(tmp_path)[:2] == (True, True)
