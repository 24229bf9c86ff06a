"""Many of a row's best elements, by a filter and a sort. Few are faster in the plain heap."""

from dataclasses import dataclass, replace

from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Node, dims
from netkiln.ir.types import FLOAT32, INT32, Range
from netkiln.ops import TopK, build
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter, trips

_MANY = 16
#: For each element of a row.
_CYCLES = 10


def lower(node: Node, machine: Machine) -> Node | None:
    match node:
        case Node(TopK(count, axis) as op, [x]) if dims.estimate(count) >= _MANY:
            narrow = x.type.range is not None and x.range.within(Range.of_type(INT32))
            fits = dims.estimate(x.shape[axis]) < 1 << 31 and node.type.size != 0
            if (x.dtype == FLOAT32 or narrow) and fits:
                rows, op = build.move_axis(x, axis, -1), replace(op, axis=x.rank - 1)
                return build.move_axis(Ranking(op(rows).type, op)(rows), -1, axis)
    return None


@dataclass(frozen=True)
class Ranking(CpuOp):
    source: TopK

    def evaluate(self, *inputs: Array) -> Array:
        return self.source.evaluate(*inputs)

    def access(self, operand: int) -> Access:
        return "once"

    @property
    def takes_epilogue(self) -> bool:
        return False

    def code(self, frame: Frame, machine: Machine) -> Code:
        (x,), out, fill = frame.anchor.inputs, KernelWriter(frame), Block(frame)
        (loops, row), count, k = loops_over("i", x.shape[:-1]), x.shape[-1], self.source.count
        column = Loop.over("j", count)
        value = fill.value(x, (*row, column.index))
        key = f"nk_float_key({value})" if x.dtype == FLOAT32 else f"(int32_t){value}"
        fill.lines.append(("keys[", column.index, f"] = {'~' * self.source.largest}{key};"))
        out.line("int32_t *const keys = (int32_t *)(scratch + ", 16 * count, ");")
        with out.items(loops):
            out.vectorised((column,), fill)
            places = frame.text("&", *frame.element(frame.kernel.place, (*row, 0)))
            out.do("nk_rank", "keys", count, k, "(int64_t *)scratch", places)
        code = out.code("topk sorted", trips(loops), _CYCLES * x.type.size, "kernels/ranking.h")
        return replace(code, scratch=20 * count + 4 * (k + machine.lanes))
