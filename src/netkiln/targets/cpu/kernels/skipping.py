"""The channels-last sparse kernel: a block of filters in the vector, a run of pixels in the tile.

It needs no transposes, but fills its vectors only with wide blocks. `planar` takes narrow ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from netkiln.codegen import indices
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Node, dims
from netkiln.ops import Constant
from netkiln.targets.cpu import cost
from netkiln.targets.cpu.code import Code, CpuOp, Lines, over_items, render, vector_loops
from netkiln.targets.cpu.cost import Offer
from netkiln.targets.cpu.kernels import tiles
from netkiln.targets.cpu.kernels.planar import is_turned
from netkiln.targets.cpu.kernels.pruning import Pruning
from netkiln.targets.cpu.kernels.tiles import MAX_CHAIN, Problem, Tile
from netkiln.targets.cpu.machine import Machine

_MAX_ROWS = 16
_LEAST_BLOCK = 4
#: The most filters that are finished together.
_GROUP = 128


def offers(node: Node, machine: Machine) -> Iterator[Offer]:
    problem, w = Problem.of(node), node.inputs[1]
    if not isinstance(w.op, Constant) or w.type.size == 0 or problem.batches not in ((), (1,)):
        return
    x, pruning = tiles.padded_input(node), Pruning.of(w.op.value, machine.sparsity)
    if pruning.density is None or len(pruning.w) > MAX_CHAIN or dims.estimate(*node.shape) == 0:
        return
    if _is_pointwise(problem):
        problem = replace(problem, window=None)
    elif not dims.is_static(x.shape[2:]):
        return
    channels, window = dims.estimate(x.shape[-1]), problem.window
    width = dims.estimate(*(problem.rows[-1:] if window else problem.rows))
    # A tile's inputs have to stay in the first cache, while one row of blocks follows another.
    pixel_bytes = 4 * channels * (prod(window.size[:-1]) * window.strides[-1] if window else 1)
    fitting = max(cost.FIRST_CACHE * 3 // 4 // pixel_bytes, 1)
    turned = is_turned(node.inputs[0]) * dims.estimate(x.type.size + node.type.size)
    turning = cost.TURN * turned / machine.lanes
    worthwhile = range(_LEAST_BLOCK, pruning.w.shape[1] + 1)
    for block in pruning.blocks:
        if block.bit_count() != 1 or not (pruning.forced or block in worthwhile):
            continue
        lanes = min(block, machine.lanes)
        vectors, kept = block // lanes, pruning.kept(block)
        tallest = max(min((machine.registers - 1) // vectors - 1, _MAX_ROWS, fitting), 1)
        tile = Tile(-(-width // -(-width // tallest)), vectors, lanes)
        calls = dims.estimate(*problem.rows) // width * -(-width // tile.rows)
        cycles = cost.shared(calls, machine.threads) * _cycles(tile, kept, machine) + turning
        cycles = cost.streamed(cycles, kept.sum() * (4 * block + 2), machine)
        op = Skipping(node.type, problem, tile, pruning.density)
        yield Offer(cycles, partial(_lowered, op, x, pruning), pruning.forced)


def _is_pointwise(problem: Problem) -> bool:
    window = problem.window
    return window is None or prod(window.size) == prod(window.strides) == 1


def _cycles(tile: Tile, kept: Array, machine: Machine) -> float:
    """For one tile's pixels in all the filters."""
    sums = tile.rows * tile.vectors
    step = max(cost.step(tile.rows, tile.vectors), (tile.rows + tile.vectors + 2) / 2)
    # Many processors run a half-width vector faster than a whole one.
    step *= 1 if tile.lanes == machine.lanes else 0.75
    finish = 2 * tile.rows * tile.columns / machine.lanes
    return float(kept.sum() * step + len(kept) * (8 + sums + finish))


def _lowered(op: "Skipping", x: Node, pruning: Pruning) -> Node:
    offsets = np.arange(dims.estimate(x.shape[-1]))
    if window := op.problem.window:
        for axis in reversed(range(len(window.size))):
            step = window.dilations[axis] * dims.estimate(*x.shape[axis + 2 :])
            offsets = np.add.outer(step * np.arange(window.size[axis]), offsets)
    return op(x, *pruning.tables(op.tile.columns, offsets.reshape(-1)))


@dataclass(frozen=True)
class Skipping(CpuOp):
    """Takes the padded input and `Pruning.tables`. Without a window, all pixels are one line."""

    problem: Problem
    tile: Tile
    density: float

    finishes_once = True

    def lines(self, axis: int) -> Lines | None:
        window, shape = self.problem.window, self.result.shape
        if window is None or axis != 1 or len(shape) < 4:
            return None
        items = dims.product(shape[2:-2]) * dims.ceil_div(shape[-2], self.tile.rows)
        return Lines(items, window.strides[0], window.spans[0])

    def code(self, frame: Frame, machine: Machine) -> Code:
        x, values, offsets, starts = frame.anchor.inputs
        problem, tile, window = self.problem, self.tile, self.problem.window
        *outer, width = problem.rows if window else (dims.product(problem.rows),)
        filters = dims.estimate(problem.columns)
        group = min(_GROUP, -(-filters // tile.columns) * tile.columns)
        loops, (*line, piece) = loops_over("i", (*outer, dims.ceil_div(width, tile.rows)))

        def pixel(name: str) -> indices.Index:
            at = indices.variable(name, width)
            return (*line, at) if window else indices.unflatten(at, problem.rows)

        def finish(count: int) -> str:
            body, column = Block(frame), replace(Loop.over("j", group), end=count)
            first = indices.variable("group", -(-filters // group)) * group
            body.finish((*pixel("row"), first + column.index), "sum[", column.index, "]")
            return vector_loops(frame, (column,), body)

        strides = (1, *window.strides) if window else (1,) * len(problem.rows)
        corner = (i * stride for i, stride in zip(pixel("m"), strides, strict=True))
        common = {
            "tile": tile,
            "heights": tile.heights(width),
            "group": group,
            "offset_type": f"{offsets.dtype.name}_t",
        }
        body = render(
            "skipping.c.j2",
            **common,
            start=frame.text(piece * tile.rows),
            width=frame.text(width),
            filters=filters,
            input_address=frame.address(x, indices.broadcast_index((*corner, 0), x.shape)),
            tables=[frame.address(table, (0,) * table.rank) for table in (values, offsets, starts)],
            finish_full=finish(group) if filters >= group else None,
            finish_last=finish(filters % group) if filters % group else None,
        )
        text, items = over_items(frame, loops, body.splitlines())
        work = dims.product(problem.rows) * (values.shape[0] - 1) * tile.columns
        return Code(
            f"sparse {tile.columns}x1",
            text,
            items,
            (work + 4 * self.result.size) // tile.lanes,
            2 * work,
            helpers=render("skipping_tile.c.j2", **common, pitch=strides[-1] * x.shape[-1]),
            notes={"density": self.density},
        )
