"""Matrix products of float64."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netkiln.codegen.fusion import Access
from netkiln.codegen.scalar import Frame
from netkiln.ir import Array, Node, dims
from netkiln.ops import MatMul
from netkiln.targets.cpu import cost
from netkiln.targets.cpu.gemm.driver import Driver
from netkiln.targets.cpu.gemm.problem import Problem, Tile, fastest, pack, unpack
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.machine import Machine

_MAX_ROWS = 8


def lower(node: Node, machine: Machine) -> Node | None:
    if not isinstance(node.op, MatMul) or node.dtype != np.float64:
        return None
    problem, (x, w) = Problem.of(node), node.inputs
    if problem.multiplies == 0 or problem.columns == 1:
        return None
    heights = {n: min((machine.isa.registers - 1) // n - 1, _MAX_ROWS) for n in range(1, 5)}
    tiles = (Tile(rows, n, max(machine.lanes // 2, 1)) for n, rows in heights.items())
    tile = fastest(tiles, dims.product(problem.rows), dims.estimate(problem.columns), cost.step)
    return DoubleProduct(node.type, problem, tile)(x, pack(w, problem, tile.columns))


@dataclass(frozen=True)
class DoubleProduct(CpuOp):
    problem: Problem
    tile: Tile

    def evaluate(self, *inputs: Array) -> Array:
        y = self.problem.multiply(inputs[0], unpack(inputs[1])[..., : self.problem.columns])
        return y.reshape(dims.static(self.result.shape))

    def access(self, operand: int) -> Access:
        return "dense" if operand == 1 else "rows"

    def code(self, frame: Frame, machine: Machine) -> Code:
        driver, work = (
            _DoubleDriver(frame, self.problem, self.tile, machine),
            self.problem.multiplies,
        )
        tile_bytes = 8 * self.tile.rows * max(dims.estimate(self.problem.depth), 1)
        driver.set_block(max(machine.isa.cache // 2 // tile_bytes, 8))
        return driver.code(f"matmul {self.tile} f64", work // self.tile.lanes, 2 * work)


class _DoubleDriver(Driver):
    header = "kernels/doubles.h"
    dtype = np.dtype(np.float64)

    def multiply(self, operands: Sequence[Node]) -> None:
        x, panels = operands
        self.point_at_rows(x, "double")
        self.out.declare("const double *", "weights", self.panel_address(panels))
        for height in self.each_height():
            with self.out.outlined(f"tile{height}"):
                arguments = (self.form(height), "rows", self.problem.depth, "weights", "sums")
                self.out.do("nk_double_tile", *arguments)
