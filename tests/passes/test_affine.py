from dataclasses import replace

import numpy as np
import pytest

from netkiln import reference
from netkiln.ir import Source
from netkiln.ops import MatMul, build
from netkiln.ops.build import add, div, mul, sub
from tests.passes.checks import conv, counts, optimized, tensor, weights, work

X = tensor(2, 7, 5, 6)
SMALL = np.linspace(-0.9, 0.7, 6)


def batch_norm(x):
    mean, variance, gain, shift = (weights(x.shape[-1], seed=i) for i in range(4))
    return add(mul(div(sub(x, mean), build.apply("exp", variance)), gain), shift)


def test_elementwise_steps_keep_their_order():
    assert work(optimized(batch_norm(X))) == ["add", "div", "mul", "add"]


def test_a_guard_stays_out_of_a_bias():
    assert work(optimized(add(add(conv(X, 5), 1), 1e-8))) == ["Conv", "add", "add"]


def test_a_large_offset_is_not_scaled_apart_from_its_convolution():
    assert work(optimized(mul(sub(conv(X, 5), 1013.25), 0.9))) == ["Conv", "add", "mul"]


def test_a_negative_scale_goes_into_weights_only_before_an_offset():
    assert work(optimized(mul(conv(X, 5), -2))) == ["Conv", "mul"]
    assert work(optimized(add(mul(conv(X, 5), -2), 1))) == ["Conv", "add"]


def test_a_scale_that_could_overflow_the_input_stays():
    assert work(optimized(conv(mul(X, 100), 5))) == ["mul", "Conv"]


def test_a_bias_of_zeros_goes():
    assert work(optimized(add(conv(X, 5), np.zeros(5)))) == ["Conv"]


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_batch_norm_goes_into_its_convolution(groups):
    y = batch_norm(add(conv(X, 12, groups=groups), weights(12)))
    assert work(optimized(y)) == ["Conv", "add"]


@pytest.mark.parametrize("shape", [(6, 11), (7, 6, 11)])
def test_scales_on_both_sides_go_into_a_matrix(shape):
    y = div(MatMul()(mul(X, SMALL), weights(*shape)), 8)
    assert work(optimized(y)) == ["MatMul"]


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_a_scale_before_a_padded_convolution_goes_into_it(groups):
    assert work(optimized(conv(mul(X, SMALL), 12, groups=groups))) == ["Conv"]


def test_an_offset_before_a_padded_convolution_stays():
    assert work(optimized(conv(add(X, weights(6)), 5))) == ["add", "Conv"]


def test_a_scale_that_varies_in_space_stays():
    assert work(optimized(mul(conv(X, 5), weights(5, 1)))) == ["Conv", "mul"]


def test_a_scale_that_broadcasts_one_filter_stays():
    assert work(optimized(mul(conv(X, 1), weights(5)))) == ["Conv", "mul"]


def test_a_shared_convolution_is_not_duplicated():
    y = conv(X, 5)
    assert counts(optimized(mul(y, 2), mul(y, 3)))["Conv"] == 1
    assert counts(optimized(mul(y, 2), y))["Conv"] == 1


def test_tied_weights_are_not_duplicated():
    w = weights(6, 6)
    graph = optimized(mul(MatMul()(build.apply("tanh", MatMul()(X, w)), w), 3))
    assert len({node.inputs[1] for node in graph.nodes if node.op == MatMul()}) == 1


def test_a_lone_division_keeps_its_rounding():
    assert work(optimized(div(X, 3))) == ["div"]


@pytest.mark.parametrize(
    "y",
    [
        sub(add(X, 3 * 2.0**22), 3 * 2.0**22),
        mul(mul(mul(X, 1e-30), 1e-30), 1e30),
        mul(mul(mul(X, 1e30), 1e30), 1e-30),
        mul(add(X, 1), np.inf),
        mul(sub(X, 1), 3e38),
        mul(conv(X, 5), np.inf),
    ],
)
def test_extreme_constants_keep_their_meaning(y):
    optimized(y)


@pytest.mark.parametrize(
    "jump",
    [
        lambda x: build.apply("floor", x),
        lambda x: build.cast(build.flip(x, 0), np.int64),
        lambda x: build.apply("le", x, 1),
    ],
)
def test_arithmetic_before_a_jump_keeps_its_rounding(jump):
    y = jump(div(add(MatMul()(tensor(999, 1), build.constant([[1]], np.float32)), 3), 41))
    feed = {"x": np.arange(999, dtype=np.float32)[:, None]}
    assert work(optimized(y, feed=feed))[:3] == ["MatMul", "add", "div"]


def test_a_leaky_relu_does_not_keep_batch_norm_out_of_a_convolution():
    y = batch_norm(conv(X, 5))
    leaky = build.where(build.apply("lt", y, 0), mul(y, 0.1), y)
    assert work(optimized(leaky))[:3] == ["Conv", "add", "lt"]


def test_infinity_and_nan_pass_through_a_folded_layer():
    x = np.ones((3, 6), np.float32)
    x[0, 1], x[1, 2] = np.inf, np.nan
    y = add(mul(MatMul()(tensor(3, 6), weights(6, 3)), np.array([2, 0, -1])), 1)
    graph = optimized(y, feed={"x": x})
    assert work(graph) == ["MatMul", "add"]
    assert np.isfinite(reference.run(graph, {"x": x})["y0"]).sum() == 3


def test_the_folded_layer_has_the_last_name_and_both_sources():
    first, second = Source("conv1", "Conv"), Source("bn1", "BatchNormalization")
    raw = replace(conv(X, 5), name="raw", sources=(first,))
    graph = optimized(replace(mul(raw, 3), name="scaled", sources=(second,)))
    assert graph.tensors["scaled"].sources == (first, second)
    assert "raw" not in graph.tensors


def test_a_dynamically_quantised_model_keeps_the_order_of_its_arithmetic():
    y = mul(sub(conv(X, 5), 128), 0.015)
    scale = replace(
        build.reduce("max", y, range(4)), sources=(Source("q", "DynamicQuantizeLinear"),)
    )
    assert work(optimized(div(y, scale)))[:3] == ["Conv", "add", "mul"]
