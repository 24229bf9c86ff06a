"""Arithmetic, comparisons and activations."""

from collections.abc import Callable
from functools import partial

import numpy as np

from netkiln.frontends.coreml.operators.registry import operator
from netkiln.frontends.coreml.values import working_type
from netkiln.frontends.layers import activations, arithmetic, norms
from netkiln.ir import Node
from netkiln.ir.errors import ModelError
from netkiln.ir.types import BOOL, FLOAT32, Range, is_float
from netkiln.ops import Softmax, build
from netkiln.ops.build import add, apply, div, mul, sub


def _floor_div(x: Node, y: Node) -> Node:
    return apply("floor", div(x, y)) if is_float(x.dtype) else div(sub(x, apply("mod", x, y)), y)


_SAME_NAME = (
    "abs acos acosh asin asinh atan atanh cos cosh erf exp sigmoid sign sin sinh sqrt tan tanh"
)

UNARY: dict[str, Callable[[Node], Node]] = {
    **{name: partial(apply, name) for name in _SAME_NAME.split()},
    "ceil": lambda x: apply("ceil", x) if is_float(x.dtype) else x,
    "floor": lambda x: apply("floor", x) if is_float(x.dtype) else x,
    "round": lambda x: apply("round", x) if is_float(x.dtype) else x,
    "exp2": lambda x: apply("pow", 2, x),
    "identity": lambda x: x,
    "logical_not": partial(apply, "not"),
    "relu": activations.relu,
    "relu6": lambda x: build.clip(x, 0, 6),
    "silu": activations.swish,
    "softplus": activations.softplus,
    "softsign": activations.softsign,
    "square": lambda x: mul(x, x),
}

_BINARY: dict[str, Callable[[Node, Node], Node]] = {
    **{name: partial(apply, name) for name in ("add", "sub", "mul", "mod")},
    **{f"logical_{name}": partial(apply, name) for name in ("and", "or", "xor")},
    "real_div": div,
    "floor_div": _floor_div,
    "pow": arithmetic.power,
    "maximum": build.maximum,
    "minimum": build.minimum,
    "equal": partial(apply, "eq"),
    "not_equal": lambda x, y: apply("not", apply("eq", x, y)),
    "less": partial(apply, "lt"),
    "less_equal": partial(apply, "le"),
    "greater": lambda x, y: apply("lt", y, x),
    "greater_equal": lambda x, y: apply("le", y, x),
}


def binary(name: str, x: Node, y: Node) -> Node:
    return _BINARY[name](*arithmetic.broadcastable(x, y))


def _unary(name: str, x: Node) -> Node:
    return UNARY[name](x)


for _name in UNARY:
    operator(partial(_unary, _name), _name)
for _name in _BINARY:
    operator(partial(binary, _name), _name)


@operator
def read_state(input: Node) -> Node:
    return input


@operator
def cast(x: Node, dtype: str) -> Node:
    if dtype not in (
        "bool",
        "fp16",
        "fp32",
        "fp64",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "int64",
    ):
        raise ModelError(f"there is no element type {dtype!r}")
    if dtype == "bool":
        return x if x.dtype == BOOL else apply("not", apply("eq", x, 0))
    return build.cast(x, working_type(np.dtype(dtype.replace("fp", "float"))))


@operator
def select(cond: Node, a: Node, b: Node) -> Node:
    return build.where(*arithmetic.broadcastable(cast(cond, "bool"), a, b))


@operator
def clip(x: Node, alpha: float, beta: float) -> Node:
    return build.clip(x, alpha, beta)


@operator
def threshold(x: Node, alpha: float) -> Node:
    return build.maximum(x, alpha)


@operator
def inverse(x: Node, epsilon: float = 1e-4) -> Node:
    return div(1, add(x, epsilon))


@operator
def log(x: Node, epsilon: float = 1e-45) -> Node:
    return apply("log", add(x, epsilon))


@operator
def rsqrt(x: Node, epsilon: float = 1e-12) -> Node:
    return div(1, apply("sqrt", add(x, epsilon)))


@operator
def linear_activation(x: Node, alpha: float, beta: float = 0) -> Node:
    y = arithmetic.scaled(x, alpha)
    return add(y, beta) if beta else y


@operator
def leaky_relu(x: Node, alpha: float = 0.01) -> Node:
    return activations.leaky_relu(x, alpha)


@operator
def prelu(x: Node, alpha: Node) -> Node:
    return activations.leaky_relu(x, norms.per_channel(x, alpha))


@operator
def clamped_relu(x: Node, alpha: float, beta: float) -> Node:
    return build.minimum(activations.leaky_relu(x, alpha) if alpha else activations.relu(x), beta)


@operator
def thresholded_relu(x: Node, alpha: float = 1) -> Node:
    """Unlike in ONNX, a value that equals the threshold passes."""
    return build.where(apply("lt", x, alpha), 0, x)


@operator
def elu(x: Node, alpha: float = 1) -> Node:
    return activations.elu(x, alpha)


@operator
def scaled_tanh(x: Node, alpha: float = 1, beta: float = 1) -> Node:
    return mul(apply("tanh", mul(x, beta)), alpha)


@operator
def sigmoid_hard(x: Node, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return activations.hard_sigmoid(x, alpha, beta)


@operator
def softplus_parametric(x: Node, alpha: Node, beta: Node) -> Node:
    return mul(
        activations.softplus(mul(x, norms.per_channel(x, beta))), norms.per_channel(x, alpha)
    )


@operator
def gelu(x: Node, mode: str = "EXACT") -> Node:
    match mode:
        case "EXACT":
            return activations.gelu(x)
        case "TANH_APPROXIMATION":
            return activations.gelu_tanh(x)
        case "SIGMOID_APPROXIMATION":
            return activations.swish(x, 1.702)
    raise ModelError(f"there is no mode {mode!r}")


@operator
def softmax(x: Node, axis: int = -1) -> Node:
    return Softmax(build.axis_of(x, axis))(x)


def _on_axis(x: Node, values: Node, axis: int) -> Node:
    values = build.cast(values, FLOAT32)
    return build.along(x, axis, values) if values.rank else values


@operator
def quantize(
    input: Node, scale: Node, output_dtype: str, zero_point: Node | None = None, axis: int = 0
) -> Node:
    if output_dtype not in ("int8", "uint8"):
        raise ModelError(f"cannot quantise to {output_dtype!r}")
    steps = apply("round", div(input, _on_axis(input, scale, axis)))
    codes = steps if zero_point is None else add(steps, _on_axis(input, zero_point, axis))
    limits = Range.of_type(np.dtype(output_dtype))
    return build.cast(build.clip(codes, limits.low, limits.high), output_dtype)


@operator
def dequantize(input: Node, scale: Node, zero_point: Node | None = None, axis: int = 0) -> Node:
    codes = build.cast(input, FLOAT32)
    steps = codes if zero_point is None else sub(codes, _on_axis(input, zero_point, axis))
    return mul(steps, _on_axis(input, scale, axis))
