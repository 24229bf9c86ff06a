"""The channels-last sparse kernel: a block of filters in the vector, a run of pixels in the tile.

It needs no transposes, but fills its vectors only with wide blocks. `planar` takes narrow ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from netkiln.codegen import indices
from netkiln.codegen.scalar import Frame
from netkiln.ir import Array, Node, dims
from netkiln.ir.dims import ceil_div
from netkiln.ops import Constant
from netkiln.targets.cpu import cost
from netkiln.targets.cpu.cost import Offer
from netkiln.targets.cpu.gemm.driver import Driver
from netkiln.targets.cpu.gemm.problem import (
    MAX_CHAIN,
    Problem,
    Tile,
    evened,
    padded_input,
    tap_offsets,
)
from netkiln.targets.cpu.kernel import Code, CpuOp, Lines
from netkiln.targets.cpu.kernels.planar_lowering import is_transposed
from netkiln.targets.cpu.kernels.pruning import Pruning, declare_sparse, dense_weights
from netkiln.targets.cpu.machine import Machine

_MAX_ROWS = 16
_LEAST_BLOCK = 4
#: The most filters that are finished together.
_PANEL = 128


def offers(node: Node, machine: Machine) -> Iterator[Offer]:
    problem, w = Problem.of(node), node.inputs[1]
    if not isinstance(w.op, Constant) or w.type.size == 0 or problem.batches not in ((), (1,)):
        return
    x, pruning = padded_input(node), Pruning.of(w.op.value, machine.sparsity)
    if pruning.density is None or len(pruning.w) > MAX_CHAIN or dims.estimate(*node.shape) == 0:
        return
    if (window := problem.window) is None or prod(window.size) == prod(window.strides) == 1:
        problem, window = replace(problem, batches=(), window=None), None
    elif dims.is_static(x.shape[2:]):
        problem = Problem.of_lines(node.shape, problem.depth, window)
    else:
        return
    channels, width = dims.estimate(x.shape[-1]), dims.estimate(*problem.rows)
    # A tile's inputs have to stay in the first cache, while one row of blocks follows another.
    pixel_bytes = 4 * channels * (prod(window.size[:-1]) * window.strides[-1] if window else 1)
    fitting = max(cost.FIRST_CACHE * 3 // 4 // pixel_bytes, 1)
    moved = is_transposed(node.inputs[0]) * dims.estimate(x.type.size + node.type.size)
    worthwhile = range(_LEAST_BLOCK, pruning.w.shape[1] + 1)
    for block in pruning.blocks:
        if block.bit_count() != 1 or not (pruning.forced or block in worthwhile):
            continue
        lanes = min(block, machine.lanes)
        vectors, kept = block // lanes, pruning.kept(block)
        tallest = max(min((machine.isa.registers - 1) // vectors - 1, _MAX_ROWS, fitting), 1)
        tile = Tile(evened(width, tallest), vectors, lanes)
        calls = dims.estimate(*problem.batches) * ceil_div(width, tile.rows)
        cycles = cost.shared(calls, machine.threads) * _cycles(tile, kept, machine)
        cycles += cost.TRANSPOSE * moved / machine.lanes
        cycles = cost.streamed(cycles, kept.sum() * (4 * block + 2), machine)
        op = BlockSparse(node.type, problem, tile, pruning.density, pruning.scaled)
        yield Offer(cycles, partial(_lowered, op, x, pruning), pruning.forced)


def _cycles(tile: Tile, kept: Array, machine: Machine) -> float:
    """For one tile's pixels in all the filters."""
    sums = tile.rows * tile.vectors
    step = max(cost.step(tile.rows, tile.vectors), (tile.rows + tile.vectors + 2) / 2)
    # Many processors run a half-width vector faster than a whole one.
    step *= 1 if tile.lanes == machine.lanes else 0.75
    finish = 2 * tile.rows * tile.columns / machine.lanes
    return float(kept.sum() * step + len(kept) * (8 + sums + finish))


def _lowered(op: "BlockSparse", x: Node, pruning: Pruning) -> Node:
    offsets = np.arange(dims.estimate(x.shape[-1]))
    if window := op.problem.window:
        taps = tap_offsets(window.size, op.problem.tap_steps(indices.dense_strides(x.shape)))
        offsets = np.add.outer(dims.static(taps), offsets)
    return op(*pruning.operands(x, op.tile.columns, offsets.reshape(-1)))


@dataclass(frozen=True)
class BlockSparse(CpuOp):
    """Takes `Pruning.operands`, with the padded input. A `tile` is one block wide."""

    problem: Problem
    tile: Tile
    density: float
    scaled: int | None

    def evaluate(self, *inputs: Array) -> Array:
        w = dense_weights(inputs[1:])[:, : self.problem.columns]
        return self.problem.multiply(inputs[0], w).reshape(dims.static(self.result.shape))

    def lines(self, axis: int) -> Lines | None:
        window, shape = self.problem.window, self.result.shape
        if window is None or axis != 1 or len(shape) < 4:
            return None
        items = dims.product(shape[2:-2]) * ceil_div(shape[-2], self.tile.rows)
        return Lines(items, window.strides[0], window.spans[0])

    def code(self, frame: Frame, machine: Machine) -> Code:
        problem, tile, values = self.problem, self.tile, frame.anchor.inputs[1]
        blocks = ceil_div(min(dims.estimate(problem.columns), _PANEL), tile.columns)
        driver = _SparseDriver(
            frame, problem, replace(tile, vectors=blocks * tile.vectors), machine
        )
        work = dims.product(self.result.shape[:-1]) * (values.shape[0] - 1) * tile.columns
        cycles, kind = (work + 4 * self.result.size) // tile.lanes, f"sparse {tile.columns}x1"
        return driver.code(kind, cycles, 2 * work, self.scaled, density=self.density)


class _SparseDriver(Driver):
    """A panel is several rows of blocks."""

    sweeps_panels = True

    def start_pass(self) -> None:
        x, window = self.frame.anchor.inputs[0], self.problem.window
        self.pitch = x.shape[-1] * (window.strides[-1] if window else 1)
        steps = self.problem.tap_steps(self.frame.places[x].strides) if window else ()
        lines = tap_offsets(window.size[:-1], steps[:-1]) if window else [0]
        last = x.shape[-1] * (window.spans[-1] if window else 1)
        count = self.out.text("(stop - start - 1) * ", self.pitch, " + ", last)
        starts = (self.row_address(x, indices.variable("start", self.rows), at) for at in lines)
        tests = (self.out.call("nk_is_finite", start, count, 1, 0) for start in starts)
        self.out.let("is_finite", " && ".join(tests))

    def multiply(self, operands: Sequence[Node]) -> None:
        (x, values, offsets, starts), out, tile = operands, self.out, self.tile
        block, rows = dims.estimate(values.shape[1]), starts.shape[0] - 2
        wide, count = int(offsets.dtype.itemsize == 4), tile.columns // block
        if rows % count != 0 and len(self.frame.anchor.inputs) > len(operands):
            out.line("memset(sums, 0, sizeof sums); /* nk_unscale reads them all. */")
        declare_sparse(out, operands[1:])
        out.declare("const float *", "x", self.row_address(x, self.m))
        with out.rolled(
            "row", dims.minimum((self.panel.index + 1) * count, rows), f"panel * {count}"
        ):
            out.declare("float *", "to", f"sums + row % {count} * {block}")
            for height in self.each_height():
                with out.outlined(f"tile{height}"):
                    form = self.form(height, vectors=block // tile.lanes, wide_offsets=wide)
                    out.do(
                        f"nk_block_sparse_tile{tile.lanes}", form, "w", "row", "x", self.pitch, "to"
                    )
            with out.block("if (!is_finite)"):
                strides = (self.pitch, tile.columns, 1)
                out.do(
                    "nk_add_skipped", "w", wide, "row", rows, "x", "height", block, *strides, "to"
                )
