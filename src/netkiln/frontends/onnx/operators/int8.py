"""ONNX's quantised operators, and the `com.microsoft` ones that ONNX Runtime's quantiser writes.

A QLinear operator is its floating-point namesake between dequantisers and a quantiser.
Streamlining makes integer arithmetic of both spellings alike.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from netkiln.frontends.layers import arithmetic, quantizers, windows
from netkiln.frontends.onnx.files import element_type
from netkiln.frontends.onnx.operators import products
from netkiln.frontends.onnx.operators.products import Ints
from netkiln.frontends.onnx.registry import operator, standard
from netkiln.ir import DType, Node, Range
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32, INT32, is_float, is_integer
from netkiln.ops import BlockDequantize, Constant, Quantize, build
from netkiln.ops.build import add, apply, cast, div, mul, sub
from netkiln.ops.shapes import expect, replaced
from netkiln.passes.fold import folded
from netkiln.passes.patterns import is_all

MICROSOFT = ("com.microsoft",)
_BOTH = ("", *MICROSOFT)


def _along(x: Node, values: Node, axis: int, block: int = 0) -> Node:
    """A scale or a zero point, ready to broadcast against `x`."""
    if values.type.size == 1:
        return folded(build.reshape(values, ()))
    axis = build.axis_of(x, axis)
    if block:
        expect(values.rank == x.rank, "blocks need a scale of their tensor's rank", x, values)
        repeated = build.repeat(values, replaced((1,) * x.rank, axis, block), each=True)
        return folded(build.narrow(repeated, axis, 0, x.shape[axis]))
    expect(values.rank == 1, "a scale or a zero point must be a scalar or a vector", values)
    return folded(build.reshape(values, replaced((1,) * x.rank, axis, x.shape[axis])))


def _quantized(x: Node, zero_point: Node | None, dtype: DType) -> Node:
    """`round(x) + zero_point`, saturated."""
    levels = Range.of_type(dtype)
    if zero_point is None:
        return cast(Quantize(levels)(x), dtype)
    if isinstance(zero_point.op, Constant) and zero_point.range.low == zero_point.range.high:
        return cast(Quantize(levels, zero_point=zero_point.range.low)(x), dtype)
    x = arithmetic.widened(x)
    return cast(Quantize(levels)(add(apply("round", x), cast(zero_point, x.dtype))), dtype)


@operator("QuantizeLinear", domains=_BOTH)
def quantize_linear(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    dtype = zero_point.dtype if zero_point else element_type(output_dtype or 2)
    wide = element_type(precision) if precision else scale.dtype
    wide = wide if is_float(wide) and wide.itemsize > 1 else FLOAT32
    y = div(cast(x, wide), cast(_along(x, scale, axis, block_size), wide))
    zero_point = zero_point and _along(x, zero_point, axis, block_size)
    if is_integer(dtype):
        return _quantized(y, zero_point, dtype)
    y = add(y, cast(zero_point, wide)) if zero_point else y
    limit = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return cast(build.clip(y, -limit, limit) if saturate else y, dtype)


@operator("DequantizeLinear", domains=_BOTH)
def dequantize_linear(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    expect(is_float(dtype), "the scale must be floating-point", scale)
    stored = x, scale, zero_point or build.constant(0, x.dtype)
    if block_size and scale.type.size != 1 and all(isinstance(y.op, Constant) for y in stored):
        block = tuple(block_size if i == build.axis_of(x, axis) else 1 for i in range(x.rank))
        return arithmetic.narrowed(BlockDequantize(block)(*stored), dtype)
    zero_point = zero_point and _along(x, zero_point, axis, block_size)
    scale = arithmetic.widened(_along(x, scale, axis, block_size))
    return cast(quantizers.dequantize(x, scale, zero_point), dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Node) -> list[Node]:
    low, high = (
        build.reshape(apply(way, build.reduce(way, x, range(x.rank)), 0), ())
        for way in ("min", "max")
    )
    scale = build.where(apply("eq", low, high), 1, div(sub(high, low), 255))
    zero_point = _quantized(apply("neg", div(low, scale)), None, np.dtype(np.uint8))
    return [_quantized(div(x, scale), zero_point, zero_point.dtype), scale, zero_point]


def _signed(w: Node, zero_point: Node | None) -> Node:
    """Weights less their zero point, in int8 where that holds them."""
    w = quantizers.centred(w, zero_point)
    return folded(cast(w, np.int8 if w.range.within(Range(-128, 127)) else np.int16))


def _check_integers(*operands: Node) -> None:
    bytes_ = all(is_integer(x.dtype) and x.dtype.itemsize == 1 for x in operands)
    expect(bytes_, "it takes 8-bit integers", *operands)


def _by_row(a: Node, values: Node) -> Node:
    return _along(a, values, -2) if values.rank <= 1 else values


def _by_column(b: Node, values: Node) -> Node:
    return _along(b, values, -1) if values.rank <= 1 else values


@operator("MatMulInteger")
def matmul_integer(
    a: Node, b: Node, a_zero_point: Node | None = None, b_zero_point: Node | None = None
) -> Node:
    """The left zero point comes off afterwards, so that the product stays one of bytes."""
    _check_integers(a, b)
    b = _signed(b, b_zero_point and _by_column(b, b_zero_point))
    if a_zero_point is None or is_all(a_zero_point, 0):
        return arithmetic.matmul(a, b)
    if min(a.rank, b.rank) < 2:
        return arithmetic.matmul(quantizers.centred(a, _by_row(a, a_zero_point)), b)
    columns = build.reduce("add", cast(b, INT32), [-2])
    return sub(arithmetic.matmul(a, b), mul(cast(_by_row(a, a_zero_point), INT32), columns))


@operator("ConvInteger")
def conv_integer(
    x: Node,
    w: Node,
    x_zero_point: Node | None = None,
    w_zero_point: Node | None = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    _check_integers(x, w)
    size = products.kernel_of(x, w, kernel_shape)
    window = products.window_of(x, size, strides, dilations, pads, auto_pad)
    w = _signed(w, w_zero_point and _along(w, w_zero_point, 0))
    if x_zero_point is None or is_all(x_zero_point, 0):
        return windows.conv(x, w, None, window, group)
    zero, none = build.reshape(x_zero_point, ()), (0,) * len(size)
    x = build.pad(x, (0, 0, *window.before), (0, 0, *window.after), zero)
    sums = build.reshape(build.reduce("add", cast(w, INT32), range(1, w.rank)), w.shape[:1])
    bias = mul(apply("neg", cast(zero, INT32)), sums)
    return windows.conv(x, w, bias, replace(window, before=none, after=none), group)


def _real(x: Node, scale: Node, zero_point: Node | None, axis: int = 1) -> Node:
    return dequantize_linear(x, arithmetic.widened(scale), zero_point, axis=axis)


def _result(y: Node, scale: Node, zero_point: Node | None, like: Node) -> Node:
    zero_point = zero_point or build.constant(0, like.dtype)
    return quantize_linear(y, arithmetic.widened(scale), zero_point)


def _bias(bias: Node, *scales: Node) -> Node:
    first, second = (build.reshape(cast(s, FLOAT32), (s.type.size,)) for s in scales)
    return mul(cast(bias, FLOAT32), mul(first, second))


@operator("QLinearConv", domains=_BOTH)
def qlinear_conv(
    x: Node,
    x_scale: Node,
    x_zero_point: Node,
    w: Node,
    w_scale: Node,
    w_zero_point: Node,
    y_scale: Node,
    y_zero_point: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    channels_last: int = 0,
) -> Node:
    real = _real(windows.channels_first(x) if channels_last else x, x_scale, x_zero_point)
    size = products.kernel_of(real, w, kernel_shape)
    window = products.window_of(real, size, strides, dilations, pads, auto_pad)
    weights = _real(w, w_scale, w_zero_point, axis=0)
    y = windows.conv(real, weights, bias and _bias(bias, x_scale, w_scale), window, group)
    return _result(windows.channels_last(y) if channels_last else y, y_scale, y_zero_point, x)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Node,
    a_scale: Node,
    a_zero_point: Node,
    b: Node,
    b_scale: Node,
    b_zero_point: Node,
    y_scale: Node,
    y_zero_point: Node,
) -> Node:
    left, right = (
        quantizers.dequantize(x, arithmetic.widened(spread(x, scale)), spread(x, zero))
        for x, scale, zero, spread in (
            (a, a_scale, a_zero_point, _by_row),
            (b, b_scale, b_zero_point, _by_column),
        )
    )
    y = arithmetic.matmul(left, right)
    y = div(y, arithmetic.widened(_by_row(y, y_scale)))
    if is_integer(y_zero_point.dtype):
        return _quantized(y, _by_row(y, y_zero_point), y_zero_point.dtype)
    return _result(y, build.constant(1, FLOAT32), y_zero_point, a)


@operator("QGemm", domains=MICROSOFT)
def qgemm(
    a: Node,
    a_scale: Node,
    a_zero_point: Node,
    b: Node,
    b_scale: Node,
    b_zero_point: Node,
    c: Node | None = None,
    y_scale: Node | None = None,
    y_zero_point: Node | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    left = _real(a, a_scale, a_zero_point)
    right = _real(b, b_scale, b_zero_point, axis=0 if transB else 1)
    bias = c and _bias(c, a_scale, b_scale)
    y = products.gemm(left, right, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _result(y, y_scale, y_zero_point, a) if y_scale else y


@operator("MatMulIntegerToFloat", domains=MICROSOFT)
def matmul_integer_to_float(
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero_point: Node | None = None,
    b_zero_point: Node | None = None,
    bias: Node | None = None,
) -> Node:
    sums = cast(matmul_integer(a, b, a_zero_point, b_zero_point), FLOAT32)
    y = mul(sums, mul(cast(_by_row(a, a_scale), FLOAT32), cast(b_scale, FLOAT32)))
    return cast(add(y, cast(bias, FLOAT32)) if bias else y, a_scale.dtype)


@operator("DynamicQuantizeMatMul", domains=MICROSOFT)
def dynamic_quantize_matmul(
    a: Node, b: Node, b_scale: Node, b_zero_point: Node | None = None, bias: Node | None = None
) -> Node:
    levels, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(levels, b, scale, b_scale, zero_point, b_zero_point, bias)


def _binary(function: str) -> Callable[..., Node]:
    def lower(
        a: Node,
        a_scale: Node,
        a_zero_point: Node | None = None,
        b: Node | None = None,
        b_scale: Node | None = None,
        b_zero_point: Node | None = None,
        y_scale: Node | None = None,
        y_zero_point: Node | None = None,
    ) -> Node:
        if b is None or b_scale is None or y_scale is None:
            raise ModelError("an input is missing")
        y = apply(function, _real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point))
        return _result(y, y_scale, y_zero_point, a)

    return lower


operator("QLinearAdd", domains=MICROSOFT)(_binary("add"))
operator("QLinearMul", domains=MICROSOFT)(_binary("mul"))


def _overhang_as_padding(
    x: Node, *, strides: Ints = (), pads: Ints = (), auto_pad: str = "", **others: Any
) -> dict[str, Any]:
    """Unlike its namesake, QLinearAveragePool also counts what `ceil_mode` adds to the padding."""
    window = products.window_of(x, others.get("kernel_shape", ()), strides, (), pads, auto_pad)
    window = windows.overhanging(window, x.shape[2:])
    return {**others, "strides": strides, "pads": window.before + window.after, "ceil_mode": 0}


def _unary(name: str) -> Callable[..., Node]:
    def lower(
        x: Node,
        x_scale: Node,
        x_zero_point: Node | None = None,
        y_scale: Node | None = None,
        y_zero_point: Node | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Node:
        if y_scale is None:
            raise ModelError("the output's scale is missing")
        real = _real(windows.channels_first(x) if channels_last else x, x_scale, x_zero_point)
        opset = attributes.pop("opset", 17)
        if attributes.get("ceil_mode") and attributes.get("count_include_pad"):
            attributes = _overhang_as_padding(real, **attributes)
        y = standard(name, [real], attributes, opset)
        return _result(windows.channels_last(y) if channels_last else y, y_scale, y_zero_point, x)

    return lower


for _name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax"):
    operator(f"QLinear{_name}", domains=MICROSOFT)(_unary(_name))


@operator("QLinearConcat", domains=MICROSOFT)
def qlinear_concat(*operands: Node, axis: int) -> Node:
    expect(len(operands) % 3 == 2, "each piece needs a scale and a zero point", *operands)
    scale, zero_point, *rest = operands
    pieces = (_real(*rest[i : i + 3]) for i in range(0, len(rest), 3))  # type: ignore[arg-type]
    return build.concat([_result(x, scale, zero_point, rest[0]) for x in pieces], axis)


@operator("QLinearWhere", domains=MICROSOFT)
def qlinear_where(*operands: Node) -> Node:
    expect(len(operands) == 9, "it takes a condition and three quantised tensors", *operands)
    condition, a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = operands
    sides = (_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return build.where(condition, *(_result(x, scale, zero_point, a) for x in sides))
