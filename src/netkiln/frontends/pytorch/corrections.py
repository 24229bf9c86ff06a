"""Translations for the few operators that PyTorch's exporter gets wrong on some data.

Each goes into the exporter's `custom_translation_table`, and takes its ATen operator's arguments.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import onnx_ir
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core, nn

from netkiln.ir.errors import UnsupportedError

_aten = torch.ops.aten


def _number(value: float, like: Any) -> Any:
    """A bare number takes its type only from an operator's arguments, not from what they make."""
    return op.CastLike(op.Constant(value=onnx_ir.tensor(value, onnx_ir.DataType.DOUBLE)), like)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may see no key, such as padding on the left, gives zeros."""
    mask = attn_mask
    if mask is not None and not mask.dtype.is_floating_point():
        mask = op.Where(mask, _number(0, query), _number(-math.inf, query))
        mask.dtype = query.dtype
    operands = map(_of_rank_four, (query, key, value))
    y = nn.aten_scaled_dot_product_attention(
        *operands, mask, dropout_p, is_causal, scale, enable_gqa
    )
    if added := 4 - max(len(x.shape) for x in (query, key, value)):
        y = op.Squeeze(y, list(range(added)))
    if mask is None:
        return y
    return op.Where(op.Equal(op.ReduceMax(mask, [-1]), _number(-math.inf, mask)), _number(0, y), y)


def _of_rank_four(x: Any) -> Any:
    if (added := 4 - len(x.shape)) <= 0:
        return x
    y = op.Unsqueeze(x, list(range(added)))
    y.dtype, y.shape = x.dtype, onnx_ir.Shape([1] * added + list(x.shape))
    return y


def _cpu_attention(
    query: Any, key: Any, value: Any, dropout_p: float = 0.0, is_causal: bool = False, **named: Any
) -> tuple[Any, Any]:
    """Only gradients need the second result."""
    named |= {"dropout_p": dropout_p, "is_causal": is_causal, "enable_gqa": True}
    return _attention(query, key, value, **named), op.Constant(value_float=math.nan)


def _remainder(a: Any, b: Any) -> Any:
    """`a - floor(a / b) * b` loses the digits of a small remainder."""
    return op.Mod(a, b)


def _divide(a: Any, b: Any, rounding_mode: str | None = "floor") -> Any:
    """Integers do not fit in a float, and `1 / 0.1` rounds up to a whole number."""
    if not a.dtype.is_floating_point() and rounding_mode:
        return core.aten_floor_divide(a, b) if rounding_mode == "floor" else op.Div(a, b)
    if rounding_mode != "floor":
        return core.aten_div_mode(a, b, rounding_mode)
    b = op.CastLike(b, a)
    rest = op.Mod(a, b, fmod=1)
    whole, zero = op.Round((a - rest) / b), _number(0, a)
    floor = op.Where(rest * op.Sign(b) < zero, whole - _number(1, a), whole)
    return op.Where(op.Equal(b, zero), a / b, floor)


def _sign_bit(x: Any) -> Any:
    is_float = x.dtype.is_floating_point()
    return op.Or(x < 0, op.Reciprocal(x) < _number(0, x)) if is_float else core.aten_signbit(x)


def _sign(x: Any) -> Any:
    return (
        op.Where(op.IsNaN(x), _number(0, x), op.Sign(x))
        if x.dtype.is_floating_point()
        else core.aten_sign(x)
    )


def _heaviside(x: Any, at_zero: Any) -> Any:
    """NaN gives 0."""
    zero = _number(0, x)
    return op.Where(op.Equal(x, zero), at_zero, op.CastLike(x > zero, x))


def _atan2(y: Any, x: Any) -> Any:
    """The exporter has the wrong sign on the negative axis, and turns NaN into 0."""
    rise, run = op.Abs(y), op.Abs(x)
    angle = op.Atan(op.Where(op.Equal(rise, run), op.Sign(rise), rise / run))
    angle = op.Where(_sign_bit(x), _number(math.pi, x) - angle, angle)
    return op.Where(_sign_bit(y), op.Neg(angle), angle)


def _log1p(x: Any) -> Any:
    """Kahan's formula, in which the rounding of `1 + x` cancels."""
    total, one = x + 1, _number(1, x)
    small = op.Where(op.Equal(total, one), x, op.Log(total) * (x / (total - one)))
    return op.Where(op.Abs(x) < one, small, op.Log(total))


def _expm1(x: Any) -> Any:
    half, one = op.Tanh(x * 0.5), _number(1, x)
    return op.Where(op.Abs(x) < one, (half + half) / (one - half), op.Exp(x) - one)


def _log_sigmoid(x: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(x)))


def _log_add_exp(a: Any, b: Any, base: float = math.e) -> Any:
    """The exponentials themselves overflow. Equal infinities are no distance apart."""
    distance = op.Where(op.Equal(a, b), _number(0, a), op.Abs(a - b))
    unit = _number(math.log(base), a)
    return op.Max(a, b) + op.Softplus(-distance * unit) / unit


def _logit(x: Any, eps: float | None = None) -> Any:
    """Clamping keeps NaN."""
    return op.Where(op.IsNaN(x), x, core.aten_logit(x, eps))


def _scatter_reduce(
    x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> Any:
    """The exporter takes a mean to be the last value, and starts a maximum at a finite one."""
    if reduce in ("amax", "amin") and not include_self and len(x.shape):
        start = op.ScatterElements(x, index, source, axis=dim)  # Any of the values will do.
        start.dtype, start.shape = x.dtype, x.shape
        return core.aten_scatter_reduce(start, dim, index, source, reduce)
    if reduce != "mean":
        return core.aten_scatter_reduce(x, dim, index, source, reduce, include_self)
    ones = [op.Expand(_number(1, x), op.Shape(like)) for like in (x, source)]
    for filled, like in zip(ones, (x, source), strict=True):
        filled.dtype, filled.shape = like.dtype, like.shape
    total, count = (
        core.aten_scatter_reduce(start, dim, index, added, "sum", include_self)
        for start, added in ((x, source), ones)
    )
    total.dtype = count.dtype = x.dtype
    return total / count if x.dtype.is_floating_point() else _divide(total, count)


def _average_pool(usual: Callable[..., Any], *arguments: Any) -> Any:
    if any(arguments[6:]):
        _refuse("average pooling with divisor_override")
    return usual(*arguments)


def _refuse(what: str, *arguments: Any) -> NoReturn:
    raise UnsupportedError(f"its exporter translates {what} wrongly")


TABLE: dict[Any, Callable[..., Any]] = {
    _aten._scaled_dot_product_flash_attention_for_cpu.default: _cpu_attention,
    _aten.atan2.default: _atan2,
    _aten.avg_pool2d.default: partial(_average_pool, nn.aten_avg_pool2d),
    _aten.avg_pool3d.default: partial(_average_pool, nn.aten_avg_pool3d),
    _aten.div.Scalar_mode: _divide,
    _aten.div.Tensor_mode: _divide,
    _aten.expm1.default: _expm1,
    _aten.floor_divide.default: _divide,
    _aten.heaviside.default: _heaviside,
    _aten.log1p.default: _log1p,
    _aten.log_sigmoid.default: _log_sigmoid,
    _aten.logaddexp.default: _log_add_exp,
    _aten.logaddexp2.default: partial(_log_add_exp, base=2),
    _aten.logcumsumexp.default: partial(_refuse, "logcumsumexp"),
    _aten.logit.default: _logit,
    _aten.remainder.Scalar: _remainder,
    _aten.remainder.Scalar_Tensor: _remainder,
    _aten.remainder.Tensor: _remainder,
    _aten.scaled_dot_product_attention.default: _attention,
    _aten.scatter_reduce.two: _scatter_reduce,
    _aten.sign.default: _sign,
    _aten.signbit.default: _sign_bit,
    _aten.special_erfcx.default: partial(_refuse, "erfcx"),
    _aten.special_expm1.default: _expm1,
}
