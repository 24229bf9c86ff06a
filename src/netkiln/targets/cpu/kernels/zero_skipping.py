"""Float32 products after a ReLU, which leave out the inputs that turn out to be zero.

A row has a register tile to itself, and adds a line of weights for each input that is not zero.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from netkiln.codegen import indices
from netkiln.codegen.scalar import Frame
from netkiln.ir import Dim, Node, dims
from netkiln.ir.dims import ceil_div
from netkiln.ops import Concat, Constant, Map, Pad
from netkiln.passes.patterns import is_all
from netkiln.targets.cpu import cost
from netkiln.targets.cpu.cost import Offer
from netkiln.targets.cpu.gemm import denormals
from netkiln.targets.cpu.gemm.driver import Driver
from netkiln.targets.cpu.gemm.problem import (
    MAX_CHAIN,
    Problem,
    Tile,
    pack,
    padded_input,
    tap_offsets,
)
from netkiln.targets.cpu.kernel import Code
from netkiln.targets.cpu.kernels.dense import Dense
from netkiln.targets.cpu.machine import Machine

#: The share of inputs that the cost model takes to be other than zero. It is 0.5 with random
#: weights, and about 0.4 in trained ResNets.
_DENSITY = 0.45
#: The rows that choose together between skipping and a dense tile, and the vectors of one.
_ROWS, _VECTORS = 6, (8, 10, 12)
#: A pass has a bit for each term in one word. A short one costs more than it saves.
_MOST_TERMS, _LEAST_TERMS = 64, 32
#: The cycles for each load of a term, and for a row's pass besides those and its stores. They are
#: as measured on MobileNetV2's projections with AVX2.
_LOAD_CYCLES, _PASS_CYCLES = 0.59, 27
#: With fewer tiles in a block, weights arrive more slowly than they are used.
_LEAST_TILES = 9


def offers(node: Node, machine: Machine) -> Iterator[Offer]:
    problem, (x, w) = Problem.of(node), node.inputs
    if not (machine.isa.skips_zeros and machine.sparsity.is_on and _is_rectified(x)):
        return
    if not isinstance(w.op, Constant) or problem.batches not in ((), (1,)):
        return
    if problem.multiplies == 0 or denormals.need_scaling(w.op.value):
        return
    if not np.isfinite(w.op.value).all():  # Zero times such a weight is NaN.
        return
    rows, depth = dims.estimate(*problem.rows), dims.estimate(problem.depth)
    for tile in (Tile(_ROWS, vectors, machine.lanes) for vectors in _VECTORS):
        most = min(cost.FIRST_CACHE * 3 // 4 // (4 * tile.columns), _MOST_TERMS)
        lengths = (n for n in range(_LEAST_TERMS, most + 1, tile.lanes) if w.shape[-2] % n == 0)
        if (terms := max(lengths, default=0)) and depth <= terms * MAX_CHAIN:
            panels = ceil_div(dims.estimate(problem.columns), tile.columns)
            a_pass = _DENSITY * terms * (tile.vectors + 1) * _LOAD_CYCLES
            cycles = panels * rows * (depth // terms) * (a_pass + tile.vectors + _PASS_CYCLES)
            op = ZeroSkipping(node.type, problem, tile, terms=terms)
            weight_bytes = 4 * panels * depth * tile.columns
            yield Offer(cost.streamed(cycles, weight_bytes, machine), partial(_lowered, op, node))


def _is_rectified(x: Node) -> bool:
    """Whether `x` is the result of a ReLU, perhaps capped, moved about or padded."""
    waiting = [x]
    for node in waiting:
        if node.op.is_view or isinstance(node.op, Pad) or node.op == Map("min"):
            waiting.append(node.inputs[0])
        elif isinstance(node.op, Concat):
            waiting += (part for part in node.inputs if part not in waiting)
        elif node.op != Map("max") or not any(is_all(operand, 0) for operand in node.inputs):
            return False
    return True


def _lowered(op: "ZeroSkipping", node: Node) -> Node:
    return op(padded_input(node), pack(node.inputs[1], op.problem, op.tile.columns))


@dataclass(frozen=True)
class ZeroSkipping(Dense):
    """A pass has this many `terms`, which lie side by side in the input."""

    terms: int = _MOST_TERMS

    def band_code(self, frame: Frame, machine: Machine, items: Dim) -> Code:
        problem, driver = self.problem, _SkippingDriver(frame, self, machine, items)
        kind = f"skipping {self.tile}"
        code = driver.code(
            kind, problem.multiplies // (2 * self.tile.lanes), 2 * problem.multiplies
        )
        return replace(code, scratch=driver.sums_bytes + 8 * driver.block * driver.passes)


class _SkippingDriver(Driver):
    """Scratch memory holds a block's sums between passes, and then its masks as [pass][row]. The
    first panel that a thread takes of a block finds those."""

    header = "kernels/zero_skipping.h"
    has_sums = False

    def __init__(self, frame: Frame, op: ZeroSkipping, machine: Machine, band: Dim) -> None:
        super().__init__(frame, op.problem, op.tile, machine, band)
        (x, w), problem, room = frame.anchor.inputs, op.problem, machine.isa.cache // 2
        self.terms, self.passes = op.terms, problem.depth // op.terms
        self.fetches_weights = dims.estimate(w.type.nbytes) > room
        self.fetches_results = dims.estimate(frame.anchor.type.nbytes) > room and band == 0
        if band == 0:
            a_tile = 4 * op.tile.rows * dims.estimate(x.shape[-1] + op.tile.columns)
            self.set_block(max(room // a_tile, _LEAST_TILES))
        self.sums_bytes = 4 * self.block * op.tile.columns
        runs: Sequence[Dim] = [0]
        if window := problem.window:
            runs = tap_offsets(window.size, problem.tap_steps(frame.places[x].strides))
        self.out.table("runs", runs)
        self.out.declare("int64_t", "masked", -1)

    def start_pass(self) -> None:
        out, (x, w), block = self.out, self.frame.anchor.inputs, self.block
        number = indices.variable("pass", self.passes) if self.passes != 1 else 0
        pieces = x.shape[-1] // self.terms
        out.let("number", number)
        out.let("offset", "runs[", number // pieces, "] + ", number % pieces * self.terms)
        out.let("known", "masked == start")
        out.line("if (number == ", self.passes - 1, ") masked = start;")
        out.declare(
            "const float *",
            "weights",
            self.panel_address(w),
            " + ",
            number * self.terms * self.tile.columns,
        )
        out.declare("uint64_t *", "masks", "(uint64_t *)(scratch + ", self.sums_bytes, ")")
        following = out.text("masks + ", (number + 1) % self.passes * block)
        wanted = f"known ? nk_any_nonzeros({following}, stop - start) : {(1 << self.terms) - 1:#x}u"
        out.declare("uint64_t", "wanted", wanted if self.fetches_weights else 0)

    def multiply(self, operands: Sequence[Node]) -> None:
        out, columns = self.out, self.tile.columns
        self.point_at_rows(operands[0], "float", indices.variable("offset", operands[0].type.size))
        out.declare("float *", "sums", f"(float *)scratch + (m - start) * {columns}")
        out.declare("uint64_t *", "own", "masks + number * ", self.block, " + m - start")
        out.let("count", "height")
        share = ceil_div(self.terms, min(dims.estimate(self.block), dims.estimate(self.rows)))
        form = self.form(self.heights[0], prefetch=share * self.fetches_weights)
        with out.outlined("tile", "wanted"):
            given = ("rows", "count", "own", "known", "weights", "wanted", "number > 0", "sums")
            out.do("wanted = nk_skipping_tile", form, self.terms, *given)
        with out.block(out.text("if (number == ", self.passes - 1, ")")):
            self.epilogue()
