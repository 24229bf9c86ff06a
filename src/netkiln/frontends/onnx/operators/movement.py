"""Operators that reshape, cut, join and pad."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from netkiln.frontends import static
from netkiln.frontends.context import Context, element
from netkiln.frontends.layers import arithmetic, rearranging
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.static import Static
from netkiln.ir import Dim, Node, conditions, dims
from netkiln.ir.types import INT64
from netkiln.ops import Sizes, build
from netkiln.ops.shapes import broadcast_shapes, expect
from netkiln.passes.fold import as_shape, symbolic_value


@operator("Reshape")
def reshape(x: Node, shape: Static, *, allowzero: int = 0, context: Context) -> Node:
    if isinstance(shape, Node) and _is_data(shape, context):
        return build.reshape(x, _measured_shape(x, shape, bool(allowzero), context))
    given = static.sizes(shape)
    expect(bool(allowzero) or 0 not in given[x.rank :], f"cannot reshape to {list(given)}", x)
    sizes = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(given)]
    return build.reshape(x, _completed(x, sizes))


def _is_data(x: Node, context: Context) -> bool:
    """Whether `x` is neither known, nor decided by settings."""
    return symbolic_value(x) is None and not context.is_setting(x)


def _measured_shape(x: Node, shape: Node, allow_zero: bool, context: Context) -> list[Dim]:
    """What a `shape` means that the data decides. Any of its elements may turn out 0 or -1."""
    (count,) = static.integers([shape.type.size])
    sizes = [context.settle(element(build.cast(shape, INT64), i)) for i in range(count)]
    for i, n in enumerate(sizes[: 0 if allow_zero else x.rank]):
        if n.range.low <= 0 and not isinstance(as_shape(n).op, Sizes):
            sizes[i] = context.settle(build.where(build.apply("eq", n, 0), x.shape[i], n))
    found: list[Dim] = []
    for n in sizes:
        if symbolic_value(n) is None and n.range.low < 0:
            others = (build.where(build.apply("eq", m, -1), 1, m) for m in sizes)
            rest = build.div(x.type.size, reduce(build.mul, others))
            n = build.where(build.apply("eq", n, -1), rest, n)
        found.append(context.measure(n))
    return _completed(x, found)


def _completed(x: Node, sizes: list[Dim]) -> list[Dim]:
    """`sizes`, with what is left over of `x` in place of a -1."""
    rest = dims.product(n for n in sizes if n != -1)
    expect(sizes.count(-1) <= (rest != 0), f"cannot reshape to {sizes}", x)
    return [x.type.size // rest if n == -1 else n for n in sizes]


@operator("Flatten")
def flatten(x: Node, *, axis: int = 1) -> Node:
    expect(-x.rank <= axis <= x.rank, f"there is no axis {axis}", x)
    return build.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Node, axes: Static = (), *, context: Context) -> Node:
    """Without `axes`, an open size stays, so it must not be 1: the rank cannot vary."""
    if chosen := static.integers(axes):
        return rearranging.squeeze(x, chosen)
    ones = [axis for axis, dim in enumerate(x.shape) if dim == 1 or dims.bounds(dim) == (0, 1)]
    for dim in (dim for axis, dim in enumerate(x.shape) if axis not in ones):
        apart = dim - 1 if dims.at_most(1, dim) else dims.maximum(dim - 1, 1 - dim)
        reason = "this build keeps an axis that a size of 1 would remove"
        context.require(conditions.Condition(1, apart, False, reason, unless_pinned=True))
    for axis, dim in enumerate(x.shape):
        counts = (s.name for s in dims.symbols(dim) if s.name.startswith(conditions.COUNT))
        context.other_guesses |= dict.fromkeys(counts, int(axis not in ones))
    return rearranging.squeeze(x, ones)


@operator("Unsqueeze")
def unsqueeze(x: Node, axes: Static) -> Node:
    return rearranging.unsqueeze(x, static.integers(axes))


@operator("Transpose")
def transpose(x: Node, *, perm: tuple[int, ...] = ()) -> Node:
    return build.transpose(x, perm or reversed(range(x.rank)))


@operator("Expand")
def expand(x: Node, shape: Static) -> Node:
    x, like = arithmetic.broadcastable(x, build.broadcast(build.constant(0), static.sizes(shape)))
    return build.broadcast(x, broadcast_shapes(x.shape, like.shape))


@operator("Tile")
def tile(x: Node, repeats: Static) -> Node:
    return build.repeat(x, static.sizes(repeats), each=False)


@operator("Concat")
def concat(*pieces: Node, axis: int) -> Node:
    filled = [x for x in pieces if x.shape != (0,) and x.shape[build.axis_of(x, axis)] != 0]
    return build.concat(filled or pieces, axis)


@operator("Split")
def split(
    x: Node, split: Static = (), *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Node]:
    whole, sizes = x.shape[build.axis_of(x, axis)], static.sizes(split)
    if not sizes:
        parts = num_outputs or outputs
        most = dims.ceil_div(whole, parts)
        sizes = (*[most] * (parts - 1), whole - most * (parts - 1))
    left = whole - dims.total(sizes)
    expect(left == 0 or not isinstance(left, int), f"cannot split into {list(sizes)}", x)
    starts = accumulate(sizes, initial=0)
    return [build.narrow(x, axis, start, n) for start, n in zip(starts, sizes, strict=False)]


@operator("Slice")
def slice_(
    x: Node,
    starts: Static,
    ends: Static,
    axes: Static = (),
    steps: Static = (),
    *,
    context: Context,
) -> Node:
    firsts, lasts = _limits(starts, context), _limits(ends, context)
    chosen = static.integers(axes) or range(len(firsts))
    strides = static.integers(steps) or (1,) * len(firsts)
    alike = len(firsts) == len(lasts) == len(chosen) == len(strides)
    expect(alike, "the starts, ends, axes and steps must have one length", x)
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        if isinstance(first, Node) or isinstance(last, Node):
            start, end = (i if isinstance(i, Node) else build.sizes([i], ()) for i in (first, last))
            x = rearranging.sliced_by_data(x, axis, start, end, step, context.measure)
        else:
            x = rearranging.strided_slice(x, axis, first, last, step, context.extents)
    return x


def _limits(given: Static, context: Context) -> Sequence[Dim | Node]:
    """Each as a size, or as a scalar where data decides it."""
    if not (isinstance(given, Node) and _is_data(given, context)):
        return static.sizes(given)
    size = given.type.size
    (count,) = (1,) if dims.bounds(size) == (0, 1) else static.integers([size])
    flat = build.cast(build.reshape(given, (count,)), INT64)
    limits = (context.settle(element(flat, i)) for i in range(count))
    return [x if symbolic_value(x) is None else static.sizes(x)[0] for x in limits]


@operator("Pad")
def pad(
    x: Node, pads: Static, value: Node | float = 0, axes: Static = (), *, mode: str = "constant"
) -> Node:
    chosen = [build.axis_of(x, axis) for axis in static.integers(axes) or range(x.rank)]
    amounts = static.sizes(pads)
    expect(len(amounts) == 2 * len(chosen), "each axis needs two pads", x)
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    for i, axis in enumerate(chosen):
        before[axis], after[axis] = amounts[i], amounts[i + len(chosen)]
    fill = build.reshape(value, ()) if isinstance(value, Node) else value
    return rearranging.pad(x, tuple(before), tuple(after), mode, fill)


@operator("DepthToSpace")
def depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    expect(mode in ("DCR", "CRD"), f"there is no mode {mode!r}", x)
    return rearranging.depth_to_space(x, blocksize, mode == "DCR")


@operator("SpaceToDepth")
def space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    expect(mode in ("DCR", "CRD"), f"there is no mode {mode!r}", x)
    return rearranging.space_to_depth(x, blocksize, mode == "DCR")
