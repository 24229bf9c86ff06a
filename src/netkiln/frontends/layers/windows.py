"""Convolutions and pools."""

from dataclasses import replace
from itertools import groupby, product
from math import gcd, prod

from netkiln.frontends.layers.arithmetic import narrowed, root_of_powers, widened
from netkiln.frontends.layers.rearranging import extend
from netkiln.ir import Node, Shape, dims
from netkiln.ops import Conv, Gather, Iota, Pool, Window, build
from netkiln.ops.build import add, apply, mul, positions, reshape, transpose
from netkiln.ops.shapes import expect
from netkiln.passes.streamline.affine_forms import Affine

_MOST_PHASES = 1 << 20


def channels_last(x: Node) -> Node:
    return build.move_axis(x, 1, -1)


def channels_first(x: Node) -> Node:
    return build.move_axis(x, -1, 1)


def with_padding(window: Window, totals: Shape, heavy_end: bool) -> Window:
    """`window` with each axis's total padding halved; an odd one goes last if `heavy_end`."""
    light = tuple(total // 2 for total in totals)
    heavy = tuple(total - total // 2 for total in totals)
    before, after = (light, heavy) if heavy_end else (heavy, light)
    return replace(window, before=before, after=after)


def same_padding(window: Window, space: Shape, heavy_end: bool = True) -> Window:
    """`window`, padded to take `ceil(size / stride)` positions on each axis."""
    totals = tuple(
        dims.maximum((dims.ceil_div(n, stride) - 1) * stride + span - n, 0)
        for n, span, stride in zip(space, window.spans, window.strides, strict=True)
    )
    return with_padding(window, totals, heavy_end)


def overhanging(window: Window, space: Shape) -> Window:
    """`window`, padded for one last, partial position wherever that starts inside the input."""
    after = []
    axes = zip(space, window.spans, window.strides, window.before, window.after, strict=True)
    for n, span, stride, front, back in axes:
        last = dims.minimum(
            dims.ceil_div(front + n + back - span, stride), (front + n - 1) // stride
        )
        after.append(dims.maximum(last * stride + span - front - n, back))
    return replace(window, after=tuple(after))


def _biased(y: Node, bias: Node | None) -> Node:
    if bias is None:
        return y
    expect(bias.shape == y.shape[-1:], f"the bias needs {y.shape[-1]} values, one a filter", bias)
    return build.add(y, bias)


def conv(x: Node, w: Node, bias: Node | None, window: Window, groups: int = 1) -> Node:
    """`w` is `[filters, channels in a group, *window]`."""
    weights = transpose(w, (*range(2, w.rank), 1, 0))
    return channels_first(_biased(Conv(window, groups)(channels_last(x), weights), bias))


def transposed_space(window: Window, space: Shape) -> Shape:
    """The spatial shape of a transposed convolution's output."""
    axes = zip(space, window.spans, window.strides, window.before, window.after, strict=True)
    return tuple((n - 1) * stride + span - front - back for n, span, stride, front, back in axes)


def conv_transpose(x: Node, w: Node, bias: Node | None, window: Window, groups: int = 1) -> Node:
    """`w` is `[channels, filters in a group, *window]`. Padding crops the output; if negative,
    it extends it.

    Output `q * stride + phase` depends only on the taps `t * stride + phase`, so plain convolutions
    compute the phases as extra filters, which are then interleaved. Phases with the same taps share
    a convolution. Where the input is quantised they all do, with zeros for the taps that some lack:
    otherwise those zeros would turn an infinity into NaN.
    """
    expect(groups > 0 and w.shape[0] % groups == 0, f"cannot form {groups} groups", x, w)
    rank, strides, space = len(window.size), window.strides, x.shape[2:]
    expect(prod(strides) <= _MOST_PHASES, f"its strides multiply to over {_MOST_PHASES:,}", x)
    wanted = transposed_space(window, space)
    dilations = tuple(d if s == 1 else 1 for d, s in zip(window.dilations, strides, strict=True))
    weights = _phase_weights(w, window, groups)
    taps, is_quantized = dims.static(weights.shape[:rank]), Affine.of(x) is not None

    before, after, skipped, used = [], [], [], []
    for axis, stride in enumerate(strides):
        whole, crop = range(taps[axis]), window.before[axis]
        used.append([whole] * stride if is_quantized else _phase_taps(window, axis, len(whole)))
        reach = whole[-1] * dilations[axis]
        first = max(own[0] for own in used[-1] if own)
        spare = max(whole[-1] - own[-1] for own in used[-1] if own)
        before.append(dims.maximum(reach - crop // stride, first))
        after.append(dims.maximum(dims.ceil_div(crop + wanted[axis], stride) - space[axis], spare))
        skipped.append(crop - (reach - before[axis]) * stride)
    plain = Window(taps, (1,) * rank, dilations, tuple(before), tuple(after))

    pieces, start = [], 0
    for own_taps, phases in groupby(product(*used)):
        count = len(list(phases))
        own_weights = build.narrow(weights, -2, start, count)
        pieces.append(_phases(channels_last(x), own_weights, plain, own_taps))
        start += count
    y = build.concat(pieces, -1)

    batch, *coarse = y.shape[: rank + 1]
    y = reshape(y, (batch, *coarse, groups, *strides, w.shape[1]))
    pairs = (i for axis in range(1, rank + 1) for i in (axis, axis + rank + 1))
    y = transpose(y, (0, *pairs, rank + 1, y.rank - 1))
    fine = (n * stride for n, stride in zip(coarse, strides, strict=True))
    y = reshape(y, (batch, *fine, groups * w.shape[1]))
    for axis in range(rank):
        y = build.narrow(y, axis + 1, skipped[axis], wanted[axis])
    return channels_first(_biased(y, bias))


def _phase_taps(window: Window, axis: int, taps: int) -> list[range]:
    """For each phase along `axis`, which of the `taps` in `_phase_weights` are its own."""
    stride = window.strides[axis]
    gap = window.dilations[axis] if stride > 1 else 1
    found: list[list[int]] = [[] for _ in range(stride)]
    for at in range((window.size[axis] - 1) * gap, -1, -gap):
        found[at % stride].append(taps - 1 - at // stride)
    return [
        range(own[0], own[-1] + 1, gap // gcd(gap, stride)) if own else range(0) for own in found
    ]


def _phases(x: Node, weights: Node, window: Window, taps: tuple[range, ...]) -> Node:
    """The convolution with these `taps` of `window`. If there are groups, they have an axis."""
    *_, channels, groups, phases, filters = weights.shape
    lead = (x.shape[0], *window.positions(x.shape[1:-1]))
    shape = (*lead, *[groups] * (groups != 1), phases * filters)
    if not all(taps):
        return build.broadcast(build.like(0, x), shape)
    axes = []
    for axis, own in enumerate(taps):
        weights = build.narrow(weights, axis, own[0], len(own), own.step)
        before = window.before[axis] - own[0]
        after = window.after[axis] - (window.size[axis] - 1 - own[-1])
        axes.append((len(own), 1, window.dilations[axis] * own.step, before, after))
    weights = reshape(weights, (*map(len, taps), channels, groups * phases * filters))
    return reshape(Conv(Window(*zip(*axes, strict=True)), dims.estimate(groups))(x, weights), shape)


def _phase_weights(w: Node, window: Window, groups: int) -> Node:
    """`[*taps, channels in a group, groups, phases, filters in a group]`, the taps reversed."""
    channels, filters, *_ = w.shape
    w = reshape(w, (groups, channels // groups, *w.shape[1:]))
    for i in reversed(range(len(window.size))):
        axis, stride = i + 3, window.strides[i]
        head, tail = w.shape[:axis], w.shape[axis + 1 :]
        size, gap = window.size[i], window.dilations[i] if stride > 1 else 1
        span = (size - 1) * gap + 1
        taps = dims.ceil_div(span, stride)
        w = extend(reshape(w, (*head, size, 1, *tail)), axis + 1, gap)
        w = build.narrow(reshape(w, (*head, size * gap, *tail)), axis, 0, span)
        w = reshape(extend(w, axis, taps * stride), (*head, taps, stride, *tail))
        w = build.flip(w, axis)
    order = (*range(3, w.rank, 2), 1, 0, *range(4, w.rank, 2), 2)
    shape = (*w.shape[3::2], channels // groups, groups, prod(window.strides), filters)
    return reshape(transpose(w, order), shape)


def max_pool(x: Node, window: Window, ceil: bool = False) -> Node:
    window = overhanging(window, x.shape[2:]) if ceil else window
    return channels_first(Pool("max", window)(channels_last(x)))


def window_places(window: Window, space: Shape) -> list[Node]:
    """For each axis, where in the padded input the elements of `[*window, *positions]` lie."""
    shape, rank = (*window.size, *window.positions(space)), len(space)
    return [
        add(mul(positions(shape, axis), dilation), mul(positions(shape, rank + axis), stride))
        for axis, (dilation, stride) in enumerate(
            zip(window.dilations, window.strides, strict=True)
        )
    ]


def max_pool_indices(x: Node, window: Window, ceil: bool, column_major: bool) -> Node:
    """Where in the flattened `x` each result of `max_pool` stands: the first, on a tie."""
    best, space, rank = max_pool(x, window, ceil), x.shape[2:], x.rank - 2
    window = overhanging(window, space) if ceil else window
    pixels = dims.product(space)
    numbers = reshape(Iota(pixels)(), space)
    places = Gather(0)(
        build.pad(numbers, window.before, window.after, pixels), *window_places(window, space)
    )
    seen = Gather(2)(reshape(x, (*x.shape[:2], pixels)), build.minimum(places, pixels - 1))
    best = reshape(best, (*x.shape[:2], *[1] * rank, *best.shape[2:]))
    wins = apply("or", apply("eq", seen, best), apply("not", apply("eq", seen, seen)))
    first = build.reduce("min", build.where(wins, places, pixels), range(2, 2 + rank))
    first = build.minimum(reshape(first, (*x.shape[:2], *first.shape[2 + rank :])), pixels - 1)
    if column_major:
        transposed = transpose(reshape(Iota(pixels)(), space[::-1]), reversed(range(rank)))
        first = Gather(0)(reshape(transposed, (pixels,)), first)
    image = reshape(Iota(x.shape[0] * x.shape[1])(), (*x.shape[:2], *[1] * rank))
    return add(first, mul(image, pixels))


def average_pool(x: Node, window: Window, ceil: bool = False, count_padding: bool = False) -> Node:
    """What `ceil` adds beyond the padding never counts."""
    space = x.shape[2:]
    whole = counting = overhanging(window, space) if ceil else window
    sums = Pool("add", whole)(widened(channels_last(x)))
    if count_padding:
        overhang = tuple(a - b for a, b in zip(whole.after, window.after, strict=True))
        counting = replace(whole, before=(0,) * len(space), after=overhang)
        space = window.padded(space)
    counts = build.like(prod(window.size), sums)
    if counting.is_padded:
        counts = Pool("add", counting)(build.broadcast(build.like(1, sums), (1, *space, 1)))
    return channels_first(narrowed(build.div(sums, counts), x.dtype))


def lp_pool(x: Node, window: Window, p: float, ceil: bool = False) -> Node:
    window = overhanging(window, x.shape[2:]) if ceil else window
    return channels_first(root_of_powers(channels_last(x), p, Pool("add", window)))
