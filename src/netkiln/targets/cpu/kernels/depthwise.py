"""Float32 depthwise convolutions and pools: channels in the vector, a run of pixels in the tile.

So do convolutions whose groups are smaller than a vector, by shuffling inputs within each group.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, inf, prod
from typing import Literal

from netkiln.codegen.fusion import Access
from netkiln.codegen.scalar import Frame
from netkiln.ir import Array, Node, dims
from netkiln.ir.types import FLOAT32
from netkiln.ops import Conv, Pool, Window, build
from netkiln.ops.shapes import replaced
from netkiln.targets.cpu.gemm import denormals
from netkiln.targets.cpu.gemm.driver import Driver
from netkiln.targets.cpu.gemm.problem import MAX_CHAIN, Problem, Tile, evened, tap_offsets
from netkiln.targets.cpu.kernel import Code, CpuOp, Lines
from netkiln.targets.cpu.machine import Machine

#: A longer window is looped over, not unrolled.
_MAX_UNROLLED = 7
#: The most inputs along a line that one tile slides over: as many as NK_UNROLLED unrolls.
_MAX_SPAN = 64


def lower(node: Node, machine: Machine) -> Node | None:
    if node.dtype != FLOAT32 or node.rank < 3 or node.type.size == 0:
        return None
    combine: Literal["add", "max"] | None
    match node.op, node.shape[-1]:
        case Conv(), int(channels) if copied := on_copies(node, machine.lanes - 1):
            return copied if channels >= machine.lanes else None
        case Conv(window, groups), int(channels) if groups > 1:
            members, combine = channels // groups, None
            shuffles = members < machine.lanes <= channels and machine.lanes % members == 0
            if channels != node.inputs[0].shape[-1] or not (members == 1 or shuffles):
                return None
            if members * prod(window.size) > MAX_CHAIN:
                return None
        case Pool() as op, _ if _separates(node, op.window):
            for axis in range(node.rank - 2):
                node = replace(op, window=_along(op.window, axis))(node if axis else node.inputs[0])
            return node
        case Pool("add" | "max" as combine, window), int(channels) if channels >= machine.lanes > 1:
            if prod(window.size) > _MAX_UNROLLED**2:
                return None
        case _:
            return None
    lanes = machine.lanes
    while lanes > channels:
        lanes //= 2
    vectors = 2 if channels % (2 * lanes) == 0 else 1
    width, tallest = node.shape[-2], machine.isa.registers // (2 * vectors) if vectors > 1 else 8
    if isinstance(width, int):
        tallest = evened(width, tallest) if width else 1
    x, *weights = node.inputs
    x = build.pad(x, (0, *window.before, 0), (0, *window.after, 0), -inf if combine == "max" else 0)
    depth = prod(window.size) * (weights[0].shape[-2] if weights else 1)
    problem, scaled = Problem.of_lines(node.shape, depth, window), denormals.scaled_operand(node)
    kernel = Depthwise(node.type, problem, Tile(tallest, vectors, lanes), combine, scaled)
    return kernel(*denormals.with_scaled([x, *weights], scaled))


def on_copies(node: Node, most: int) -> Node | None:
    """Up to `most` filters for each channel, as one filter for each copy of it."""
    assert isinstance(node.op, Conv)
    (x, w), groups, filters = node.inputs, node.op.groups, dims.estimate(node.shape[-1])
    if groups != x.shape[-1] or not 1 < groups < filters <= groups * most:
        return None
    copies = build.broadcast(build.reshape(x, (*x.shape, 1)), (*x.shape, filters // groups))
    return Conv(node.op.window, filters)(build.reshape(copies, (*x.shape[:-1], filters)), w)


def _separates(node: Node, window: Window) -> bool:
    """Whether pooling one axis at a time saves more than its extra passes cost."""
    reads = dims.estimate(node.type.size) * prod(window.size)
    overlaps = reads > 2 * dims.estimate(node.inputs[0].type.size)
    return overlaps and prod(window.size) > 2 * sum(window.size) * prod(window.strides)


def _along(window: Window, axis: int) -> Window:
    ones, zeros = ((n,) * len(window.size) for n in (1, 0))
    steps = (replaced(ones, axis, x[axis]) for x in (window.size, window.strides, window.dilations))
    before, after = (replaced(zeros, axis, x[axis]) for x in (window.before, window.after))
    size, strides, dilations = map(dims.static, steps)
    return Window(size, strides, dilations, before, after)


@dataclass(frozen=True)
class Depthwise(CpuOp):
    """Takes the padded input and the weights or, for a pool, says how to `combine` the inputs."""

    problem: Problem
    tile: Tile
    combine: Literal["add", "max"] | None
    scaled: int | None

    @property
    def window(self) -> Window:
        assert self.problem.window is not None
        return self.problem.window

    def evaluate(self, *inputs: Array) -> Array:
        if self.combine:
            return Pool(self.combine, self.window).evaluate(inputs[0])
        x, w, *_ = inputs
        return Conv(self.window, x.shape[-1] // w.shape[-2]).evaluate(x, w)

    def access(self, operand: int) -> Access:
        return "rows" if operand == 0 else "dense"

    def lines(self, axis: int) -> Lines | None:
        if axis != 1 or len(self.result.shape) < 4:
            return None
        items = dims.product(self.result.shape[2:-2])
        return Lines(items, self.window.strides[0], self.window.spans[0])

    def code(self, frame: Frame, machine: Machine) -> Code:
        driver, multiplies = _DepthwiseDriver(frame, self, machine), self.problem.multiplies
        kind = "pool" if self.combine else "depthwise" if driver.members == 1 else "grouped"
        cycles = 2 * multiplies // self.tile.lanes
        return driver.code(kind, cycles, 0 if self.combine else 2 * multiplies, self.scaled)


class _DepthwiseDriver(Driver):
    """An item is one line. The window is in runs of `taps` along it, `unit` pixels being a step."""

    sweeps_panels = overlaps = keeps_sums = True

    def __init__(self, frame: Frame, op: Depthwise, machine: Machine) -> None:
        super().__init__(frame, op.problem, op.tile, machine)
        self.op, self.block, window = op, self.rows, op.window
        self.members = op.problem.depth // prod(window.size)
        stride, dilation, self.taps = window.strides[-1], window.dilations[-1], window.size[-1]
        self.unit = gcd(stride, dilation)
        span = ((op.tile.rows - 1) * stride + window.spans[-1]) // self.unit
        if not 1 < self.taps <= _MAX_UNROLLED or span >= _MAX_SPAN:
            self.taps, self.unit = 1, stride
        steps = op.problem.tap_steps(frame.places[frame.anchor.inputs[0]].strides)
        self.runs = tap_offsets((*window.size[:-1], window.size[-1] // self.taps), steps)
        self.out.table("runs", self.runs)

    def multiply(self, operands: Sequence[Node]) -> None:
        (x, *weights), window, first = operands, self.op.window, self.first_column
        stride, dilation = window.strides[-1] // self.unit, window.dilations[-1] // self.unit
        slide = {"taps": self.taps, "stride": stride, "dilation": dilation, "members": self.members}
        combine = f"NK_{self.op.combine or 'convolve'}".upper()
        pixels = (self.row_address(x, self.m, first), self.unit * self.frame.places[x].strides[-2])
        w = self.frame.address(weights[0], (*[0] * (x.rank - 1), first)) if weights else "NULL"
        rest = ("runs", len(self.runs), w, self.problem.columns, "sums")
        for height in self.each_height():
            form = self.form(height, combine=combine, **slide)
            self.out.do(f"nk_depthwise_tile{self.tile.lanes}", form, *pixels, *rest)
