"""Activation functions, and the softmax family."""

from collections.abc import Callable

from netkiln.frontends.layers import activations, norms
from netkiln.frontends.onnx.registry import operator
from netkiln.ir import Node, dims
from netkiln.ir.types import INT32
from netkiln.ops import ArgReduce, Softmax, build
from netkiln.ops.build import Operand
from netkiln.ops.shapes import expect

operator("Relu")(activations.relu)
operator("HardSwish")(activations.hard_swish)
operator("Softplus")(activations.softplus)
operator("Softsign")(activations.softsign)
operator("Mish")(activations.mish)


@operator("Clip")
def clip(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    return build.clip(x, min, max)


@operator("LeakyRelu")
def leaky_relu(x: Node, *, alpha: float = 0.01) -> Node:
    return activations.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Node, slope: Node, *, opset: int) -> Node:
    by_channel = opset < 7 and slope.rank == 1 < x.rank
    return activations.leaky_relu(x, norms.per_channel(x, slope) if by_channel else slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Node, *, alpha: float = 1) -> Node:
    return activations.thresholded_relu(x, alpha)


@operator("Elu")
def elu(x: Node, *, alpha: float = 1) -> Node:
    return activations.elu(x, alpha)


@operator("Celu")
def celu(x: Node, *, alpha: float = 1) -> Node:
    return activations.celu(x, alpha)


@operator("Selu")
def selu(
    x: Node, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232
) -> Node:
    return build.mul(activations.elu(x, alpha), gamma)


@operator("HardSigmoid")
def hard_sigmoid(x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return activations.hard_sigmoid(x, alpha, beta)


@operator("Swish")
def swish(x: Node, *, alpha: float = 1) -> Node:
    return activations.swish(x, alpha)


@operator("Gelu")
def gelu(x: Node, *, approximate: str = "none") -> Node:
    expect(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}", x)
    return activations.gelu_tanh(x) if approximate == "tanh" else activations.gelu(x)


def _along_an_axis(function: Callable[[Node, int], Node]) -> Callable[..., Node]:
    def lower(x: Node, *, axis: int | None = None, opset: int) -> Node:
        axis = build.axis_of(x, axis if axis is not None else -1 if opset >= 13 else 1)
        if opset >= 13:
            return function(x, axis)
        # Earlier opsets take `axis` and all the axes after it as one.
        rows = build.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
        return build.reshape(function(rows, axis), x.shape)

    return lower


def _hardmax(x: Node, axis: int) -> Node:
    places = build.positions(x.shape, axis), ArgReduce("max", axis)(x)
    winner = build.apply("eq", *(build.cast(place, INT32) for place in places))
    return build.cast(winner, x.dtype)


operator("Softmax")(_along_an_axis(lambda x, axis: Softmax(axis)(x)))
operator("LogSoftmax")(_along_an_axis(activations.log_softmax))
operator("Hardmax")(_along_an_axis(_hardmax))
