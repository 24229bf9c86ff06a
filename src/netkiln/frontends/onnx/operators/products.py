"""Matrix products, convolutions and pools."""

from dataclasses import replace
from typing import TypeAlias

from netkiln.frontends import static
from netkiln.frontends.layers import arithmetic, windows
from netkiln.frontends.layers.determinant import determinant
from netkiln.frontends.layers.einsum import einsum
from netkiln.frontends.onnx.registry import operator
from netkiln.ir import Node, Shape, dims
from netkiln.ops import Window, build
from netkiln.ops.shapes import expect

Ints: TypeAlias = tuple[int, ...]


def _check_operands(a: Node, b: Node) -> None:
    expect(a.dtype == b.dtype, "the element types must match", a, b)
    expect(a.dtype.itemsize > 1, f"it does not take {a.dtype.name}", a, b)


@operator("MatMul")
def matmul(a: Node, b: Node) -> Node:
    _check_operands(a, b)
    return build.cast(arithmetic.matmul(a, b), a.dtype)


@operator("Gemm")
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    expect(a.rank >= 1 and b.rank == 2, "it takes matrices", a, b)
    a = build.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    y = arithmetic.scaled(matmul(a, build.transpose(b, (1, 0)) if transB else b), alpha)
    if c is None or beta == 0:
        return y
    pairs = zip(reversed(y.shape), reversed(c.shape), strict=False)
    fits = c.rank <= y.rank and all(m != 1 or n == 1 for m, n in pairs)
    expect(fits, "the bias must broadcast to the product", y, c)
    return build.add(y, arithmetic.scaled(c, beta))


@operator("Einsum")
def einsum_(*operands: Node, equation: str) -> Node:
    return einsum(equation, operands)


@operator("Det")
def det(x: Node) -> Node:
    return determinant(x)


def window_of(
    x: Node, size: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> Window:
    """The window that the usual attributes describe."""
    rank = x.rank - 2
    expect(rank > 0, "the input needs batch, channel and spatial axes", x)
    ones, pads = (1,) * rank, pads if pads and auto_pad in ("", "NOTSET") else (0, 0) * rank
    window = Window(size, strides or ones, dilations or ones, pads[:rank], pads[rank:])
    window.check(x)
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        return windows.same_padding(window, x.shape[2:], auto_pad == "SAME_UPPER")
    expect(auto_pad in ("", "NOTSET", "VALID"), f"there is no padding mode {auto_pad!r}", x)
    return window


def kernel_of(x: Node, w: Node, declared: Ints) -> Ints:
    size = static.integers(w.shape[2:])
    expect(x.rank == w.rank, "the input and the weights must have one rank", x, w)
    expect(declared in ((), size), f"the weights do not cover a window of {list(declared)}", w)
    return size


@operator("Conv")
def conv(
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    _check_operands(x, w)
    window = window_of(x, kernel_of(x, w, kernel_shape), strides, dilations, pads, auto_pad)
    return windows.conv(x, w, bias, window, group)


@operator("ConvTranspose")
def conv_transpose(
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    _check_operands(x, w)
    same, space = auto_pad in ("SAME_UPPER", "SAME_LOWER"), x.shape[2:]
    mode = "VALID" if same or output_shape else auto_pad
    window = window_of(x, kernel_of(x, w, kernel_shape), strides, dilations, pads, mode)
    extra: Shape = output_padding or (0,) * len(space)
    if same or output_shape:
        scaled = [n * stride for n, stride in zip(space, window.strides, strict=True)]
        wanted = output_shape[-len(space) :] or scaled
        axes = zip(windows.transposed_space(window, space), extra, wanted, strict=True)
        totals = tuple(full + more - n for full, more, n in axes)
        crops = tuple(dims.maximum(total, 0) for total in totals)
        window = windows.with_padding(window, crops, heavy_end=auto_pad == "SAME_UPPER")
        if output_shape:
            extra = tuple(e + c - t for e, c, t in zip(extra, crops, totals, strict=True))
    after = tuple(crop - more for crop, more in zip(window.after, extra, strict=True))
    return windows.conv_transpose(x, w, bias, replace(window, after=after), group)


@operator("MaxPool")
def max_pool(
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int,
) -> list[Node]:
    window = window_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    results = [windows.max_pool(x, window, bool(ceil_mode))]
    if outputs > 1:
        results.append(windows.max_pool_indices(x, window, bool(ceil_mode), bool(storage_order)))
    return results


@operator("AveragePool")
def average_pool(
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    window = window_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode and count_include_pad and max(window.dilations) > 1 and not window.is_padded:
        # The standard's own test has such a window count its overhang; ONNX Runtime does not.
        window = windows.overhanging(window, x.shape[2:])
    return windows.average_pool(x, window, bool(ceil_mode), bool(count_include_pad))


@operator("LpPool")
def lp_pool(
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    window = window_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    return windows.lp_pool(x, window, p, bool(ceil_mode))
