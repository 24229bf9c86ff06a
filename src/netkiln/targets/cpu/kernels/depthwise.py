"""Float32 depthwise convolutions and pools: channels in the vector, a run of pixels in the tile.

So do convolutions whose groups are smaller than a vector, by shuffling inputs within each group.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product
from math import inf, prod

from netkiln.codegen import indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Node, dims
from netkiln.ir.types import FLOAT32
from netkiln.ops import Conv, Pool, Window, build
from netkiln.ops.shapes import replaced
from netkiln.targets.cpu.code import Code, CpuOp, Lines, over_items, render, vector_loops
from netkiln.targets.cpu.kernels.tiles import MAX_CHAIN, Tile
from netkiln.targets.cpu.machine import Machine

#: A longer window is looped over, not unrolled.
_MAX_UNROLLED = 7
#: A fused expression of up to this many statements is unrolled, so sums stay in registers.
_SHORT_FINISH = 8


def lower(node: Node, machine: Machine) -> Node | None:
    if node.dtype != FLOAT32 or node.rank < 3 or node.type.size == 0:
        return None
    match node.op, node.shape[-1]:
        case Conv(), int(channels) if copied := on_copies(node, machine.lanes - 1):
            return copied if channels >= machine.lanes else None
        case Conv(window, groups), int(channels) if groups > 1:
            members, combine = channels // groups, "add"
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
    width, tallest = node.shape[-2], machine.registers // (2 * vectors) if vectors > 1 else 8
    if isinstance(width, int):
        tallest = -(-width // -(-width // tallest)) if width else 1
    zeros = (0,) * (node.rank - 2)
    x, *weights = node.inputs
    x = build.pad(x, (0, *window.before, 0), (0, *window.after, 0), -inf if combine == "max" else 0)
    bare = replace(window, before=zeros, after=zeros)
    return Depthwise(node.type, bare, Tile(tallest, vectors, lanes), combine)(x, *weights)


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
    """The last block of channels overlaps the one before, so that every vector is whole.

    Without weights, it is a pool.
    """

    window: Window
    tile: Tile
    combine: str

    def access(self, operand: int) -> Access:
        return "rows" if operand == 0 else "dense"

    def lines(self, axis: int) -> Lines | None:
        if axis != 1 or len(self.result.shape) < 4:
            return None
        items = dims.product(self.result.shape[2:-2])
        return Lines(items, self.window.strides[0], self.window.spans[0])

    def code(self, frame: Frame, machine: Machine) -> Code:
        (x, *weights), window, tile = frame.anchor.inputs, self.window, self.tile
        *outer, width, channels = self.result.shape
        lines, line = loops_over("i", tuple(outer))
        unrolled = window.size[-1] if window.size[-1] <= _MAX_UNROLLED else 1
        taps, tap = loops_over("w", (*window.size[:-1], window.size[-1] // unrolled))
        first = indices.variable("first", channels - tile.columns + 1)
        where = (*line[1:], indices.variable("m", width))
        axes = zip(where, window.strides, tap, window.dilations, strict=True)
        seen = (line[0], *(i * stride + t * dilation for i, stride, t, dilation in axes), first)
        members = dims.estimate(weights[0].shape[-2]) if weights else 1
        columns: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for row, t in product(range(tile.rows), range(unrolled)):
            columns[row * window.strides[-1] + t * window.dilations[-1]].append((row, t))
        lane, body = Loop.over("j", tile.columns), Block(frame)
        index = (*line, indices.variable("row", width), first + lane.index)
        body.finish(index, "sum[", lane.index, "]")
        text = render(
            "depthwise.c.j2",
            tile=tile,
            is_short=len(body.lines) <= _SHORT_FINISH,
            width=frame.text(width),
            channels=channels,
            heights=tile.heights(width),
            taps=[(loop.name, loop.end) for loop in taps],
            unrolled=unrolled,
            columns=sorted(columns.items()),
            members=members,
            pixel=frame.text(frame.places[x].strides[-2]),
            input_address=frame.address(x, seen),
            weight_address=frame.address(weights[0], (*tap, 0, first)) if weights else None,
            combine=self.combine,
            finish=vector_loops(frame, (lane,), body),
        )
        text, items = over_items(frame, lines, text.splitlines())
        multiplies = dims.product(self.result.shape) * prod(window.size) * members
        kind = "pool" if not weights else "depthwise" if members == 1 else "grouped"
        return Code(kind, text, items, 2 * multiplies // tile.lanes, 2 * multiplies * len(weights))
