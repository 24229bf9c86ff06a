"""Models from ONNX Runtime's quantiser, with ONNX Runtime as the oracle."""

import subprocess

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import netkiln
from netkiln import passes, reference
from tests.onnx_models import (
    assert_close,
    assert_close_to_largest,
    make_model,
    node,
    normal,
    run_onnxruntime,
)
from tests.random_quantized import floats_inside

MICROSOFT = "com.microsoft"
SHAPE = (16, 3, 10, 10)


def small_network():
    """A residual add, a concat, a gate, both pools, two activations and a dense layer."""
    pads = {"pads": [1] * 4}
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], **pads),
        node("Relu", ["c1"], ["r1"]),
        node("MaxPool", ["r1"], ["p1"], kernel_shape=[3, 3], strides=[2, 2], **pads),
        node("Conv", ["p1", "w2"], ["c2"], group=8, **pads),
        node("Add", ["c2", "p1"], ["sum"]),
        node("LeakyRelu", ["sum"], ["leaky"], alpha=0.1),
        node("Sigmoid", ["c2"], ["gate"]),
        node("Mul", ["gate", "p1"], ["gated"]),
        node("Concat", ["leaky", "gated"], ["both"], axis=1),
        node("AveragePool", ["both"], ["p2"], kernel_shape=[3, 3], **pads),
        node("Conv", ["p2", "w3", "b1"], ["c3"], **pads),
        node("GlobalAveragePool", ["c3"], ["mean"]),
        node("Flatten", ["mean"], ["flat"]),
        node("Gemm", ["flat", "w4", "b4"], ["y"], transB=1),
    ]
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 1, 3, 3), "w3": (8, 16, 3, 3), "w4": (10, 8)}
    weights = {k: normal(*shape) / 4 for k, shape in (shapes | {"b1": (8,), "b4": (10,)}).items()}
    return onnx.shape_inference.infer_shapes(make_model(nodes, {"x": SHAPE}, ["y"], weights, 17))


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": normal(*SHAPE, seed=1)}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("activations", "weights"), [("QUInt8", "QInt8"), ("QInt8", "QInt8"), ("QUInt8", "QUInt8")]
)
def test_a_static_model_becomes_integer_and_agrees(
    tmp_path, form, per_channel, activations, weights
):
    path, feed = tmp_path / "int8.onnx", {"x": normal(*SHAPE)}
    types = {"activation_type": QuantType[activations], "weight_type": QuantType[weights]}
    quantization.quantize_static(
        small_network(), path, Samples(), form, per_channel=per_channel, **types
    )
    graph = passes.optimize(netkiln.read(path))
    assert floats_inside(graph) == []
    model = onnx.load(path)
    for maker in model.graph.node:
        if maker.op_type.startswith("Q"):
            model.graph.output.add(name=maker.output[0])
    # The padded average pool ties often, so every quantiser's levels are compared, and may tie.
    saturates = (form, activations) == (QuantFormat.QOperator, "QUInt8")
    expected = run_onnxruntime(model, feed, exact_bytes=saturates)
    result = netkiln.verify(path, "reference", feed, expected=expected)
    assert result.ok, result.first_difference


def test_a_dynamic_model_agrees_and_its_build_checks_itself(tmp_path):
    path, feed = tmp_path / "dynamic.onnx", {"x": normal(*SHAPE)}
    quantization.quantize_dynamic(small_network(), path, weight_type=QuantType.QUInt8)
    program = netkiln.compile(path, threads=1)
    assert_close(program.run(feed), run_onnxruntime(path, feed), 2e-2)
    assert program.report["tolerance"] == 1e-4
    program.save(tmp_path / "build")
    subprocess.run(["make", "-C", tmp_path / "build", "check"], check=True, capture_output=True)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_lstm_agrees(tmp_path, per_channel):
    cell = node("LSTM", ["x", "w", "r", "b"], ["y"], hidden_size=6, direction="bidirectional")
    weights = {"w": normal(2, 24, 5) / 2, "r": normal(2, 24, 6) / 2, "b": normal(2, 48)}
    model = onnx.shape_inference.infer_shapes(make_model([cell], {"x": (7, 2, 5)}, ["y"], weights))
    path, feed = tmp_path / "lstm.onnx", {"x": normal(7, 2, 5)}
    quantization.quantize_dynamic(model, path, per_channel=per_channel)
    assert "DynamicQuantizeLSTM" in [maker.op_type for maker in onnx.load(path).graph.node]
    program = netkiln.compile(path, "cpu" if per_channel else "reference")
    assert_close(program.run(feed), run_onnxruntime(path, feed, exact_bytes=True), 1e-3)


@pytest.mark.parametrize("name", ["kws_int8_qdq", "kws_int8_qoperator"])
def test_the_keyword_spotters_agree(shared, name):
    path = shared / "models" / "onnx" / f"{name}.onnx"
    program = netkiln.compile(path, threads=1)
    for seed in range(10):
        feed = dict.fromkeys(program.inputs, normal(1, 1960, seed=seed) * (1 + seed % 3))
        [actual], [expected] = program.run(feed).values(), run_onnxruntime(path, feed).values()
        assert_close_to_largest(actual, expected, 6e-2)
        assert actual.argmax() == expected.argmax()


def test_a_clip_between_q_and_dq_narrows_the_levels():
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node("Clip", ["q", "low", "high"], ["clipped"]),
        node("DequantizeLinear", ["clipped", "scale", "zero"], ["y"]),
    ]
    numbers = {"zero": np.int8(1), "low": np.int8(-3), "high": np.int8(3), "scale": np.float32(0.3)}
    model, feed = make_model(nodes, {"x": (50,)}, weights=numbers), {"x": normal(50)}
    graph = netkiln.read(model)
    assert [x.range.bits for x in graph.nodes if x.inputs and x.type.range] == [3]
    assert_close(reference.run(graph, feed), run_onnxruntime(model, feed), 0)


def test_nan_stays_within_clipped_levels():
    nodes = [node("QuantizeLinear", ["x", "scale"], ["q"]), node("Clip", ["q", "low"], ["y"])]
    model = make_model(nodes, {"x": (3,)}, weights={"low": np.uint8(9), "scale": np.float32(1)})
    feed = {"x": np.float32([np.nan, np.inf, 20])}
    assert_close(netkiln.compile(model).run(feed), run_onnxruntime(model, feed), 0)


@pytest.mark.parametrize("zero", [np.uint8(128), np.int8(0)])
def test_levels_that_are_resized_linearly_are_truncated(zero):
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node("Resize", ["q", "", "factors"], ["y"], mode="linear"),
    ]
    numbers = {"zero": zero, "scale": np.float32(0.03), "factors": np.float32([1, 1, 2, 2])}
    model, feed = make_model(nodes, {"x": SHAPE}, weights=numbers), {"x": normal(*SHAPE)}
    assert_close(reference.run(netkiln.read(model), feed), run_onnxruntime(model, feed), 0)


def test_a_quantised_average_pool_counts_its_overhang():
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    pool = ["q", "scale", "zero", "scale", "zero"]
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node("QLinearAveragePool", pool, ["y"], domain=MICROSOFT, count_include_pad=1, **window),
    ]
    numbers = {"zero": np.uint8(100), "scale": np.float32(0.03)}
    model, feed = make_model(nodes, {"x": SHAPE}, weights=numbers), {"x": normal(*SHAPE)}
    assert_close(reference.run(netkiln.read(model), feed), run_onnxruntime(model, feed), 0)


@pytest.mark.parametrize("steps", ["Floor Clip", "Clip Round", "Clip", "Relu Ceil Min"])
def test_a_requantise_spelt_in_standard_operators_becomes_integer(steps):
    nodes = [
        node("QuantizeLinear", ["x", "scale"], ["q"]),
        node("ConvInteger", ["q", "w"], ["sums"]),
        node("Cast", ["sums"], ["real"], to=onnx.TensorProto.FLOAT),
        node("Div", ["real", "divisor"], ["Div"]),
    ]
    for kind in steps.split():
        limits = {"Clip": ["low", "high"], "Min": ["high"]}.get(kind, [])
        nodes.append(node(kind, [nodes[-1].output[0], *limits], [kind]))
    nodes.append(node("Cast", [kind], ["y"], to=onnx.TensorProto.INT8))
    numbers = {"scale": 0.02, "divisor": 64, "low": -100.5, "high": 127}
    weights = {name: np.float32(value) for name, value in numbers.items()}
    weights["w"] = (normal(4, 3, 3, 3) * 20).astype(np.int8)
    model, feed = make_model(nodes, {"x": SHAPE}, weights=weights), {"x": normal(*SHAPE)}
    graph = passes.optimize(netkiln.read(model))
    assert floats_inside(graph) == []
    assert_close(reference.run(graph, feed), run_onnxruntime(model, feed), 0)
