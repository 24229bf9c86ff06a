"""Transposes that move the last axis, in blocks of squares of vectors of float32. Integers travel
as the bits of floats, and narrow ones share a float with their neighbours in the result."""

from dataclasses import dataclass
from itertools import pairwise

from netkiln.codegen import c, indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Dim, DType, Graph, Node, Shared, dims, rewrite, walk
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32, is_integer
from netkiln.ops import Cast, Gather, Map, Slice, Transpose, build
from netkiln.targets.cpu import cost
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.kernels.planar import Planar
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter, trips

#: The longest side of a block. Memory is faster in runs of several cache lines.
_SPAN = 64


def lower(graph: Graph, machine: Machine) -> Graph:
    """A transpose stays a view for a reader that transposes by itself, or picks only a part."""
    readers = (x for x in graph.nodes if isinstance(x.op, Planar | Slice) or _picks_a_part(x))
    near = walk(
        [x.inputs[0] for x in readers],
        lambda x: not (x.op.is_view or isinstance(x.op, Map | Cast)),
    )
    views = {id(x.op) for x in near}

    def rule(node: Node, shared: Shared) -> Node | None:
        fits = node.dtype == FLOAT32 or (is_integer(node.dtype) and node.dtype.itemsize <= 4)
        if not isinstance(node.op, Transpose) or id(node.op) in views or not fits:
            return None
        if blocked := _in_blocks(node, machine):
            return blocked
        blocked = _in_blocks(_merged(node), machine)
        blocked = blocked or _in_blocks(_merged(_last_axis_apart(node)), machine)
        return blocked and build.reshape(blocked, node.shape)

    return rewrite(graph, [rule]) if machine.lanes >= 4 else graph


def _picks_a_part(node: Node) -> bool:
    """A gather of single elements, or of fewer than there are."""
    if not isinstance(node.op, Gather):
        return False
    x, *positions = node.inputs
    picks_rows = node.op.axis + len(positions) < x.rank
    return not picks_rows or dims.estimate(*node.shape) < dims.estimate(*x.shape)


def _in_blocks(node: Node, machine: Machine) -> Node | None:
    wide = [axis for axis, count in enumerate(node.shape) if count != 1]
    if len(wide) < 2 or not isinstance(node.op, Transpose):
        return None
    axes = (max(wide, key=node.op.order.__getitem__), wide[-1])
    sides = zip(axes, _square(node.dtype, machine), strict=True)
    fits = all(isinstance(n := node.shape[axis], int) and n >= side for axis, side in sides)
    return (
        BlockTranspose(node.type, node.op, *axes)(*node.inputs)
        if fits and len({*axes}) > 1
        else None
    )


def _merged(node: Node) -> Node:
    """The same transpose, with axes that move together made one: a small image's, for example."""
    assert isinstance(node.op, Transpose)
    (x,), order = node.inputs, node.op.order
    firsts = [axis for i, axis in enumerate(order) if i == 0 or axis != order[i - 1] + 1]
    cuts = sorted(firsts)
    shape = tuple(dims.product(x.shape[a:b]) for a, b in pairwise((*cuts, x.rank)))
    return build.transpose(build.reshape(x, shape), tuple(map(cuts.index, firsts)))


def _last_axis_apart(node: Node) -> Node:
    """The same transpose in two, of which the second moves the operand's last axis alone."""
    assert isinstance(node.op, Transpose)
    (x,), order, last = node.inputs, node.op.order, node.rank - 1
    others = build.transpose(x, (*(axis for axis in order if axis != last), last))
    place = order.index(last)
    return Transpose((*range(place), last, *range(place, last)))(others)


def _square(dtype: DType, machine: Machine) -> tuple[int, int]:
    """The elements in a square of floats, along the axis that is read and the one written."""
    return machine.lanes, machine.lanes * 4 // dtype.itemsize


def _span(count: int, side: int) -> int:
    """The length, in whole sides of a square, that covers `count` with the least work."""
    spans = range(side, min(count, _SPAN) + 1, side)
    return min(spans, key=lambda span: ceil_div(count, span) * (span + side))


@dataclass(frozen=True)
class BlockTranspose(CpuOp):
    """The result's axis `read` is dense in the operand, and `written` in the result. The last
    block along each overlaps the one before."""

    view: Transpose
    read: int
    written: int

    def evaluate(self, *inputs: Array) -> Array:
        return self.view.evaluate(*inputs)

    def access(self, operand: int) -> Access:
        return "once"

    def code(self, frame: Frame, machine: Machine) -> Code:
        shape, dtype = self.result.shape, self.result.dtype
        sides = zip((self.read, self.written), _square(dtype, machine), strict=True)
        spans = {axis: _span(dims.estimate(shape[axis]), side) for axis, side in sides}
        kind, pack = c.ctype(dtype), 4 // dtype.itemsize
        grid = tuple(ceil_div(n, spans.get(axis, 1)) for axis, n in enumerate(shape))
        loops, block = loops_over("i", grid)
        out, corner, (p, q) = KernelWriter(frame), list(block), map(Loop.over, "pq", spans.values())
        with out.items(loops):
            for (axis, span), within in zip(spans.items(), (p, q), strict=True):
                corner[axis] = block[axis] * span
                if shape[axis] % span != 0:
                    out.let(f"first{axis}", dims.minimum(corner[axis], shape[axis] - span))
                    corner[axis] = indices.variable(f"first{axis}", shape[axis] - span + 1)
                corner[axis] += within.index
            run = {p.symbol.name: indices.variable("run", p.end)}
            square = tuple(dims.substitute(i, run) for i in corner)
            fill, drain = Block(frame), Block(frame)
            x, place, words = frame.anchor.inputs[0], frame.kernel.place, q.end // pack
            for part in range(pack):
                row = {q.symbol.name: indices.variable("word", words) * pack + part}
                at = tuple(dims.substitute(corner[i], row) for i in self.view.inverse)
                value = fill.value(x, at)
                fill.lines.append(("before[word][", p.index * pack + part, f"] = {value};"))
            drain.finish(tuple(corner), "after[p - run][", q.index, "]")
            source = frame.places.get(x) if x not in frame.kernel.members else None
            # A side with no arithmetic, and with dense runs of whole floats, is not staged.
            if pack == 1 and source and source.strides[self.view.order[self.read]] == 1:
                start = frame.address(x, tuple(square[i] for i in self.view.inverse))
                before = start, source.strides[self.view.order[self.written]]
            else:
                before = f"&before[q / {pack}][run * {pack}]", p.end
                out.line(f"_Alignas(64) {kind} before[{words}][{p.end * pack}];")
                with out.rolled("word", words):
                    out.vectorised((p,), fill)
            is_plain = frame.kernel.root is frame.anchor and place.strides[self.written] == 1
            after: tuple[str, Dim] = "&after[0][q]", words
            if stages := not is_plain or place.strides[self.read] % pack != 0:
                out.line(f"_Alignas(64) {kind} after[NK_LANES][{q.end}];")
            else:
                start = frame.text("&", *frame.element(place, square))
                after = start, place.strides[self.read] // pack
            with out.rolled("run", p.end, step="NK_LANES"):
                with out.rolled("q", q.end, step=machine.lanes * pack):
                    out.do("nk_transpose", *before, *after)
                if stages:
                    with out.rolled("p", "run + NK_LANES", "run"):
                        out.vectorised((q,), drain)
        cycles = cost.TRANSPOSE * self.result.size // machine.lanes
        return out.code("transpose", trips(loops), cycles, "kernels/transpose.h")
