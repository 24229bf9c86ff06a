"""Register tiles: how a matrix product or a convolution is cut up, whatever its element type.

Both are batches of `rows x depth` times `depth x columns`. The right operand is packed into
panels as wide as a tile. The left is read where it lies, through one pointer a row, so a
convolution needs no copy of its windows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from netkiln.codegen import indices
from netkiln.codegen.indices import Index
from netkiln.ir import Array, Dim, Node, Shape, dims
from netkiln.ir.dims import ceil_div
from netkiln.ops import Conv, MatMul, Window, build

#: Float32 sums of this many terms keep the contract even if every rounding errs the same way.
MAX_CHAIN = 4608
#: An open number of rows is costed as this many tiles.
_OPEN_TILES = 20


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    def heights(self, rows: Dim) -> list[int]:
        """Tile heights, tallest first, that add up to `rows` when each is used while it fits."""
        if isinstance(rows, int):
            return [self.rows] * (rows >= self.rows) + [rows % self.rows] * (rows % self.rows > 0)
        return sorted({self.rows, min(self.rows, max(self.rows // 3, 2)), 1}, reverse=True)

    def cycles(self, rows: int, one_tile: Callable[[int, int], float]) -> float:
        """For one panel and `rows` rows, given the cycles for a tile's height and vectors."""
        whole, left = divmod(rows, self.rows)
        return whole * one_tile(self.rows, self.vectors) + (left and one_tile(left, self.vectors))


def fastest(
    tiles: Iterable[Tile], rows: Dim, columns: int, one_tile: Callable[[int, int], float]
) -> Tile:
    def cycles(tile: Tile) -> float:
        count = rows if isinstance(rows, int) else _OPEN_TILES * tile.rows
        return tile.cycles(count, one_tile) / max(count, 1) * ceil_div(columns, tile.columns)

    return min(tiles, key=cycles)


def evened(total: int, most: int) -> int:
    """The size of the fewest pieces of up to `most` that cover `total`, all about equal."""
    return ceil_div(total, ceil_div(total, most))


@dataclass(frozen=True)
class Problem:
    """`window` is that of a convolution whose input is already padded. Its batches are its groups.

    If `by_lines`, they are instead the lines of its result, and the rows are one line's pixels.
    """

    batches: Shape
    rows: Shape
    depth: Dim
    columns: Dim
    window: Window | None = None
    by_lines: bool = False

    @staticmethod
    def of(node: Node) -> "Problem":
        w = node.inputs[1]
        if isinstance(node.op, Conv):
            depth, filters = dims.product(w.shape[:-1]), w.shape[-1] // node.op.groups
            window = unpadded(node.op.window)
            return Problem((node.op.groups,), node.shape[:-1], depth, filters, window)
        assert isinstance(node.op, MatMul)
        lead = 0 if dims.product(w.shape[:-2]) == 1 else node.rank - 2
        return Problem(node.shape[:lead], node.shape[lead:-1], w.shape[-2], w.shape[-1])

    @staticmethod
    def of_lines(shape: Shape, depth: Dim, window: Window) -> "Problem":
        return Problem(shape[:-2], shape[-2:-1], depth, shape[-1], unpadded(window), True)

    @property
    def groups(self) -> Dim:
        return self.batches[0] if self.window and not self.by_lines else 1

    @property
    def multiplies(self) -> Dim:
        return dims.product((*self.batches, *self.rows, self.depth, self.columns))

    def result_index(self, batch: Index, row: Dim, column: Dim) -> Index:
        where = indices.unflatten(row, self.rows)
        if self.window and not self.by_lines:
            return (*where, batch[0] * self.columns + column)
        return (*batch, *where, column)

    def row_start(self, shape: Shape, batch: Index, row: Dim) -> Index:
        """The first element that `row` reads of a left operand of `shape`."""
        image, *where, _ = self.result_index(batch, row, 0)
        if self.window is None:
            return indices.broadcast_index((image, *where, 0), shape)
        corner = (i * stride for i, stride in zip(where, self.window.strides, strict=True))
        return (image, *corner, 0 if self.by_lines else batch[0] * (shape[-1] // self.groups))

    def tap_steps(self, strides: Shape) -> Shape:
        """The distances between a window's taps along each axis, in an input with `strides`."""
        assert self.window is not None
        return tuple(d * s for d, s in zip(self.window.dilations, strides[1:-1], strict=True))

    def multiply(self, x: Array, w: Array) -> Array:
        """The NumPy meaning, for weights that are `[*batches, depth, columns]`."""
        if self.window is None:
            return MatMul().evaluate(x, w)
        (groups,) = dims.static([self.groups])
        w = np.moveaxis(w.reshape(groups, *w.shape[-2:]), 0, 1)
        w = w.reshape(*self.window.size, x.shape[-1] // groups, groups * w.shape[-1])
        return Conv(self.window, groups).evaluate(x, w)


def unpadded(window: Window) -> Window:
    zeros = (0,) * len(window.size)
    return replace(window, before=zeros, after=zeros)


def tap_offsets(counts: Sequence[int], steps: Shape) -> list[Dim]:
    """Where each tap of a window lies, relative to the first."""
    return [indices.dot(tap, steps) for tap in product(*map(range, counts))]


def padded_input(node: Node) -> Node:
    x = node.inputs[0]
    if isinstance(node.op, Conv) and node.op.window.is_padded:
        return node.op.window.padding(x, build.like(0, x))
    return x


def pack(w: Node, problem: Problem, width: int) -> Node:
    """The right operand as `[*batches, panel, depth, width]`, the last panel filled with zeros.

    A batch axis that the operand lacks has size 1.
    """
    if problem.window:
        w = build.reshape(w, (problem.depth, *problem.batches, problem.columns))
        w = build.transpose(w, (1, 0, 2))
    else:
        rank = len(problem.batches) + 2
        w = build.reshape(w, ((1,) * rank + w.shape)[-rank:])
    panels, zeros = ceil_div(problem.columns, width), (0,) * w.rank
    w = build.pad(w, zeros, (*zeros[1:], panels * width - problem.columns))
    return build.move_axis(build.reshape(w, (*w.shape[:-1], panels, width)), -2, -3)


def unpack(panels: Array) -> Array:
    """The inverse of `pack`, as `[*batches, depth, columns]`, with the last panel's zeros."""
    *batches, count, depth, width = panels.shape
    return np.moveaxis(panels, -3, -2).reshape(*batches, depth, count * width)
