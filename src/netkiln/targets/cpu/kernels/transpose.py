"""Float32 transposes that move the last axis, in blocks of squares of vectors."""

from dataclasses import dataclass
from itertools import pairwise

from netkiln.codegen import indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Graph, Node, Shared, dims, rewrite, walk
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32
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
    readers = (x for x in graph.nodes if isinstance(x.op, Planar | Slice | Gather))
    near = walk(
        [x.inputs[0] for x in readers],
        lambda x: not (x.op.is_view or isinstance(x.op, Map | Cast)),
    )
    views = {id(x.op) for x in near}

    def rule(node: Node, shared: Shared) -> Node | None:
        if not isinstance(node.op, Transpose) or id(node.op) in views or node.dtype != FLOAT32:
            return None
        if blocked := _in_blocks(node, machine):
            return blocked
        blocked = _in_blocks(_merged(node), machine)
        return blocked and build.reshape(blocked, node.shape)

    return rewrite(graph, [rule]) if machine.lanes >= 4 else graph


def _in_blocks(node: Node, machine: Machine) -> Node | None:
    wide = [axis for axis, count in enumerate(node.shape) if count != 1]
    if len(wide) < 2 or not isinstance(node.op, Transpose):
        return None
    axes = (max(wide, key=node.op.order.__getitem__), wide[-1])
    fits = all(isinstance(n := node.shape[axis], int) and n >= machine.lanes for axis in axes)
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


def _span(count: int, machine: Machine) -> int:
    """The side, in whole vectors, that covers `count` with the least work."""
    spans = range(machine.lanes, min(count, _SPAN) + 1, machine.lanes)
    return min(spans, key=lambda span: ceil_div(count, span) * (span + machine.lanes))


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
        shape = self.result.shape
        spans = {
            axis: _span(dims.estimate(shape[axis]), machine) for axis in (self.read, self.written)
        }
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
            fill, drain = Block(frame), Block(frame)
            value = fill.value(frame.anchor.inputs[0], tuple(corner[i] for i in self.view.inverse))
            fill.lines.append(("before[q][", p.index, f"] = {value};"))
            drain.finish(tuple(corner), "after[p - run][", q.index, "]")
            out.line(f"_Alignas(64) float before[{q.end}][{p.end}], after[NK_LANES][{q.end}];")
            with out.rolled("q", q.end):
                out.vectorised((p,), fill)
            with out.rolled("run", p.end, step="NK_LANES"):
                with out.rolled("q", q.end, step="NK_LANES"):
                    out.do("nk_transpose", "&before[q][run]", p.end, "&after[0][q]", q.end)
                with out.rolled("p", "run + NK_LANES", "run"):
                    out.vectorised((q,), drain)
        cycles = cost.TRANSPOSE * self.result.size // machine.lanes
        return out.code("transpose", trips(loops), cycles, "kernels/transpose.h")
