"""Compressed weights, against coremltools' own way of expanding them."""

import coremltools as ct
import coremltools.optimize.coreml as optimize
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from coremltools.models.neural_network import quantization_utils

import netkiln
from tests.coreml_models import builder, check, program, random
from tests.onnx_models import assert_close

X = random(4, 5, 5)


def network():
    net, window = builder({"x": X.shape}), (2, 2, 1, 1, "valid")
    net.add_convolution(
        "up", 4, 6, *window, 2, random(2, 2, 4, 3), random(6), True, True, None, "x", "up"
    )
    net.add_convolution(
        "down", 6, 3, *window, 1, random(2, 2, 6, 3), random(3), True, False, None, "up", "down"
    )
    net.add_scale("scale", random(3), random(3), True, "down", "scaled", [3], [3])
    net.add_inner_product("dense", random(7, 75), random(7), 75, 7, True, "scaled", "y")
    return net.spec


@pytest.mark.parametrize("mode", ["_linear_quantization", "_lookup_table_quantization_linear"])
@pytest.mark.parametrize("bits", range(1, 9))
def test_a_networks_quantised_weights_at_any_width(bits, mode):
    packed, expanded = network(), network()
    everything = quantization_utils.AdvancedQuantizedLayerSelector([], 1, 1)
    quantization_utils._quantize_nn_spec(packed.neuralNetwork, bits, mode, selector=everything)
    assert packed.neuralNetwork.layers[0].convolution.weights.rawValue
    expanded.CopyFrom(packed)
    quantization_utils._dequantize_nn_spec(expanded.neuralNetwork)
    check(packed, {"x": X}, netkiln.compile(expanded, "reference")(X))


def test_a_grouped_deconvolution_with_a_scale_for_each_output_channel():
    codes, scale = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3), random(4)
    net, x = builder({"x": (4, 1, 1)}), random(2, 2)
    layer = net.add_convolution(
        "up", 4, 4, 1, 3, 1, 1, "valid", 2, random(1, 3, 4, 2), None, False, True, None, "x", "y"
    )
    stored = layer.convolution.weights
    stored.Clear()
    stored.rawValue, stored.quantization.numberOfBits = codes.tobytes(), 8
    stored.quantization.linearQuantization.scale.extend(scale)
    stored.quantization.linearQuantization.bias.append(0.5)
    y = np.einsum("gc,gcoj->goj", x, codes * scale.reshape(2, 1, 2, 1) + 0.5)
    check(net.spec, {"x": x.reshape(4, 1, 1)}, y.reshape(4, 1, 3))


def test_half_precision_and_signed_bytes():
    w, x = random(3, 4), random(4)
    net = builder({"x": (4,)}, exact=True)
    stored = net.add_inner_product("dense", w, None, 4, 3, False, "x", "y").innerProduct.weights
    stored.Clear()
    stored.float16Value = w.astype("<f2").tobytes()
    check(net.spec, {"x": x}, w.astype(np.float16) @ x)
    stored.Clear()
    stored.int8RawValue, stored.quantization.numberOfBits = (w * 30).astype(np.int8).tobytes(), 8
    stored.quantization.linearQuantization.scale.append(0.25)
    check(net.spec, {"x": x}, (w * 30).astype(np.int8) @ x / 4)


W = random(16, 24)
SMALL = {"weight_threshold": 0}


def palette(bits, **how):
    return optimize.palettize_weights, optimize.OpPalettizerConfig("uniform", bits, **SMALL, **how)


def linear(**how):
    return optimize.linear_quantize_weights, optimize.OpLinearQuantizerConfig(**SMALL, **how)


PRUNE = optimize.prune_weights, optimize.OpMagnitudePrunerConfig(target_sparsity=0.6, **SMALL)
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("version", "steps"),
    [
        ("iOS16", [palette(6)]),
        ("iOS16", [linear(mode="linear", dtype="uint8")]),
        ("iOS16", [PRUNE]),
        ("iOS18", [palette(3, granularity="per_grouped_channel", group_size=4)]),
        ("iOS18", [linear(mode="linear", dtype="int4", granularity="per_block", block_size=8)]),
        ("iOS18", [PRUNE, palette(2)]),
        ("iOS18", [PRUNE, linear()]),
        *(pytest.param("iOS16", [palette(bits)], marks=SLOW) for bits in (1, 2, 4, 8)),
        *(pytest.param("iOS18", [palette(bits)], marks=SLOW) for bits in (1, 2, 4, 6, 8)),
        pytest.param("iOS18", [palette(4), linear(granularity="per_tensor")], marks=SLOW),
    ],
)
def test_a_programs_compressed_weights(version, steps):
    model = program(
        lambda x: mb.linear(x=x, weight=W),
        (24, 24),
        version=version,
        compute_precision=ct.precision.FLOAT16,
        pass_pipeline=None,
    )
    for i, (compress, config) in enumerate(steps):
        model = compress(model, optimize.OptimizationConfig(config), joint_compression=i > 0)
    [main] = model.get_spec().mlProgram.functions["main"].block_specializations.values()
    assert any(operation.type.startswith("constexpr_") for operation in main.operations)
    held = optimize.get_weights_metadata(optimize.decompress_weights(model), 100)
    [expanded] = (weight.val for weight in held.values())
    check(model, {"x": np.eye(24)}, expanded.T.astype(np.float32), tolerance=1e-3)


def test_a_palette_of_vectors():
    indices, lut = np.array([[0, 1, 1], [1, 0, 1]]), random(1, 1, 2, 2)

    def body(x):
        codes = indices.astype(types.nptype_from_builtin(types.string_to_builtin("uint1")))
        return mb.mul(x=x, y=mb.constexpr_lut_to_dense(indices=codes, lut=lut, vector_axis=0))

    rows = [[lut[0, 0, i, part] for i in row] for row in indices for part in (0, 1)]
    x = random(4, 3)
    check(program(body, x.shape, version="iOS18"), {"x": x}, x * rows)


@pytest.mark.parametrize("groups", [1, 8])
def test_a_large_palettised_matrix_stays_packed(groups):
    indices, lut = np.random.default_rng(0).integers(0, 16, (128, 160)), random(groups, 1, 16, 1)

    def body(x):
        codes = indices.astype(types.nptype_from_builtin(types.string_to_builtin("uint4")))
        return mb.linear(x=x, weight=mb.constexpr_lut_to_dense(indices=codes, lut=lut))

    w = np.take_along_axis(lut[:, 0, :, 0].repeat(128 // groups, 0), indices, 1)
    x = random(3, 160)
    compiled = netkiln.compile(program(body, x.shape, version="iOS18"))
    assert compiled.report["weight_bytes"] < 0.6 * indices.size
    assert_close(compiled(x), x @ w.T)


@pytest.mark.parametrize(
    "step", [palette(4), linear(), linear(granularity="per_block", block_size=32)]
)
def test_a_float16_programs_large_matrix_stays_packed(step):
    (compress, config), w = step, random(128, 160)
    how = {"compute_precision": ct.precision.FLOAT16, "pass_pipeline": None}
    model = program(lambda x: mb.linear(x=x, weight=w), (160, 160), version="iOS18", **how)
    model = compress(model, optimize.OptimizationConfig(config))
    [expanded] = optimize.get_weights_metadata(optimize.decompress_weights(model), 1000).values()
    compiled = netkiln.compile(model)
    assert compiled.report["weight_bytes"] < 1.2 * w.size
    assert_close(compiled(np.eye(160)), expanded.val.T.astype(np.float32), 1e-3)
