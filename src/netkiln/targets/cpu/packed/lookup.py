"""Picking rows of a packed table, such as a model's embeddings."""

from dataclasses import dataclass

from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array
from netkiln.ops import Gather
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.packed.layout import HEADER, Packing
from netkiln.targets.cpu.writer import KernelWriter, trips

#: For each weight.
_CYCLES = 4


@dataclass(frozen=True)
class PackedLookup(CpuOp):
    """Takes the indices, the strips and any palettes. The strips' `count` columns are the rows."""

    packing: Packing
    count: int

    def evaluate(self, *inputs: Array) -> Array:
        picks, *stored = inputs
        table = self.packing.unpack(*stored)[: self.count, : self.result.shape[-1]]
        return Gather(0).evaluate(table, picks)

    def access(self, operand: int) -> Access:
        return "once" if operand == 0 else "dense"

    def code(self, frame: Frame, machine: Machine) -> Code:
        node, out, packing = frame.anchor, KernelWriter(frame), self.packing
        loops, index = loops_over("i", node.shape[:-1])
        term, pick, body = Loop.over("k", node.shape[-1]), Block(frame), Block(frame)
        row = pick.checked(node, node.inputs[0], pick.value(node.inputs[0], index), self.count)
        column = out.text("(int)", row % packing.columns)
        weight = out.call("nk_packed_weight", packing.declare(out), "weights", "k", column)
        body.finish((*index, term.index), weight)
        with out.items(loops):
            out.statements(pick.lines)
            out.declare("const nk_panel", "weights", packing.panel(out, row // packing.columns))
            with out.nested([term]):
                out.statements(body.lines)
        return out.code(f"gather {packing.name}", trips(loops), _CYCLES * node.type.size, HEADER)
