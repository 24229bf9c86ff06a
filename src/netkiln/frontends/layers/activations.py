"""Activation functions. Each but the thresholded ReLU passes NaN on, as in ONNX."""

import math

import numpy as np

from netkiln.frontends.layers.arithmetic import narrowed, widened
from netkiln.ir import Node
from netkiln.ir.types import is_float
from netkiln.ops import LogSoftmax, build
from netkiln.ops.build import Operand, add, apply, clip, div, maximum, mul, sub, where
from netkiln.ops.shapes import expect


def relu(x: Node) -> Node:
    return maximum(x, 0)


def leaky_relu(x: Node, slope: Operand) -> Node:
    return where(apply("lt", x, 0), mul(x, slope), x)


def thresholded_relu(x: Node, threshold: float) -> Node:
    return where(apply("lt", threshold, x), x, 0)


def elu(x: Node, alpha: float) -> Node:
    return where(apply("lt", x, 0), mul(apply("expm1", x), alpha), x)


def celu(x: Node, alpha: float) -> Node:
    return where(apply("lt", x, 0), mul(apply("expm1", div(x, alpha)), alpha), x)


def hard_sigmoid(x: Node, slope: float, offset: float) -> Node:
    return clip(add(mul(x, slope), offset), 0, 1)


def hard_swish(x: Node) -> Node:
    return mul(x, hard_sigmoid(x, 1 / 6, 0.5))


def swish(x: Node, sharpness: float = 1) -> Node:
    return mul(x, apply("sigmoid", x if sharpness == 1 else mul(x, sharpness)))


def softplus(x: Node) -> Node:
    return add(relu(x), apply("log1p", apply("exp", apply("neg", apply("abs", x)))))


def softsign(x: Node) -> Node:
    return div(x, add(apply("abs", x), 1))


def mish(x: Node) -> Node:
    return mul(x, apply("tanh", softplus(x)))


def gelu(x: Node) -> Node:
    return mul(mul(x, 0.5), add(apply("erf", mul(x, math.sqrt(0.5))), 1))


def gelu_tanh(x: Node) -> Node:
    """By way of a sigmoid, since `1 + tanh` would lose the digits of the negative side."""
    wide = widened(x)
    expect(is_float(wide.dtype), "it takes floats", x)
    cubic = mul(wide, add(mul(mul(wide, wide), 0.044715), 1))
    gate = apply("sigmoid", mul(cubic, math.sqrt(8 / math.pi)))
    # Far out `1 + tanh` is 0. A denormal in its place would slow the next layer.
    least = float(np.finfo(wide.dtype).eps) ** 2
    return narrowed(mul(wide, maximum(sub(gate, least), 0)), x.dtype)


def log_softmax(x: Node, axis: int) -> Node:
    return narrowed(LogSoftmax(build.axis_of(x, axis))(widened(x)), x.dtype)
