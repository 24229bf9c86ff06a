"""The driver: the loops around a micro-kernel, for every element type.

    for each item that this thread does: a batch, a block of rows and a panel of columns
        for each pass over the depth
            for each tile of rows in the block
                the micro-kernel fills `sums`
                the fused expression takes each row of them to the result

A kernel is a subclass that calls its micro-kernel in `multiply`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import gcd
from typing import Any

from netkiln.codegen import c, indices
from netkiln.codegen.indices import Index
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.codegen.writer import Part
from netkiln.ir import Dim, DType, Node, dims
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32
from netkiln.targets.cpu.gemm import denormals
from netkiln.targets.cpu.gemm.problem import Problem, Tile
from netkiln.targets.cpu.kernel import Code
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter, streams, trips

#: A fused expression of up to this many statements is unrolled after an inlined micro-kernel.
_SHORT = 8


class Driver(ABC):
    """The C variables `panel`, `m` and `height` say which tile is at work: rows m to m + height.

    With a `band`, an item is one row, and a call is for about that many rows of one batch.
    """

    #: The header with the micro-kernel, and the type of its `sums`.
    header = "kernels/float.h"
    dtype: DType = FLOAT32
    #: Without `sums` there is no epilogue, and the micro-kernel stores the results itself.
    has_sums = True
    #: Room in `sums` after the tallest tile's.
    spare_sums = 0
    #: With more than one, the passes' sums are added in float64, so that no depth is too deep.
    passes: Dim = 1
    #: Whether a tile of rows meets every panel before the next tile's turn, within one item.
    sweeps_panels = False
    #: Whether the last panel overlaps the one before, so that all are full.
    overlaps = False
    #: Whether the tallest tile is short work, so that its sums had better stay in registers. It
    #: then has an unrolled epilogue of its own.
    keeps_sums = False
    #: Whether the results' cache lines are fetched while the micro-kernel works.
    fetches_results = False

    def __init__(
        self, frame: Frame, problem: Problem, tile: Tile, machine: Machine, band: Dim = 0
    ) -> None:
        self.frame, self.problem, self.tile, self.machine = frame, problem, tile, machine
        self.out, self.band = KernelWriter(frame), band
        self.rows = dims.product(problem.rows)
        self.batches, self.batch = loops_over("b", problem.batches)
        self.panel = Loop.over("panel", ceil_div(problem.columns, tile.columns))
        self.m = indices.variable("m", self.rows)
        #: The rows that meet one panel before the next panel's turn.
        self.block: Dim = ceil_div(dims.estimate(band), tile.rows) * tile.rows or tile.rows
        self.heights = tile.heights(self.rows)
        if band != 0:
            self.heights = sorted({*tile.heights(band), *tile.heights(dims.size("any"))})[::-1]

    @abstractmethod
    def multiply(self, operands: Sequence[Node]) -> None:
        """Write the call of the micro-kernel that fills `sums`, as [row][column]."""

    def start_pass(self) -> None:  # noqa: B027
        """Write what comes before the tiles of one item and pass."""

    def epilogue(self, unrolled: int = 0) -> None:
        """Write what takes a tile's `sums` to the result: any tile's, or `unrolled` rows."""
        out, kind = self.out, c.storage(self.dtype)
        for first, width in self.each_width():
            body, column = self._fused(first, width)
            with self.each_row(unrolled):
                out.declare(f"const {kind} *", "sum", f"sums + r * {self.tile.columns}")
                if not unrolled and (target := self._copied_to(first, column)):
                    out.do("memcpy", target, "sum", width * self.dtype.itemsize)
                else:
                    out.vectorised((column,), body)

    def code(
        self, kind: str, cycles: Dim, flops: Dim, scaled: int | None = None, **notes: Any
    ) -> Code:
        """The kernel. The operand with the number `scaled` has denormals."""
        out, columns = self.out, self.tile.columns
        if self.keeps_sums:
            is_short = len(self._fused(self.first_column, columns)[0].lines) <= _SHORT
            self.keeps_sums = is_short and scaled is None
        with self._blocks() as items, ExitStack() as loops:
            if self.passes != 1:
                out.let("passes", dims.maximum(self.passes, 1))
                loops.enter_context(out.loop("pass", "passes"))
            self.start_pass()
            loops.enter_context(out.block("for (int64_t m = start, height; m < stop; m += height)"))
            choices = "".join(f"m + {n} <= stop ? {n} : " for n in self.heights[:-1])
            out.line(f"height = {choices}{self.heights[-1]};")
            if self.sweeps_panels:
                loops.enter_context(out.loop("panel", self.panel.count))
            if self.overlaps:
                last = self.problem.columns - columns
                out.let("first", dims.minimum(self.panel.index * columns, last))
            if self.has_sums:
                room = self.heights[0] * columns + self.spare_sums
                out.array(f"_Alignas(64) {c.storage(self.dtype)}", "sums", room)
            if self.fetches_results:
                self._fetch_results()
            count = f"height * {columns}"
            denormals.multiply(out, self.frame.anchor.inputs, scaled, self.multiply, count)
            if self.has_sums and self.passes != 1:
                totals = f"(double *)scratch + (m - start) * {columns}"
                out.line(f"if (!nk_add_pass(sums, {totals}, {count}, pass, passes)) continue;")
            if self.has_sums and not (self.keeps_sums and len(self.heights) == 1):
                self.epilogue()
        scratch = 8 * self.block * columns if self.passes != 1 else 0
        code = out.code(kind, items, cycles, self.header)
        return replace(code, flops=flops, scratch=scratch, notes=notes)

    @property
    def first_column(self) -> Dim:
        if self.overlaps:
            return indices.variable("first", self.problem.columns - self.tile.columns + 1)
        return self.panel.index * self.tile.columns

    def form(self, height: int, **members: Part) -> str:
        """The constants of a float32 tile."""
        shape = {"rows": height, "vectors": self.tile.vectors, "sums_pitch": self.tile.columns}
        return self.out.struct("nk_float_form", **shape | members)

    def each_height(self) -> Iterator[int]:
        """Gives each height that a tile can have, within the branch for it."""
        for height in self.out.cases((f"height == {height}", height) for height in self.heights):
            yield height
            if self.keeps_sums and height == self.heights[0]:
                self.epilogue(height)
                self.out.line("continue;" * (len(self.heights) > 1))

    def each_width(self) -> Iterator[tuple[Dim, Dim]]:
        """Gives a panel's first column and width: a full one's, and a narrower last one's."""
        if self.overlaps:
            return iter([(self.first_column, self.tile.columns)])
        return each_width(self.out, self.problem.columns, self.tile.columns)

    @contextmanager
    def each_row(self, unrolled: int = 0) -> Iterator[None]:
        """A loop in which `row` is the r-th of the tile."""
        hint = "NK_UNROLLED" if unrolled else "NK_ROLLED"
        with self.out.loop("r", unrolled or "height", hint=hint):
            self.out.let("row", "m + r")
            yield

    def result_index(self, column: Dim) -> Index:
        return self.problem.result_index(self.batch, indices.variable("row", self.rows), column)

    def row_address(self, x: Node, row: Dim, offset: Dim = 0) -> str:
        """Where a row of the left operand starts, or `offset` elements further."""
        place = self.frame.places[x]
        start = place.offset(self.problem.row_start(x.shape, self.batch, row))
        return self.frame.text(f"&{self.frame.pointer(place)}[", start + offset, "]")

    def point_at_rows(self, x: Node, kind: str, offset: Dim = 0, step: int = 1) -> None:
        """Fills the array `rows` with a pointer for each row of the tile, or each `step` rows."""
        self.out.array(f"const {kind} *", "rows", self.heights[0] // step)
        with self.out.loop("r", self.heights[0] // step, hint="NK_UNROLLED"):
            self.out.let("row", "m + r", f" * {step}" * (step > 1))
            address = self.row_address(x, indices.variable("row", self.rows), offset)
            self.out.line(f"rows[r] = {address};")

    def panel_address(self, w: Node) -> str:
        """Where this batch and panel start, in an operand whose first axes are those."""
        index = (*self.batch, self.panel.index, *[0] * (w.rank - len(self.batch) - 1))
        return self.frame.address(w, indices.broadcast_index(index, w.shape))

    def set_block(self, most: int) -> None:
        """Blocks of up to `most` tiles, about equal, and enough of them for every thread."""
        if isinstance(self.rows, int):
            tiles, threads = ceil_div(self.rows, self.tile.rows), self.machine.threads
            others = dims.estimate(*self.problem.batches, self.panel.count)
            least = ceil_div(2 * threads, others) if threads > 1 else 1
            most = ceil_div(tiles, max(ceil_div(tiles, most), least))
        self.block = most * self.tile.rows

    @contextmanager
    def _blocks(self) -> Iterator[Dim]:
        """The loop over items, which sets the rows `start` and `stop`. Gives how many there are."""
        out, blocks = self.out, Loop.over("block", ceil_div(self.rows, self.block))
        loops = (*self.batches, blocks, *[self.panel] * (not self.sweeps_panels))
        if self.band != 0:
            out.let("batch", "begin / ", self.rows)
            out.locate("batch", self.batches)
            out.let("low", "begin % ", self.rows)
            with out.loop("start", "low + end - begin", "low", self.block):
                out.let("stop", "nk_dim_min(start + ", self.block, ", low + end - begin)")
                with out.loop("panel", self.panel.count):
                    yield trips(self.batches) * self.rows
            return
        order = self._order()
        with out.loop("turn" if order else "item", "end", "begin"):
            out.line(f"const int64_t item = {order};" * bool(order))
            out.locate("item", loops)
            out.let("start", 0 if blocks.count == 1 else blocks.index * self.block)
            out.let("stop", "nk_dim_min(start + ", self.block, ", ", self.rows, ")")
            yield trips(loops)

    def _order(self) -> str:
        """Which item is done at each `turn`, if not in order. On a loop's odd trips a thread takes
        its panels backwards, and so starts with the weights that are still in its cache."""
        frame, panels = self.frame, self.panel.count
        if frame.trip is None or self.sweeps_panels or not isinstance(panels, int):
            return ""
        if dims.estimate(frame.anchor.inputs[1].type.nbytes) <= self.machine.isa.cache // 2:
            return ""
        share = panels // gcd(panels, self.machine.threads)
        return f"{frame.size(frame.trip)} % 2 ? turn + {share - 1} - turn % {share} * 2 : turn"

    def _fused(self, first: Dim, width: Dim) -> tuple[Block, Loop]:
        """The fused expression for one of a row's sums, and the loop over those."""
        body, column = Block(self.frame), replace(Loop.over("j", self.tile.columns), end=width)
        body.finish(self.result_index(first + column.index), "sum[", column.index, "]")
        return body, column

    def _copied_to(self, first: Dim, column: Loop) -> str | None:
        """Where a row of results starts, if it is stored as it is and in one piece."""
        kernel, index = self.frame.kernel, self.result_index(first + column.index)
        if len(kernel.members) > 1 + len(kernel.spine):
            return None
        for view in kernel.spine:
            index = indices.result_index(view, index)
        offset = kernel.place.offset(index)
        if dims.coefficient(offset, column.symbol) != 1:
            return None
        return self.frame.text(f"{self.frame.pointer(kernel.place)} + ", offset - column.index)

    def _fetch_results(self) -> None:
        if fetched := streams(*self._fused(self.first_column, self.tile.columns), "row"):
            with self.out.block("if (pass == passes - 1)" * (self.passes != 1)), self.each_row():
                for address, itemsize in fetched.items():
                    self.out.do("nk_fetch", address, self.tile.columns * itemsize)


def each_width(out: KernelWriter, columns: Dim, width: int) -> Iterator[tuple[Dim, Dim]]:
    """Gives the first column and the width of `panel`, in a branch for each case that there is."""
    full, left = columns // width, columns % width
    cases: list[tuple[str, tuple[Dim, Dim]]] = []
    if full != 0:
        cases.append((out.text("panel < ", full), (indices.variable("panel", full) * width, width)))
    if left != 0:
        cases.append(("", (full * width, left)))
    return out.cases(cases)
