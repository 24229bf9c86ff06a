"""How a channel-first convolution is cut up, and what that costs.

A band of the input is staged in planes, one a channel, so that what a weight multiplies for all
the band's pixels is one run of memory. A weight is then a value and an offset; a zero is absent.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from netkiln.ir import Array
from netkiln.ir.dims import ceil_div
from netkiln.targets.cpu import cost
from netkiln.targets.cpu.gemm.problem import evened
from netkiln.targets.cpu.machine import Machine

#: The most filters that are finished together.
MAX_GROUP = 64
#: A sum that is too long for one chain goes in chains of this many terms.
CHAIN = 1024
_MAX_VECTORS = 12
_MAX_COPIES = 3
_MAX_STAGED = 1 << 24


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a band of `count` outputs.

    Taps a whole number of strides apart share a plane, at a shift. If `copied`, each tap has its
    own, so that no shift breaks the vectors' alignment.
    """

    taps: int
    stride: int
    dilation: int
    count: int = 1
    copied: bool = False

    def _start(self, tap: int) -> int:
        return tap * self.dilation if self.copied else tap * self.dilation % self.stride

    @property
    def starts(self) -> list[int]:
        """The first input of each plane."""
        return sorted({self._start(tap) for tap in range(self.taps)})

    def plane(self, tap: int) -> int:
        return self.starts.index(self._start(tap))

    def shift(self, tap: int) -> int:
        return (tap * self.dilation - self._start(tap)) // self.stride

    @property
    def length(self) -> int:
        return self.count + self.shift(self.taps - 1)

    @property
    def reach(self) -> int:
        """The inputs that the planes are cut from."""
        return self.starts[-1] + (self.length - 1) * self.stride + 1


@dataclass(frozen=True)
class Scheme:
    """A register tile is `block` filters by `vectors` vectors of `lanes` pixels. A work item is one
    band, for one of `parts` shares of the filters."""

    down: Axis
    across: Axis
    block: int
    vectors: int
    lanes: int
    parts: int = 1
    #: The zeros that end one line and also start the next.
    shared: int = 0

    @property
    def pitch(self) -> int:
        return self.across.length - self.shared

    @property
    def stage_pitch(self) -> int:
        return self.across.reach - self.shared

    @property
    def pixels(self) -> int:
        """From the band's first pixel to its last, with the gaps between lines."""
        return (self.down.count - 1) * self.pitch + self.across.count

    @property
    def tiles(self) -> int:
        return ceil_div(self.pixels, self.vectors * self.lanes)

    @property
    def span(self) -> int:
        return self.tiles * self.vectors * self.lanes

    @property
    def planes(self) -> int:
        return len(self.down.starts) * len(self.across.starts)

    @property
    def is_staged_in_place(self) -> bool:
        return self.planes == self.down.stride == self.across.stride == 1

    def spaced(self, floats: int) -> int:
        """Room for a vector to overrun, in an odd number of vectors: they use all cache sets."""
        return floats if self.lanes == 1 else (ceil_div(floats, self.lanes) + 1 | 1) * self.lanes

    @property
    def plane_size(self) -> int:
        return self.spaced(self.down.length * self.pitch + self.shared)

    @property
    def stage_size(self) -> int:
        return self.spaced(self.down.reach * self.stage_pitch + self.shared)

    def offsets(self, channels: int) -> Array:
        """Where the run of each `[tap down, tap across, channel]` starts."""
        down, across = self.down, self.across
        taps = [
            (down.plane(u) * len(across.starts) + across.plane(v)) * self.plane_size
            + down.shift(u) * self.pitch
            + across.shift(v)
            for u, v in product(range(down.taps), range(across.taps))
        ]
        return np.add.outer(taps, np.arange(channels) * self.planes * self.plane_size).reshape(-1)


@dataclass(frozen=True)
class Work:
    """The sizes of a convolution. `kept` counts its blocks of `block` filters that are not zero.

    `margin` is the padding on both sides of a line, if its width is fixed.
    """

    images: int
    height: int
    width: int
    channels: int
    filters: int
    block: int
    kept: int
    margin: int
    is_channels_last: bool


def best(down: Axis, across: Axis, work: Work, machine: Machine) -> tuple[float, Scheme] | None:
    schemes = _schemes(down, across, work, machine)
    found = ((_cycles(scheme, work, machine), scheme) for scheme in schemes)
    return min(found, key=lambda pair: pair[0], default=None)


def _schemes(down: Axis, across: Axis, work: Work, machine: Machine) -> Iterator[Scheme]:
    pixels, block = work.height * work.width, work.block
    lanes = 1 if pixels == 1 else min(machine.lanes, max(1 << (pixels - 1).bit_length(), 4))
    spare = machine.isa.registers - 1
    most = min(max(spare // (block + 1), (spare - block) // block, 1), _MAX_VECTORS)
    if block > 8 and lanes > 1:
        return
    widths = {min(work.width, most * lanes * turns) for turns in (1, 2, 4, 8)}
    widths |= {ceil_div(evened(work.width, width), lanes) * lanes for width in widths}
    widths |= {width for width in (2 * lanes, 4 * lanes, 8 * lanes) if work.width % width == 0}
    heights = {evened(work.height, n) for n in (1, 2, 3, 4, 6, 8, 12, 16, 32)}
    copies = [(False, False), (False, True), (True, True)]
    for height, width, (rows, columns) in product(sorted(heights), sorted(widths), copies):
        if (rows and down.taps > _MAX_COPIES) or (columns and across.taps > _MAX_COPIES):
            continue
        cut = replace(down, count=height, copied=rows), replace(across, count=width, copied=columns)
        scheme = Scheme(*cut, block, 1, lanes)
        if scheme.is_staged_in_place and width == work.width:
            scheme = replace(scheme, shared=min(work.margin, scheme.pitch - width))
        bands = work.images * ceil_div(work.height, height) * ceil_div(work.width, width)
        parts = min(ceil_div(machine.threads, bands), ceil_div(work.filters, 64))
        if work.channels * scheme.planes * scheme.plane_size <= _MAX_STAGED:
            vectors = evened(scheme.tiles, most)
            yield replace(scheme, vectors=vectors, parts=parts)


def _cycles(scheme: Scheme, work: Work, machine: Machine) -> float:
    down, across, lanes, vectors = scheme.down, scheme.across, scheme.lanes, scheme.vectors
    bands = work.images * ceil_div(work.height, down.count) * ceil_div(work.width, across.count)
    held = 4 * work.channels * scheme.planes * scheme.plane_size
    missed = max(0, 1 - cost.FIRST_CACHE / held) * (1 if held <= machine.isa.cache else 2)
    # What moving one vector in or out takes. Half of all layers also transpose it.
    ragged = work.width % across.count != 0 or across.count % lanes != 0
    moving = (3 if lanes == 16 else 2) + missed + ragged
    # The sums that wait to be transposed should stay near. Without taps, that is most of the work.
    near = cost.FIRST_CACHE if down.taps == across.taps == 1 else machine.isa.cache // 2
    if work.is_channels_last and held + 4 * min(work.filters, MAX_GROUP) * scheme.span > near:
        moving += 1
    # Without taps, a layer between channels-last neighbours is mostly transposing.
    moving += 1.5 * (work.is_channels_last and down.taps == across.taps == 1)
    staging = moving * down.reach * ceil_div(across.reach, lanes) + 2
    if not scheme.is_staged_in_place:
        copies = scheme.planes * down.length * ceil_div(scheme.pitch, lanes)
        staging += (1 + missed / 2) * copies * across.stride

    # A vector that straddles two cache lines takes two loads.
    shifts = product(map(down.shift, range(down.taps)), map(across.shift, range(across.taps)))
    askew = sum((u * scheme.pitch + v) % lanes != 0 for u, v in shifts) / (down.taps * across.taps)
    loads = vectors * (1 + 1.5 * askew * lanes / 16) + work.block + 1
    rows = ceil_div(work.filters, work.block)
    # The weights of one row of blocks that share a plane find it in the first cache.
    fresh = min(1, 2 * work.channels * scheme.planes * rows / max(work.kept, 1))
    fetching = missed * fresh * 4 * lanes * (vectors + askew) / cost.NEAR_RATE
    arithmetic = max(work.block * vectors, cost.IN_FLIGHT) / 2
    step = max(arithmetic, loads / 2 + fetching / 4, fetching * 0.7) + 0.5 if lanes > 1 else 4
    products = scheme.tiles * (work.kept * step + rows * (16 + work.block * vectors / 2))
    finish = moving * work.filters * down.count * ceil_div(across.count, lanes) if lanes > 1 else 0
    item = work.channels * staging + (products + finish) / scheme.parts + 100
    total = item * cost.shared(bands * scheme.parts, machine.threads)
    return cost.streamed(total, work.kept * (4 * work.block + 2), machine)
