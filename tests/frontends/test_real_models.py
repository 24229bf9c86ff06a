"""Files that other people exported, compiled with their sizes open, against ONNX Runtime."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import netkiln
from benchmarks.models import CASES, SUITES, model_path, tokens
from tests.onnx_models import assert_close, normal, run_onnxruntime

STATELESS = [
    "basic_pitch",
    "kws_int8_qdq",
    "kws_int8_qoperator",
    "mnist_conv",
    "mnist_mlp_sparse80",
    "resnet8_fp16",
    "super_resolution",
    "ultraface",
    "vww_mobilenet",
]
OTHER_SHAPES = {"resnet-50": (2, 3, 97, 130), "distilgpt2": (3, 9), "minilm": (2, 24)}


@pytest.mark.parametrize("name", STATELESS)
def test_shared_models(name, shared):
    path, case = shared / "models" / "onnx" / f"{name}.onnx", CASES[name]
    feed = case.feed()
    assert_close(netkiln.compile(path).run(feed), run_onnxruntime(path, feed), case.tolerance)


def assert_close_with_state(path, frames, state_name, state):
    """Each engine carries its own state, which is its last output."""
    program, session = netkiln.compile(path), onnxruntime.InferenceSession(path)
    ours, theirs = [[state]], [[state]]
    for frame in frames:
        ours.append(list(program.run(frame | {state_name: ours[-1][-1]}).values()))
        theirs.append(session.run(None, frame | {state_name: theirs[-1][-1]}))
    for number in range(2):
        assert_close(*(np.stack([step[number] for step in run[1:]]) for run in (ours, theirs)))


@pytest.mark.parametrize(("rate", "batch", "samples"), [(16000, 1, 576), (8000, 3, 288)])
def test_silero_vad_carries_its_state(rate, batch, samples, shared):
    sound = normal(100, batch, samples) * np.float32(np.sin(np.arange(100) / 7)[:, None, None] / 4)
    frames = [{"input": frame, "sr": np.array(rate)} for frame in sound]
    state = np.zeros((2, batch, 128), np.float32)
    assert_close_with_state(shared / "models/onnx/silero_vad.onnx", frames, "state", state)


def test_dtln_carries_its_state(shared):
    frames = [{"input_2": spectrum} for spectrum in abs(normal(100, 1, 1, 257))]
    state = np.zeros((1, 2, 128, 2), np.float32)
    assert_close_with_state(shared / "models/onnx/dtln.onnx", frames, "input_3", state)


@pytest.mark.peer
@pytest.mark.parametrize("name", [x for x in SUITES["exports"] if x != "minilm_dynamic"])
def test_exports_of_hugging_face_models(name):
    path, cases = model_path(name), [CASES[name]]
    if shape := OTHER_SHAPES.get(name.partition("_")[0]):
        cases.append(replace(cases[0], shapes=dict.fromkeys(cases[0].shapes, shape)))
    program = netkiln.compile(path, threads=1)
    for case in cases:
        feed = case.feed()
        assert_close(program.runner.run(feed), run_onnxruntime(path, feed), case.tolerance)


@pytest.mark.peer
@pytest.mark.parametrize("shape", [(1, 128), (2, 24)])
def test_dynamically_quantised_minilm_agrees_quantiser_by_quantiser(shape):
    """One tie that rounds the other way changes every later scale, so the outputs alone differ by
    some percent. Every level and scale of ONNX Runtime's is therefore compared."""
    path, feed = model_path("minilm_dynamic"), tokens(shape, np.random.default_rng(0))
    model = onnx.load(path)
    for x in model.graph.node:
        if x.op_type == "DynamicQuantizeLinear" or x.name.endswith("scales_mul"):
            model.graph.output.add(name=x.output[0])
    result = netkiln.verify(path, "cpu", feed, expected=run_onnxruntime(model, feed), threads=1)
    assert result.ok, result.first_difference
    assert result.tolerance == 1e-4 and not any(row.ill_conditioned for row in result.rows)
