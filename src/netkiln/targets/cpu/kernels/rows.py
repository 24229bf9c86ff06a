"""Softmax and normalisation over the last axes: a few rows at a time, while they are in cache."""

from dataclasses import dataclass, replace

from netkiln.codegen import c, indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Node, dims
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32
from netkiln.ops import LogSoftmax, Normalize, Softmax
from netkiln.ops.composites import row_axis
from netkiln.targets.cpu.kernel import Code, CpuOp, Lines
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter, streams

_SHORT_ROW = 4
_MANY_ROWS = 256
#: Rows go through each step together, so that one's latencies hide behind the others' work.
_BLOCK_ROWS = 16
_BLOCK_FLOATS = 2048
#: For each vector.
_CYCLES = 12


def _first_axis(node: Node) -> int | None:
    """Many very short rows are faster side by side, as plain loops."""
    if isinstance(node.op, LogSoftmax):
        node = Softmax(node.op.axis)(*node.inputs)
    if (axis := row_axis(node)) is None:
        return None
    short = dims.at_most(dims.product(node.shape[axis:]), _SHORT_ROW)
    return None if short and dims.estimate(*node.shape[:axis]) >= _MANY_ROWS else axis


def claims(node: Node) -> bool:
    return _first_axis(node) is not None


def lower(node: Node, machine: Machine) -> Node | None:
    axis = _first_axis(node)
    epsilon = node.op.epsilon if isinstance(node.op, Normalize) else None
    is_log = isinstance(node.op, LogSoftmax)
    return None if axis is None else Rows(node.type, axis, epsilon, is_log)(*node.inputs)


@dataclass(frozen=True)
class Rows(CpuOp):
    """Normalises the axes from `axis` on; or, with no `epsilon`, takes their softmax or its log."""

    axis: int
    epsilon: float | None
    is_log: bool = False

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        rows = x.reshape(*x.shape[: self.axis], dims.estimate(*x.shape[self.axis :]))
        softmax = (LogSoftmax if self.is_log else Softmax)(self.axis)
        op = softmax if self.epsilon is None else Normalize((self.axis,), self.epsilon)
        return op.evaluate(rows).reshape(x.shape)

    def access(self, operand: int) -> Access:
        return "once"

    def lines(self, axis: int) -> Lines | None:
        rest = self.result.shape[axis + 1 : self.axis]
        return Lines(dims.product(rest)) if 0 <= axis < self.axis else None

    def code(self, frame: Frame, machine: Machine) -> Code:
        lead, rest = self.result.shape[: self.axis], self.result.shape[self.axis :]
        items, count = dims.product(lead), dims.product(rest)
        row = indices.unflatten(indices.variable("item", items), lead)
        along, column = loops_over("j", rest)
        position = indices.flatten(column, rest)
        fill, drain = Block(frame), Block(frame)
        value = fill.value(frame.anchor.inputs[0], row + column)
        fill.lines.append(("row[", position, f"] = {value};"))
        sign = "-" if self.is_log else "*"
        drain.finish(row + column, "row[", position, f"] {sign} scales[item - first]")
        kind = "log_" * self.is_log + "softmax" if self.epsilon is None else "normalize"
        padded = ceil_div(count, machine.lanes) * machine.lanes
        block = max(min(_BLOCK_FLOATS // max(dims.estimate(padded), 1), _BLOCK_ROWS), 1)
        block = min(block, max(dims.estimate(items), 1))
        out = KernelWriter(frame)
        out.line("float *const rows = (float *)scratch;")
        with out.loop("first", out.text(count, " > 0 ? end : 0").join("()"), "begin", block):
            out.let("stop", "first + 1" if block == 1 else f"nk_dim_min(first + {block}, end)")
            out.line(f"float scales[{block}];")
            with out.rolled("item", "stop", "first"):
                out.line("float *const row = rows + (item - first) * ", padded, ";")
                out.do(
                    "nk_pad_row", "row", count, padded, "-INFINITY" if self.epsilon is None else 0
                )
                out.vectorised(along, fill)
            if self.is_log:
                out.line("const float *next = rows, *results = rows;")
                for name, body, item in (("next", fill, "stop"), ("results", drain, "first")):
                    for start in [x for j in along for x in streams(body, j, "item")][-1:]:
                        with out.block():
                            out.let("item", item)
                            out.line(f"{name} = (const float *){start};")
                out.do(
                    "nk_log_softmax_rows",
                    "rows",
                    "stop - first",
                    padded,
                    "scales",
                    "next",
                    "results",
                )
            elif self.epsilon is None:
                out.do("nk_softmax_rows", "rows", "stop - first", padded, "scales")
            else:
                epsilon = c.literal(self.epsilon, FLOAT32)
                out.do(
                    "nk_normalize_rows", "rows", "stop - first", count, padded, epsilon, "scales"
                )
            with out.rolled("item", "stop", "first"):
                out.line("const float *const row = rows + (item - first) * ", padded, ";")
                out.vectorised(along, drain)
        cycles = _CYCLES * self.result.size // machine.lanes
        return replace(out.code(kind, items, cycles, "kernels/rows.h"), scratch=4 * block * padded)
