"""Arithmetic, logic, comparisons and casts."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from netkiln.frontends import static
from netkiln.frontends.layers import arithmetic, casts
from netkiln.frontends.onnx.files import element_type
from netkiln.frontends.onnx.registry import operator
from netkiln.ir import Node
from netkiln.ir.errors import UnsupportedError
from netkiln.ops import Bits, Map, build
from netkiln.ops.build import apply
from netkiln.ops.shapes import expect

_SAME_NAME = (
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Expm1 Floor Log Log1p "
    "Mul Neg Not Or Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where Xor"
)
_MAPS = {name: name.lower() for name in _SAME_NAME.split()} | {
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}


def _mapping(function: str) -> Callable[..., Node]:
    return lambda *operands: Map(function)(*arithmetic.broadcastable(*operands))


def _folding(function: str) -> Callable[..., Node]:
    return lambda *operands: reduce(Map(function), arithmetic.broadcastable(*operands))


for _name, _function in _MAPS.items():
    operator(_name)(_mapping(_function))
for _name, _function in {"Sum": "add", "Min": "min", "Max": "max"}.items():
    operator(_name)(_folding(_function))


@operator("Greater")
def greater(a: Node, b: Node) -> Node:
    return apply("lt", *arithmetic.broadcastable(b, a))


@operator("GreaterOrEqual")
def greater_or_equal(a: Node, b: Node) -> Node:
    return apply("le", *arithmetic.broadcastable(b, a))


@operator("Mean")
def mean(*operands: Node) -> Node:
    return build.div(reduce(build.add, operands), len(operands))


@operator("Reciprocal")
def reciprocal(x: Node) -> Node:
    return build.div(1, x)


@operator("Pow")
def power(x: Node, exponent: Node) -> Node:
    return arithmetic.power(x, exponent)


@operator("Mod")
def mod(a: Node, b: Node, *, fmod: int = 0) -> Node:
    return apply("rem" if fmod else "mod", a, b)


@operator("BitShift")
def bit_shift(x: Node, count: Node, *, direction: str) -> Node:
    expect(direction in ("LEFT", "RIGHT"), f"there is no direction {direction!r}", x)
    return apply("shl" if direction == "LEFT" else "shr", x, count)


@operator("IsNaN")
def is_nan(x: Node) -> Node:
    return apply("not", apply("eq", x, x))


@operator("IsInf")
def is_inf(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    x = arithmetic.widened(x)
    if detect_negative and detect_positive:
        return apply("eq", apply("abs", x), np.inf)
    return apply("eq", x, -np.inf if detect_negative else np.inf if detect_positive else np.nan)


@operator("Cast")
def cast(x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    return casts.convert(x, element_type(to), bool(saturate), round_mode)


@operator("CastLike")
def cast_like(x: Node, like: Node, *, saturate: int = 1, round_mode: str = "up") -> Node:
    return casts.convert(x, like.dtype, bool(saturate), round_mode)


@operator("BitCast")
def bit_cast(x: Node, *, to: int) -> Node:
    return Bits(element_type(to))(x)


@operator("Dropout")
def dropout(
    x: Node,
    ratio: static.Static = 0.5,
    training_mode: static.Static = 0,
    *,
    seed: int = 0,
    opset: int,
) -> list[Node]:
    if any(static.integers(training_mode)) and any(static.floats(ratio)):
        raise UnsupportedError("training mode is not supported: export from `model.eval()`")
    return [x, build.broadcast(build.constant(1, bool if opset >= 10 else x.dtype), x.shape)]
