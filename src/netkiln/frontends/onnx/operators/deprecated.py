"""Operators that the standard dropped, but that old files still hold."""

from collections.abc import Sequence

from netkiln.frontends import static
from netkiln.frontends.layers import activations, norms
from netkiln.frontends.layers.arithmetic import narrowed, widened
from netkiln.frontends.onnx.files import element_type
from netkiln.frontends.onnx.operators.movement import slice_
from netkiln.frontends.onnx.registry import operator
from netkiln.ir import Node
from netkiln.ops import build
from netkiln.ops.build import add, apply, mul
from netkiln.ops.composites import Moments, deviation
from netkiln.ops.shapes import expect

operator("DynamicSlice")(slice_)


@operator("Affine")
def affine(x: Node, *, alpha: float = 1, beta: float = 0) -> Node:
    return add(mul(x, alpha), beta)


@operator("Scale")
def scale(x: Node, *, scale: float = 1) -> Node:
    return mul(x, scale)


@operator("ImageScaler")
def image_scaler(x: Node, *, bias: Sequence[float] = (), scale: float = 1) -> Node:
    y = mul(x, scale)
    return add(y, norms.per_channel(x, build.constant(bias, x.dtype))) if bias else y


@operator("Crop")
def crop(x: Node, *, border: Sequence[int], scale: Sequence[int] = ()) -> Node:
    expect(x.rank == len(border) == 4, "it takes an image and four borders", x)
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return build.narrow(build.narrow(x, 2, top, height), 3, left, width)


@operator("ScaledTanh")
def scaled_tanh(x: Node, *, alpha: float = 1, beta: float = 1) -> Node:
    return mul(apply("tanh", mul(x, beta)), alpha)


@operator("ParametricSoftplus")
def parametric_softplus(x: Node, *, alpha: float = 1, beta: float = 1) -> Node:
    return mul(activations.softplus(mul(x, beta)), alpha)


@operator("ConstantFill")
def constant_fill(
    x: Node | None = None,
    *,
    dtype: int = 1,
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
    shape: Sequence[int] = (),
    value: float = 0,
) -> Node:
    given = shape if x is None else static.sizes(x) if input_as_shape else x.shape
    return build.broadcast(build.constant(value, element_type(dtype)), (*given, *extra_shape))


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Node,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Node:
    """The standard's operator, with the attributes that it had before it was one."""
    _, centred, variance = Moments.of(widened(x), range(x.rank) if across_channels else axes)
    divisor = add(deviation(variance, 0, centred.dtype), epsilon)
    return narrowed(build.div(centred, divisor) if normalize_variance else centred, x.dtype)
