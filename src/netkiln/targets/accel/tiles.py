"""How a tiling cuts a layer, and what each piece takes of the buffers."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from netkiln.ir.dims import ceil_div
from netkiln.targets.accel import isa
from netkiln.targets.accel.config import Config
from netkiln.targets.accel.layers import Axis, Layer
from netkiln.targets.accel.packing import pack

#: The most rows or columns of a tile, padding included, that the instructions can count.
LONGEST = isa.largest(isa.Store, "width")


class Tiling(NamedTuple):
    """A tile has `rows` x `columns` pixels of the layer's output, after its pool.

    A group of `blocks` blocks of filters passes over all the tiles before the next group starts,
    and reads each tile's input `planes` planes at a time.
    """

    rows: int
    columns: int
    blocks: int
    planes: int


class Cut(NamedTuple):
    """A tile along one axis. Ranges are of output pixels, of accumulators and of the input.

    `early` is how far the first window of the pool starts before the accumulators. The input is
    counted in rows, or in vectors of a row; it may reach into the padding, and the first window
    starts `offset` bytes into it.
    """

    output: range
    sums: range
    early: int
    input: range
    offset: int


class Sizes(NamedTuple):
    """How many tiles there are, and the largest and the total of their output, sums and input."""

    tiles: int
    largest: tuple[int, ...]
    total: tuple[int, ...]


def pieces(start: int, stop: int, most: int) -> Iterator[range]:
    return (range(i, min(i + most, stop)) for i in range(start, stop, most))


class Tiler:
    def __init__(self, layer: Layer, config: Config) -> None:
        self.layer, self.config, rows = layer, config, layer.window[0]
        self.packed = pack(layer, config.block)
        self.sums, self.output = layer.sums, layer.output
        self.blocks = ceil_div(self.output.channels, self.config.block)
        self.depth = layer.source.depth if layer.source else self.config.block
        #: The rows that a window one row high steps over are never loaded.
        self.row_skip = rows.stride if rows.size == 1 and not rows.before + rows.after else 1
        self.rows, self.columns = cache(self._rows), cache(self._columns)
        self.groups, self.widest = cache(self._groups), cache(self._widest)
        self._sides = cache(self._measure)

    def _cuts(self, pool: Axis, length: int, most: int) -> Iterator[tuple[range, range, int]]:
        for output in pieces(0, pool.positions(length), most):
            start, stop = pool.reach(output.start, output.stop)
            yield output, range(max(start, 0), min(stop, length)), max(-start, 0)

    def _rows(self, most: int) -> list[Cut]:
        window = self.layer.window[0] if self.row_skip == 1 else Axis()
        return [
            Cut(output, sums, early, range(*window.reach(sums.start, sums.stop)), 0)
            for output, sums, early in self._cuts(self.layer.pool[0], self.sums.height, most)
        ]

    def _columns(self, most: int) -> list[Cut]:
        block, window, cuts = self.config.block, self.layer.window[1], []
        for output, sums, early in self._cuts(self.layer.pool[1], self.sums.width, most):
            first, last = (
                (x * window.stride - window.before) * self.depth for x in (sums[0], sums[-1])
            )
            vectors = range(first // block, ceil_div(last + self.packed.reach, block))
            cuts.append(Cut(output, sums, early, vectors, first % block))
        return cuts

    def _groups(self, most: int) -> list[tuple[range, range, int]]:
        """Each group's blocks, the planes that they read, and their count of weight tiles."""
        groups = []
        for blocks in pieces(0, self.blocks, most):
            own = [filters.plane for filters in self.packed.blocks[blocks.start : blocks.stop]]
            first = min((int(planes[0]) for planes in own), default=0)
            last = max((int(planes[-1]) for planes in own), default=-1)
            groups.append((blocks, range(first, last + 1), sum(map(len, own))))
        return groups

    def _widest(self, blocks: int) -> int:
        """The most planes that one group reads."""
        return max(len(planes) for _, planes, _ in self.groups(blocks))

    def _measure(self, axis: int, most: int) -> Sizes:
        cuts = (self.rows, self.columns)[axis](most)
        sides = list(zip(*((len(c.output), len(c.sums), len(c.input)) for c in cuts), strict=True))
        return Sizes(len(cuts), tuple(map(max, sides)), tuple(map(sum, sides)))

    def areas(self, tiling: Tiling) -> Sizes:
        down, across = self._sides(0, tiling.rows), self._sides(1, tiling.columns)
        images = self.output.batch
        return Sizes(
            images * down.tiles * across.tiles,
            tuple(a * b for a, b in zip(down.largest, across.largest, strict=True)),
            tuple(images * a * b for a, b in zip(down.total, across.total, strict=True)),
        )

    def needs(self, tiling: Tiling) -> dict[str, int]:
        """The entries of each buffer that one tile holds at once."""
        output, sums, read = self.areas(tiling).largest
        widest, skip = self.widest(tiling.blocks), self.layer.skip
        return {
            "acc": sums * (tiling.blocks if tiling.planes < widest else 1) if widest else 0,
            "input": read * min(tiling.planes, widest),
            "skip": output * skip.size if skip else 0,
        }

    def overflow(self, tiling: Tiling) -> str | None:
        """What keeps this tiling from running, if anything does."""
        for name, entries in self.needs(tiling).items():
            needed, size = entries * self.config.entry_bytes(name), self.config.bytes(name)
            if needed > size:
                return (
                    f"overflows the {name} buffer by {needed - size:,} bytes: "
                    f"it needs {needed:,}, and the buffer holds {size:,}"
                )
        longest = max(*self._sides(0, tiling.rows).largest, *self._sides(1, tiling.columns).largest)
        if longest > LONGEST:
            return f"has a side of {longest:,}, and instructions count only to {LONGEST:,}"
        return None
