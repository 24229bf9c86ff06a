"""Matrix products, attention, convolutions and pools. `pad` has a pair for each spatial axis."""

from dataclasses import replace
from functools import partial

from netkiln.frontends.coreml.operators.registry import Ints, Nodes, operator
from netkiln.frontends.layers import arithmetic, windows
from netkiln.frontends.layers.einsum import einsum as contract
from netkiln.ir import Node, Shape, dims
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32
from netkiln.ops import Attention, Constant, Window, build
from netkiln.ops.shapes import expect


def _swapped(x: Node) -> Node:
    return build.move_axis(x, -1, -2) if x.rank > 1 else x


@operator
def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    y = matmul(x, weight, transpose_y=True)
    return build.add(y, build.cast(bias, y.dtype)) if bias else y


@operator
def matmul(x: Node, y: Node, transpose_x: bool = False, transpose_y: bool = False) -> Node:
    """From iOS 17, a constant may have another type than the operand that it meets."""
    if x.dtype != y.dtype:
        product = matmul(build.cast(x, FLOAT32), build.cast(y, FLOAT32), transpose_x, transpose_y)
        return build.cast(product, y.dtype if isinstance(x.op, Constant) else x.dtype)
    return arithmetic.matmul(_swapped(x) if transpose_x else x, _swapped(y) if transpose_y else y)


@operator
def einsum(values: Nodes, equation: str) -> Node:
    return contract(equation, values)


@operator
def scaled_dot_product_attention(
    query: Node, key: Node, value: Node, attn_mask: Node | None = None
) -> Node:
    if attn_mask is None:
        return Attention()(query, key, value)
    _, mask = arithmetic.broadcastable(Attention().scores(query, key), attn_mask)
    return Attention()(query, key, value, mask)


def _window(
    x: Node, size: Shape, strides: Ints, dilations: Ints, pad_type: str, pad: Shape
) -> Window:
    """With the given padding only: what "same" means depends on the operation."""
    if pad_type not in ("valid", "custom", "same", "same_lower"):
        raise ModelError(f"there is no padding type {pad_type!r}")
    expect(dims.is_static(size) and len(size) == x.rank - 2, "the window must match the input", x)
    ones, pad = (1,) * len(size), pad if pad and pad_type == "custom" else (0, 0) * len(size)
    window = Window(dims.static(size), strides or ones, dilations or ones, pad[::2], pad[1::2])
    window.check(x)
    return window


def _padded(window: Window, x: Node, pad_type: str) -> Window:
    return (
        windows.same_padding(window, x.shape[2:], pad_type == "same")
        if "same" in pad_type
        else window
    )


@operator
def conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Shape = (),
    dilations: Ints = (),
    groups: int = 1,
) -> Node:
    window = _window(x, weight.shape[2:], strides, dilations, pad_type, pad)
    return windows.conv(x, weight, bias, _padded(window, x, pad_type), groups)


@operator
def conv_transpose(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Shape = (),
    dilations: Ints = (),
    groups: int = 1,
    output_shape: Shape = (),
) -> Node:
    """Where the output's size is prescribed, the crop at its end gives way."""
    window, space = _window(x, weight.shape[2:], strides, dilations, pad_type, pad), x.shape[2:]
    natural = windows.transposed_space(window, space)
    stretched = tuple(n * stride for n, stride in zip(space, window.strides, strict=True))
    wanted = output_shape[-len(space) :] or (stretched if "same" in pad_type else natural)
    excess = tuple(a - b for a, b in zip(natural, wanted, strict=True))
    if not window.is_padded:
        crops = tuple(dims.maximum(n, 0) for n in excess)
        window = windows.with_padding(window, crops, heavy_end=pad_type != "same_lower")
        excess = tuple(dims.minimum(n, 0) for n in excess)
    after = tuple(a + b for a, b in zip(window.after, excess, strict=True))
    return windows.conv_transpose(x, weight, bias, replace(window, after=after), groups)


def pool(
    kind: str,
    x: Node,
    kernel_sizes: Ints,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Shape = (),
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Node:
    window = _padded(_window(x, kernel_sizes, strides, (), pad_type, pad), x, pad_type)
    if kind == "avg":
        return windows.average_pool(x, window, ceil_mode, not exclude_padding_from_average)
    return (
        windows.max_pool(x, window, ceil_mode)
        if kind == "max"
        else windows.lp_pool(x, window, 2, ceil_mode)
    )


for _kind in ("avg", "max", "l2"):
    operator(partial(pool, _kind), f"{_kind}_pool")
