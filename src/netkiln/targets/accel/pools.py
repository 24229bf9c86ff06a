"""Which pools a store instruction holds, and how larger ones are taken in steps."""

from collections.abc import Iterator

from netkiln.ir.dims import ceil_div
from netkiln.targets.accel import isa
from netkiln.targets.accel.layers import Axes, Axis, Image

SIZE, STRIDE, PADDING = (isa.largest(isa.Store, x) for x in ("window_rows", "stride_rows", "top"))
#: What each step takes off an axis that is too long for one window.
_FOLD = 8


def fits(axis: Axis) -> bool:
    """Whether a store instruction can hold this axis of a pool, and no window is all padding."""
    short = axis.size <= SIZE and axis.stride <= STRIDE and axis.before <= PADDING
    return short and axis.dilation == 1 and max(axis.before, axis.after) < axis.size


def is_whole(axis: Axis, length: int) -> bool:
    """Whether the one window covers the axis exactly."""
    return axis.size == length and axis.dilation == 1 and not axis.before + axis.after


def maximum_steps(axes: Axes, image: Image, room: int) -> Iterator[Axes]:
    """Max pools that in turn give this one: itself, or else some across and then some down.

    A window may cover `room` accumulators.
    """
    down, across = axes
    area = down.size * across.size
    together = down.positions(image.height) * area
    apart = image.height * across.size + down.positions(image.height) * down.size
    if fits(down) and fits(across) and area <= room and together <= 2 * apart:
        yield axes
        return
    yield from ((Axis(), step) for step in _folded(across, image.width, room))
    yield from ((step, Axis()) for step in _folded(down, image.height, room))


def _folded(axis: Axis, length: int, room: int) -> Iterator[Axis]:
    if is_whole(axis, length):
        while length > max(min(SIZE, room), _FOLD):
            yield Axis(_FOLD, _FOLD, after=-length % _FOLD)
            length = ceil_div(length, _FOLD)
        axis = Axis(length)
    if axis != Axis():
        yield axis
