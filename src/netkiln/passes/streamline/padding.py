"""Zero padding of an affine form, as padding of its integers."""

from dataclasses import replace

import numpy as np

from netkiln.ir import Array, Node, Range, dims
from netkiln.ops import Requantize, Window, build
from netkiln.ops.quantized import narrowest
from netkiln.passes import broadcasting
from netkiln.passes.streamline.affine_forms import whole
from netkiln.passes.streamline.operands import INT16_VALUES, MAX_BITS

#: How many parts a level is cut into, at most, so that one of them is zero.
_MAX_PARTS = 16


def with_zero_padding(
    x: Node, window: Window, gain: Array, offset: Array
) -> tuple[Node, Window] | None:
    """`x` padded with the level that stands for zero, if there is one, and the window left."""
    if not window.is_padded or not offset.any():
        return x, window
    if (
        padded := padded_with(x, window.padding.before, window.padding.after, gain, offset)
    ) is None:
        return None
    none = (0,) * len(window.size)
    return padded, replace(window, before=none, after=none)


def padded_with(
    x: Node, before: dims.Shape, after: dims.Shape, gain: Array, offset: Array
) -> Node | None:
    """`x` padded with the level at which `gain * x + offset` is zero."""
    zero = whole(-offset / gain) if gain.all() else None
    if zero is None or (zero := broadcasting.compact(zero)).size > 1:
        return None
    values = x.range | Range(zero.item(), zero.item())
    if values.bits > max(MAX_BITS, x.range.bits):
        return None
    wide = x if values.within(Range.of_type(x.dtype)) else build.cast(x, narrowest(values))
    return build.pad(wide, before, after, zero.item())


def centred_finely(x: Node, gain: Array, offset: Array) -> tuple[Node, int] | None:
    """`(x + offset / gain) * parts`, and the fewest `parts` that make integers of it.

    Zero then pads it, though it lies between the levels of `x`, or differs from channel to channel.
    """
    if not gain.all():
        return None
    shift = broadcasting.compact((offset / gain).reshape(-1))
    for parts in range(1, _MAX_PARTS + 1):
        if (bias := whole(shift * parts)) is not None:
            low, high = x.range.low * parts + bias.min(), x.range.high * parts + bias.max()
            if not (levels := Range(int(low), int(high))).within(INT16_VALUES):
                return None
            numbers = (build.constant(n, np.int64) for n in ([[parts]], bias, [0]))
            return Requantize(levels, narrowest(levels))(x, *numbers), parts
    return None


def filled(x: Node, level: int) -> Node:
    """A tensor like `x`, all of one level. It is no constant, so products of it are not stored."""
    numbers = (build.constant(n, np.int64) for n in ([[0]], [level], [0]))
    return Requantize(Range(0, level), narrowest(Range(0, level)))(x, *numbers)
