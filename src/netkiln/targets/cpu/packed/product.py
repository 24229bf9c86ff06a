"""Matrix products and convolutions with packed weights.

A few rows meet weights that are unpacked in registers. For more, each panel is unpacked once for a
block of rows, and the float32 micro-kernel does the rest. Rows in int8 always take the first way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from netkiln.codegen import indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.scalar import Frame
from netkiln.ir import Array, Dim, Node, dims
from netkiln.ir.dims import ceil_div
from netkiln.targets.cpu.gemm.driver import Driver
from netkiln.targets.cpu.gemm.problem import MAX_CHAIN, Problem, Tile, evened
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.packed.int8_rows import Int8Rows
from netkiln.targets.cpu.packed.layout import HEADER, Packing

#: Up to this many rows, unpacking a weight again costs less than storing and loading it.
FEW_ROWS = 4
#: A tile keeps a general register for each row's pointer.
_MAX_ROWS = 12
#: The tiles that share the cost of unpacking a panel.
_BLOCK_TILES = 24


@dataclass(frozen=True)
class PackedProduct(CpuOp):
    """Takes the rows and the strips; then the `int8` rows if it has those, or any palettes."""

    problem: Problem
    packing: Packing
    int8: Int8Rows | None = None

    def evaluate(self, *inputs: Array) -> Array:
        x, strips, *others = inputs
        if self.int8:
            rounded = self.int8.values(others.pop())[..., : x.shape[-1]]
            x = np.where(np.isfinite(rounded).all(-1, keepdims=True), rounded, x)
        w = self.packing.unpack(strips, *others)[: self.problem.columns, : self.problem.depth]
        return self.problem.multiply(x, w.T).reshape(dims.static(self.result.shape))

    def access(self, operand: int) -> Access:
        return "rows" if operand == 0 else "dense"

    def code(self, frame: Frame, machine: Machine) -> Code:
        driver = (_Int8Driver if self.int8 else _FloatDriver)(frame, self, machine)
        work, size = self.problem.multiplies, frame.anchor.inputs[1].type.size
        cycles = (
            work // (self.packing.lanes * (4 if self.int8 else 2)) + size // machine.weight_rate
        )
        kind = f"{'conv' if self.problem.window else 'matmul'} {driver.tile} {self.packing.name}"
        kind += " by int8" * bool(self.int8)
        code = driver.code(kind, cycles, 2 * work)
        return replace(code, scratch=code.scratch + driver.room)


class _PackedDriver(Driver):
    """A pass has `terms` terms from the term `first`, which starts a block. In a convolution
    they lie within one tap."""

    header = HEADER
    #: The bytes of scratch memory that it needs after the driver's own.
    room = 0

    def __init__(
        self, frame: Frame, op: PackedProduct, machine: Machine, height: int, most_terms: int
    ) -> None:
        tile = Tile(min(height, _MAX_ROWS), op.packing.strips, op.packing.lanes)
        super().__init__(frame, op.problem, tile, machine)
        self.packing, self.constant = op.packing, op.packing.declare(self.out)
        self.fetches_results = dims.estimate(frame.anchor.type.nbytes) > machine.isa.cache // 2
        depth, block = dims.estimate(op.problem.depth), op.packing.block
        most = max(most_terms // block, 1)
        #: The window of a convolution that has several taps.
        self.window = window if (window := op.problem.window) and prod(window.size) > 1 else None
        if self.window is None:
            self.length = evened(ceil_div(depth, block), most) * block
        else:
            blocks = dims.estimate(frame.anchor.inputs[0].shape[-1]) // block
            self.length = max(n for n in range(1, most + 1) if blocks % n == 0) * block
        self.passes = ceil_div(depth, self.length)
        self.first = indices.variable("pass", self.passes) * self.length if self.passes > 1 else 0
        self.terms = dims.minimum(depth - self.first, self.length)

    def start_pass(self) -> None:
        panel = self.packing.panel(self.out, self.panel.index, self.first // self.packing.block)
        self.out.declare("const nk_panel", "weights", panel)


class _FloatDriver(_PackedDriver):
    def __init__(self, frame: Frame, op: PackedProduct, machine: Machine) -> None:
        height = (machine.isa.registers - 1) // op.packing.strips - 1
        fitting = machine.isa.cache // 2 // (4 * op.packing.columns)
        super().__init__(frame, op, machine, height, min(fitting, MAX_CHAIN))
        self.set_block(_BLOCK_TILES)
        if not dims.at_most(self.rows, FEW_ROWS):
            self.room = 4 * self.length * self.tile.columns

    def start_pass(self) -> None:
        super().start_pass()
        if self.room:
            out, totals = self.out, 8 * self.block * self.tile.columns * (self.passes != 1)
            out.declare("float *", "unpacked", "(float *)(scratch + ", totals, ")")
            with out.block(f"if (stop - start > {FEW_ROWS})"), out.outlined("unpack"):
                out.do(
                    "nk_packed_tile", self.constant, 0, "NULL", "weights", self.terms, "unpacked"
                )

    def multiply(self, operands: Sequence[Node]) -> None:
        out, tile = self.out, self.tile
        self.point_at_rows(operands[0], "float", self._offset(operands[0]))
        for height in self.each_height():
            ways = [(f"stop - start <= {FEW_ROWS}", "packed")] * (height <= FEW_ROWS)
            for way in out.cases(ways + [("", "dense")] * bool(self.room)):
                with out.outlined(f"{way}{height}"):
                    if way == "packed":
                        form = (self.constant, height)
                        out.do("nk_packed_tile", *form, "rows", "weights", self.terms, "sums")
                    else:
                        terms = ("rows", "NULL", 1, self.terms, "unpacked", tile.columns)
                        function = f"nk_dense_tile{tile.lanes}"
                        out.do(function, self.form(height), *terms, "NULL", 0, "sums")

    def _offset(self, x: Node) -> Dim:
        """From a row's first term to this pass's."""
        if self.window is None:
            return self.first
        steps = self.problem.tap_steps(self.frame.places[x].strides)
        grid = (*self.window.size, x.shape[-1] // self.length)
        place = indices.unflatten(indices.variable("pass", self.passes), grid)
        return indices.dot(place, (*steps, self.length))


class _Int8Driver(_PackedDriver):
    def __init__(self, frame: Frame, op: PackedProduct, machine: Machine) -> None:
        assert op.int8 is not None
        self.run, isa = op.int8.length, machine.isa
        super().__init__(frame, op, machine, isa.registers // 2 // op.packing.strips, MAX_CHAIN)
        self.set_block(max(isa.cache // 2 // (self.length * self.tile.rows), 8))

    def multiply(self, operands: Sequence[Node]) -> None:
        (x, _, rounded), out, columns = operands, self.out, self.tile.columns
        self.point_at_rows(rounded, "uint8_t", self.first // self.run * (self.run + 8))
        for height in self.each_height():
            form = (self.constant, height, self.run, int(self.machine.isa.signed_bytes))
            with out.outlined(f"tile{height}"):
                out.do("nk_packed_int8_tile", *form, "rows", "weights", self.terms, "sums")
        with out.block(f"if (!nk_is_finite(sums, height * {columns}, 1, 0))"), self.each_row():
            out.declare("float *", "sum", f"sums + r * {columns}")
            row = self.row_address(x, indices.variable("row", self.rows), self.first)
            with out.block(f"if (!nk_is_finite(sum, {columns}, 1, 0))"):
                out.do("nk_packed_row", self.constant, row, "weights", self.terms, "sum")
