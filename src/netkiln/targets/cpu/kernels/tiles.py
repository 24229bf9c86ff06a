"""Register tiles: how a matrix product or a convolution is cut up, whatever its element type.

Both are batches of `rows x depth` times `depth x columns`. The right operand is packed into
panels as wide as a tile. The left is read where it lies, through one pointer a row, so a
convolution needs no copy of its windows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from netkiln.codegen import indices
from netkiln.codegen.indices import Index
from netkiln.codegen.nest import Loop, Nest, loops_over
from netkiln.ir import Dim, Node, Shape, dims
from netkiln.ops import Conv, MatMul, Window, build
from netkiln.targets.cpu import cost
from netkiln.targets.cpu.machine import Machine

#: A tile keeps a general register for each row's pointer.
_MAX_ROWS = 12
_MAX_VECTORS = 8
#: Float32 sums of this many terms keep the contract even if every rounding errs the same way.
MAX_CHAIN = 4608


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def heights(self, rows: Dim) -> list[int]:
        """Tile heights, tallest first, that add up to `rows` when each is used while it fits."""
        if isinstance(rows, int):
            return [self.rows] * (rows >= self.rows) + [rows % self.rows] * (rows % self.rows > 0)
        return sorted({self.rows, min(self.rows, max(self.rows // 3, 2)), 1}, reverse=True)


@dataclass(frozen=True)
class Problem:
    """`window` is that of a convolution whose input is already padded."""

    batches: Shape
    rows: Shape
    depth: Dim
    columns: Dim
    window: Window | None = None

    @staticmethod
    def of(node: Node) -> "Problem":
        w = node.inputs[1]
        if isinstance(node.op, Conv):
            window, zeros = node.op.window, (0,) * (node.rank - 2)
            depth, filters = dims.product(w.shape[:-1]), w.shape[-1] // node.op.groups
            bare = replace(window, before=zeros, after=zeros)
            return Problem((node.op.groups,), node.shape[:-1], depth, filters, bare)
        assert isinstance(node.op, MatMul)
        lead = 0 if dims.product(w.shape[:-2]) == 1 else node.rank - 2
        return Problem(node.shape[:lead], node.shape[lead:-1], w.shape[-2], w.shape[-1])

    @property
    def multiplies(self) -> Dim:
        return dims.product((*self.batches, *self.rows, self.depth, self.columns))

    def result_index(self, batch: Index, row: Dim, column: Dim) -> Index:
        where = indices.unflatten(row, self.rows)
        return (
            (*where, batch[0] * self.columns + column) if self.window else (*batch, *where, column)
        )

    def row_start(self, x: Node, batch: Index, row: Dim) -> Index:
        """The first element of the left operand that `row` reads."""
        where = indices.unflatten(row, self.rows)
        if self.window is None:
            return indices.broadcast_index((*batch, *where, 0), x.shape)
        corner = (i * stride for i, stride in zip(where[1:], self.window.strides, strict=True))
        return (where[0], *corner, batch[0] * (x.shape[-1] // self.batches[0]))

    def walk(self, x: Node, strides: Shape) -> tuple[tuple[Loop, ...], Dim, Dim]:
        """A row's `depth` elements as dense runs: loops over them, a run's offset, its length."""
        if self.window is None:
            return (), 0, self.depth
        taps, tap = loops_over("w", self.window.size)
        steps = tuple(d * s for d, s in zip(self.window.dilations, strides[1:-1], strict=True))
        run = Loop.over("k", x.shape[-1] // self.batches[0])
        nest = Nest((*taps, run), ((indices.dot(tap, steps) + run.index,),)).simplified()
        *loops, run = nest.loops
        offset = nest.body[0][0]
        assert not isinstance(offset, str)
        return tuple(loops), offset - run.index, run.end


def choose_tile(problem: Problem, machine: Machine, spare: int = 1) -> Tile:
    """The tile with the fewest estimated cycles. `spare` registers hold neither sums nor panel."""
    rows, columns = dims.product(problem.rows), dims.estimate(problem.columns)
    lanes = machine.lanes
    while lanes > 4 and columns <= lanes // 2:
        lanes //= 2

    def cycles(tile: Tile) -> float:
        whole, left = divmod(rows if isinstance(rows, int) else 20 * tile.rows, tile.rows)
        column = whole * cost.step(tile.rows, tile.vectors)
        column += (left > 0) * cost.step(left, tile.vectors)
        a_row = column / max(whole * tile.rows + left, 1)
        return a_row * -(-columns // tile.columns)

    def candidates() -> Iterator[Tile]:
        for vectors in range(1, _MAX_VECTORS + 1):
            tallest = min((machine.registers - spare) // vectors - 1, _MAX_ROWS)
            yield from (Tile(height, vectors, lanes) for height in range(tallest, 0, -1))

    return min(candidates(), key=cycles)


def padded_input(node: Node, fill: Any = 0) -> Node:
    x = node.inputs[0]
    if isinstance(node.op, Conv) and node.op.window.is_padded:
        return node.op.window.padding(x, build.like(fill, x))
    return x


def pack(w: Node, problem: Problem, width: int) -> Node:
    """The right operand as `[*batches, panel, depth, width]`, the last panel filled with zeros."""
    if problem.window:
        w = build.reshape(w, (problem.depth, *problem.batches, problem.columns))
        w = build.transpose(w, (1, 0, 2))
    elif not problem.batches:
        w = build.reshape(w, w.shape[-2:])
    panels, zeros = dims.ceil_div(problem.columns, width), (0,) * w.rank
    w = build.pad(w, zeros, (*zeros[1:], panels * width - problem.columns))
    return build.move_axis(build.reshape(w, (*w.shape[:-1], panels, width)), -2, -3)
