"""Softmax and normalisation over the last axes: a team of threads holds a row in registers."""

from dataclasses import dataclass
from math import prod

from netkiln.codegen import c, indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Node, dims
from netkiln.ir.types import FLOAT32
from netkiln.ops import Normalize, Softmax
from netkiln.ops.composites import row_axis
from netkiln.targets.cuda import code as cuda
from netkiln.targets.cuda.code import Code, CudaOp, statements

_MAX_LANES = 1024
_MAX_KEPT = 16
#: The values that a thread holds of a row whose length is open.
_OPEN_KEPT = 8


def claims(node: Node) -> bool:
    return row_axis(node) is not None


def lower(node: Node) -> Node | None:
    axis = row_axis(node)
    epsilon = node.op.epsilon if isinstance(node.op, Normalize) else None
    return None if axis is None else Rows(node.type, axis, epsilon)(*node.inputs)


@dataclass(frozen=True)
class Rows(CudaOp):
    """Normalises the axes from `axis` on; or, with no `epsilon`, takes their softmax."""

    axis: int
    epsilon: float | None

    def access(self, operand: int) -> Access:
        return "once"

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        rows = x.reshape(prod(x.shape[: self.axis]), prod(x.shape[self.axis :]))
        op = Softmax(1) if self.epsilon is None else Normalize((1,), self.epsilon)
        return op.evaluate(rows).reshape(x.shape)

    def code(self, frame: Frame) -> Code:
        outer, inner = self.result.shape[: self.axis], self.result.shape[self.axis :]
        (loops, row), count = loops_over("i", outer), dims.product(inner)
        index = row + indices.unflatten(indices.variable("at", count), inner)
        typical = dims.estimate(count)
        lanes = cuda.power_of_two(min(max(typical // 4, min(typical, 32)), _MAX_LANES))
        kept = min(dims.ceil_div(count, lanes), _MAX_KEPT) if isinstance(count, int) else _OPEN_KEPT
        load, finish = Block(frame), Block(frame)
        load.lines.append((f"return {load.value(frame.anchor.inputs[0], index)};",))
        finish.finish(index, "result")
        kind = "softmax" if self.epsilon is None else "normalize"
        epsilon = [] if self.epsilon is None else [c.literal(self.epsilon, FLOAT32)]
        body = cuda.render(
            "rows.cu.j2",
            load=statements(frame, load.lines),
            finish=statements(frame, finish.lines),
            threads=cuda.team_block(lanes, 1),
            lanes=lanes,
            kept=kept,
            count=frame.text(count),
            method=kind,
            arguments=[*epsilon, "finish"],
        )
        return Code(kind, (cuda.in_teams(frame, loops, lanes, 1, body),))
