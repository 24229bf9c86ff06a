"""Float32 matrix products and convolutions, in register tiles."""

from dataclasses import dataclass, replace

import ml_dtypes

from netkiln.codegen.fusion import Access
from netkiln.codegen.scalar import Frame
from netkiln.ir import Dim, Node, dims
from netkiln.ir.types import FLOAT32
from netkiln.ops import Constant, Conv, MatMul, build
from netkiln.targets.cpu import cost
from netkiln.targets.cpu.code import Code, CpuOp, Lines
from netkiln.targets.cpu.kernels import blocking, tiles
from netkiln.targets.cpu.kernels.tiles import Problem, Tile
from netkiln.targets.cpu.machine import Machine

#: A computed right operand of up to this many elements is read where it lies, if its rows allow.
_MAX_UNPACKED = 1 << 14
#: A shorter product does not earn back the rounding of its input.
_MIN_PAIRED_DEPTH = 64


def lower(node: Node, machine: Machine) -> Node | None:
    if not isinstance(node.op, Conv | MatMul) or node.dtype != FLOAT32:
        return None
    problem = Problem.of(node)
    if problem.multiplies == 0 or (problem.columns == 1 and problem.window is None):
        return None
    tile = tiles.choose_tile(problem, machine)
    panels = tiles.pack(node.inputs[1], problem, tile.columns)
    if not _is_paired(node, tile, machine):
        return Product(node.type, problem, tile)(tiles.padded_input(node), panels)
    *lead, depth, width = panels.shape
    pairs = build.move_axis(build.reshape(panels, (*lead, depth // 2, 2, width)), -2, -1)
    pairs = build.cast(build.reshape(pairs, (*lead, depth // 2, 2 * width)), ml_dtypes.bfloat16)
    narrow = node.op(*(build.cast(x, ml_dtypes.bfloat16) for x in node.inputs))
    return Product(node.type, problem, tile)(tiles.padded_input(narrow), pairs)


def _is_paired(node: Node, tile: Tile, machine: Machine) -> bool:
    """Whether it multiplies bfloat16, two steps of the depth at a time."""
    w = node.inputs[1]
    if machine.precision != "bf16" or not isinstance(w.op, Constant) or tile.lanes != machine.lanes:
        return False
    return w.shape[-2] % 2 == 0 and dims.at_most(_MIN_PAIRED_DEPTH, Problem.of(node).depth)


def cycles(node: Node, machine: Machine) -> float:
    """The cost model's estimate for the kernel that `lower` gives."""
    problem = Problem.of(node)
    tile = tiles.choose_tile(problem, machine)
    depth = dims.estimate(problem.depth) / (2 if _is_paired(node, tile, machine) else 1)
    panels = dims.estimate(*problem.batches, dims.ceil_div(problem.columns, tile.columns))
    runs = dims.estimate(*problem.window.size[:-1]) if problem.window else 1

    def tile_cycles(rows: int) -> float:
        return depth * cost.step(rows, tile.vectors) + rows * (2 * tile.vectors + 4) + 8 * runs + 16

    whole, left = divmod(dims.estimate(*problem.rows), tile.rows)
    column = whole * tile_cycles(tile.rows) + (left > 0) * tile_cycles(left)
    return cost.streamed(panels * column, 4 * panels * depth * tile.columns, machine)


@dataclass(frozen=True)
class Product(CpuOp):
    problem: Problem
    tile: Tile

    finishes_once = True

    def access(self, operand: int) -> Access:
        large = dims.estimate(self.problem.depth, self.problem.columns) > _MAX_UNPACKED
        return "dense" if operand == 1 and large else "rows"

    def lines(self, axis: int) -> Lines | None:
        problem, window, shape = self.problem, self.problem.window, self.result.shape
        weights = 4 * dims.estimate(problem.depth, problem.columns)
        lines = Lines(dims.product(shape[axis + 1 : -1]), tile=self.tile.rows, weight_bytes=weights)
        if window is None:
            return lines if len(problem.batches) <= axis < len(shape) - 1 else None
        if axis != 1 or problem.batches != (1,) or len(shape) < 3:
            return None
        return replace(lines, stride=window.strides[0], span=window.spans[0])

    def code(self, frame: Frame, machine: Machine) -> Code:
        return self.band_code(frame, machine, 0)

    def band_code(self, frame: Frame, machine: Machine, items: Dim) -> Code:
        code = blocking.code(frame, self.problem, self.tile, machine, items)
        is_paired = frame.anchor.inputs[1].dtype != FLOAT32
        return replace(code, kind=f"{code.kind} bf16") if is_paired else code
