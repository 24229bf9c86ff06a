"""How a Winograd convolution is cut up, and what that costs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import TypeAlias

from netkiln.ir import Dim, Shape, dims
from netkiln.ir.dims import ceil_div
from netkiln.targets.cpu import cost
from netkiln.targets.cpu.gemm.problem import Tile, evened
from netkiln.targets.cpu.kernels import cook_toom
from netkiln.targets.cpu.kernels.cook_toom import Transform
from netkiln.targets.cpu.machine import Machine

_MAX_ROWS = 16
#: A late tile goes through every line of points with this many channels' weights, while in cache.
LATE_RUN = 32
#: The registers in which it transforms them.
_LATE_REGISTERS = 8
#: A smaller band does not earn back the staging of its weights.
_LEAST_STAGED = 8
#: An image of this many pixels has patches enough for a band.
_LONE_PIXELS = 48

#: A scheme's tile, band, parts and late.
_Cut: TypeAlias = tuple[Tile, int, int, int]


@dataclass(frozen=True)
class Axis(Transform):
    """A patch's inputs and outputs lie `dilation` apart, so that many patches interleave.

    With a `stride`, the `size` taps are dealt out to `phases` filters, which add to the depth.
    """

    size: int
    dilation: int
    stride: int
    phases: int

    @staticmethod
    def of(size: int, dilation: int, stride: int) -> "Axis":
        """A window's axis, one output a patch."""
        taps, phases = ceil_div(size, stride), min(size, stride)
        return Axis(1, taps, size, dilation if size > 1 else 1, stride, phases)

    def patches(self, size: Dim) -> Dim:
        return ceil_div(size, self.outputs * self.dilation) * self.dilation

    def first(self, patch: Dim) -> Dim:
        return patch + patch // self.dilation * self.dilation * (self.outputs - 1)


@dataclass(frozen=True)
class Scheme:
    """A work item is `band` patches, for one of `parts` shares of the filters.

    The weights are stored at the points, or else plain. Where patches are few, a tile then takes
    them to the points in its registers, `late` points of a line at a time. Where they are many,
    each line of points is `staged` in scratch memory before its tiles run.
    """

    down: Axis
    across: Axis
    tile: Tile
    band: int
    parts: int
    late: int = 0
    staged: bool = False

    @property
    def is_plain(self) -> bool:
        return self.staged or self.late > 0

    @property
    def points(self) -> int:
        return self.down.points * self.across.points

    @property
    def stored(self) -> int:
        """The floats that one channel's weights take in one filter."""
        return self.down.taps * self.across.taps if self.is_plain else self.points


@dataclass(frozen=True)
class Work:
    """The sizes of a convolution. `depth` counts the terms of each point's sum, which
    lie in runs of `channels`."""

    images: int
    space: tuple[int, ...]
    axes: tuple[Axis, ...]
    depth: int
    channels: int
    filters: int


def goes_by_image(shape: Shape) -> bool:
    """An open batch is often 1. So if images are large enough, each is cut up as if alone."""
    pixels = dims.product(shape[1:-1])
    return not isinstance(shape[0], int) and isinstance(pixels, int) and pixels >= _LONE_PIXELS


def images_of(shape: Shape) -> tuple[Shape, Shape]:
    """The axes before the transformed ones, and those: a line is an image of one row."""
    return (shape[:1], (1, shape[1])) if len(shape) == 3 else (shape[:-3], shape[-3:-1])


def load_lanes(channels: int, machine: Machine) -> int:
    return min(machine.lanes, 1 << channels.bit_length() - 1)


@cache
def best(work: Work, machine: Machine) -> list[tuple[float, Scheme]]:
    """The fastest scheme, with its cycles, for each size that the weights may be stored at."""
    found, (height, width) = dict[int, tuple[float, Scheme]](), work.space
    for down, across in product(*map(_lengths, work.axes)):
        patches = dims.estimate(work.images, down.patches(height), across.patches(width))
        stored = [Scheme(down, across, *cut) for cut in _cuts(patches, work.filters, machine)]
        late = (Scheme(down, across, *cut) for cut in _late_cuts(patches, across, work, machine))
        tall = (x for x in stored if x.band >= _LEAST_STAGED)
        wide = (x for x in tall if x.tile.vectors > 1 or work.filters <= machine.lanes)
        staged = (replace(x, staged=True) for x in wide)
        for scheme in (*stored, *late, *staged):
            cycles = _cycles(scheme, patches, work, machine)
            if scheme.stored not in found or cycles < found[scheme.stored][0]:
                found[scheme.stored] = (cycles, scheme)
    return list(found.values())


def _lengths(axis: Axis) -> list[Axis]:
    outputs = range(2, cook_toom.MAX_POINTS - axis.taps + 2) if axis.taps > 1 else [1]
    return [replace(axis, outputs=count) for count in outputs]


def _cuts(patches: int, filters: int, machine: Machine) -> Iterator[_Cut]:
    for vectors in range(1, 5):
        tallest = min((machine.isa.registers - 1) // vectors - 1, _MAX_ROWS)
        panels = ceil_div(filters, vectors * machine.lanes)
        counts = {ceil_div(patches, tallest * turns) for turns in (1, 2, 3, 4, 6, 8)}
        counts |= {cost.shared(count, machine.threads) for count in counts}
        for band in sorted({ceil_div(patches, count) for count in counts}):
            tile = Tile(evened(band, tallest), vectors, machine.lanes)
            for parts in sorted(
                {1, min(ceil_div(machine.threads, ceil_div(patches, band)), panels)}
            ):
                yield tile, band, parts, 0


def _late_cuts(patches: int, across: Axis, work: Work, machine: Machine) -> Iterator[_Cut]:
    panels = ceil_div(work.filters, machine.lanes)
    for late in sorted({min(2, across.points), across.points}):
        tallest = min((machine.isa.registers - _LATE_REGISTERS) // late, _MAX_ROWS)
        for most in (tallest, 2 * tallest, 4 * tallest):
            bands = ceil_div(patches, most)
            band, parts = ceil_div(patches, bands), min(ceil_div(machine.threads, bands), panels)
            yield Tile(evened(band, tallest), 1, machine.lanes), band, parts, late


@cache
def _operations(down: Axis, across: Axis) -> tuple[int, int]:
    """The vector operations that take one patch to the points, and back."""
    there = down.points * across.operations[0] + across.points * down.operations[0]
    return there, down.points * across.operations[1] + across.outputs * down.operations[1]


def _step(scheme: Scheme, rows: int) -> float:
    """The cycles for one channel of a tile's rows, at every point."""
    if not scheme.late:
        return scheme.points * cost.step(rows, scheme.tile.vectors)
    down, across = scheme.down, scheme.across
    groups = ceil_div(across.points, scheme.late)
    sums = groups * down.points * max(rows * scheme.late, cost.IN_FLIGHT) * (1 + 2 / LATE_RUN)
    spreading = groups * across.taps * down.operations[2] + down.points * across.operations[2]
    # Every sum loads an input, which only the widest vectors do in the same instruction.
    return (sums + spreading) * (0.57 if scheme.tile.lanes == 16 else 0.72)


def _cycles(scheme: Scheme, patches: int, work: Work, machine: Machine) -> float:
    tile, band, points, depth = scheme.tile, scheme.band, scheme.points, work.depth
    bands, panels = ceil_div(patches, band), ceil_div(work.filters, tile.columns)
    loads = depth // work.channels * ceil_div(work.channels, load_lanes(work.channels, machine))
    there, back = _operations(scheme.down, scheme.across)
    held = 4 * points * band * (depth + tile.columns)
    weights = 4 * scheme.stored * depth * panels * tile.columns
    # A vector is stored and loaded once on each side of the products.
    moving = 1.0 if held <= cost.FIRST_CACHE else 1.5 if held <= machine.isa.cache * 3 // 4 else 3.0
    moving *= max(machine.lanes, 8) / 16
    whole, left = divmod(band, tile.rows)
    steps = whole * _step(scheme, tile.rows) + (left > 0) * _step(scheme, left)
    products = depth * steps + points * ((whole + (left > 0)) * 12 + band * tile.vectors * moving)
    if scheme.staged:
        moved = scheme.down.points * scheme.stored + 2 * points
        products += depth * tile.vectors * moved * max(machine.lanes, 12) / 16
    outputs = scheme.down.outputs * scheme.across.outputs
    finish = band * tile.vectors * (back / 2 + points / 2 + 1.5 * outputs)
    fetches = 1 if held + weights <= machine.isa.cache else bands
    items, share = bands * scheme.parts, ceil_div(panels, scheme.parts)
    again = replace(machine, weight_rate=cost.NEAR_RATE * 3 // 4)
    first = cost.streamed(products, weights / panels, machine)
    later = cost.streamed(products, weights / panels * (fetches > 1), again)
    panel = (first + (bands - 1) * later) / bands + finish
    item = band * loads * (there / 2 + points * moving) + share * panel
    return item * cost.shared(items, machine.threads)
