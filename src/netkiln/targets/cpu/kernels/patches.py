"""How a Winograd convolution is cut up, and what that costs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import TypeAlias

from netkiln.ir import Dim, dims
from netkiln.targets.cpu import cost
from netkiln.targets.cpu.kernels import toom
from netkiln.targets.cpu.kernels.tiles import Tile
from netkiln.targets.cpu.kernels.toom import Transform
from netkiln.targets.cpu.machine import Machine

_MAX_ROWS = 16
#: A late tile goes through every line of points with this many channels' weights, while in cache.
LATE_RUN = 32
#: The registers in which it transforms them.
_LATE_REGISTERS = 8
#: A smaller band does not earn back the staging of its weights.
_LEAST_STAGED = 8

#: A scheme's tile, band, parts and late.
_Cut: TypeAlias = tuple[Tile, int, int, int]


@dataclass(frozen=True)
class Axis(Transform):
    """A patch's inputs and outputs lie `dilation` apart, so that many patches interleave.

    With a `stride`, the filter is dealt out to `phases` shorter ones, which add to the depth.
    """

    dilation: int = 1
    stride: int = 1
    phases: int = 1

    @staticmethod
    def of(size: int, dilation: int, stride: int) -> "Axis":
        """A window's axis, one output a patch."""
        return Axis(1, -(-size // stride), dilation if size > 1 else 1, stride, min(size, stride))

    def patches(self, size: Dim) -> Dim:
        return dims.ceil_div(size, self.outputs * self.dilation) * self.dilation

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
    outputs = range(2, toom.MAX_POINTS - axis.taps + 2) if axis.taps > 1 else [1]
    return [replace(axis, outputs=count) for count in outputs]


def _cuts(patches: int, filters: int, machine: Machine) -> Iterator[_Cut]:
    for vectors in range(1, 5):
        tallest = min((machine.registers - 1) // vectors - 1, _MAX_ROWS)
        panels = -(-filters // (vectors * machine.lanes))
        counts = {-(-patches // (tallest * turns)) for turns in (1, 2, 3, 4, 6, 8)}
        counts |= {cost.shared(count, machine.threads) for count in counts}
        for band in sorted({-(-patches // count) for count in counts}):
            tile = Tile(-(-band // -(-band // tallest)), vectors, machine.lanes)
            for parts in sorted({1, min(-(-machine.threads // -(-patches // band)), panels)}):
                yield tile, band, parts, 0


def _late_cuts(patches: int, across: Axis, work: Work, machine: Machine) -> Iterator[_Cut]:
    panels = -(-work.filters // machine.lanes)
    for late in sorted({min(2, across.points), across.points}):
        tallest = min((machine.registers - _LATE_REGISTERS) // late, _MAX_ROWS)
        for most in (tallest, 2 * tallest, 4 * tallest):
            bands = -(-patches // most)
            band, parts = -(-patches // bands), min(-(-machine.threads // bands), panels)
            yield Tile(-(-band // -(-band // tallest)), 1, machine.lanes), band, parts, late


@cache
def _operations(down: Axis, across: Axis) -> tuple[int, int]:
    """The vector operations that take one patch to the points, and back."""
    there = down.points * toom.operations(across.forward())
    back = down.points * toom.operations(across.backward())
    there += across.points * toom.operations(down.forward())
    return there, back + across.outputs * toom.operations(down.backward())


@cache
def _spreading(axis: Axis) -> int:
    return toom.operations(axis.spread())


def _step(scheme: Scheme, rows: int) -> float:
    """The cycles for one channel of a tile's rows, at every point."""
    if not scheme.late:
        return scheme.points * cost.step(rows, scheme.tile.vectors)
    down, across = scheme.down, scheme.across
    groups = -(-across.points // scheme.late)
    sums = groups * down.points * max(rows * scheme.late, cost.IN_FLIGHT) * (1 + 2 / LATE_RUN)
    spreading = groups * across.taps * _spreading(down) + down.points * _spreading(across)
    # Every sum loads an input, which only the widest vectors do in the same instruction.
    return (sums + spreading) * (0.57 if scheme.tile.lanes == 16 else 0.72)


def _cycles(scheme: Scheme, patches: int, work: Work, machine: Machine) -> float:
    tile, band, points, depth = scheme.tile, scheme.band, scheme.points, work.depth
    bands, panels = -(-patches // band), -(-work.filters // tile.columns)
    loads = depth // work.channels * -(-work.channels // load_lanes(work.channels, machine))
    there, back = _operations(scheme.down, scheme.across)
    held = 4 * points * band * (depth + tile.columns)
    weights = 4 * scheme.stored * depth * panels * tile.columns
    # A vector is stored and loaded once on each side of the products.
    moving = 1.0 if held <= cost.FIRST_CACHE else 1.5 if held <= machine.cache * 3 // 4 else 3.0
    moving *= max(machine.lanes, 8) / 16
    whole, left = divmod(band, tile.rows)
    steps = whole * _step(scheme, tile.rows) + (left > 0) * _step(scheme, left)
    products = depth * steps + points * ((whole + (left > 0)) * 12 + band * tile.vectors * moving)
    if scheme.staged:
        moved = scheme.down.points * scheme.stored + 2 * points
        products += depth * tile.vectors * moved * max(machine.lanes, 12) / 16
    outputs = scheme.down.outputs * scheme.across.outputs
    finish = band * tile.vectors * (back / 2 + points / 2 + 1.5 * outputs)
    fetches = 1 if held + weights <= machine.cache else bands
    items, share = bands * scheme.parts, -(-panels // scheme.parts)
    again = replace(machine, weight_rate=cost.NEAR_RATE * 3 // 4)
    first = cost.streamed(products, weights / panels, machine)
    later = cost.streamed(products, weights / panels * (fetches > 1), again)
    panel = (first + (bands - 1) * later) / bands + finish
    item = band * loads * (there / 2 + points * moving) + share * panel
    return item * cost.shared(items, machine.threads)
