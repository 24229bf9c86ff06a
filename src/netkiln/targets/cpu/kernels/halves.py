"""Casts between float32 and float16 by the processor's own instructions, which a C compiler does
not find in a plain loop."""

from dataclasses import dataclass

from netkiln.codegen.scalar import Frame
from netkiln.ir import Array, Node, dims
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import is_half
from netkiln.ops import Cast
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter

#: The elements in an item. A smaller tensor is better cast within the kernel beside it.
_RUN = 2048


def lower(node: Node, machine: Machine) -> Node | None:
    match node:
        case Node(Cast(dtype), [x]) if {dtype.name, x.dtype.name} == {"float16", "float32"}:
            if machine.isa.converts_halves and dims.estimate(*x.shape) >= _RUN:
                return HalfCast(node.type)(x)
    return None


@dataclass(frozen=True)
class HalfCast(CpuOp):
    def evaluate(self, *inputs: Array) -> Array:
        return Cast(self.result.dtype).evaluate(*inputs)

    @property
    def takes_epilogue(self) -> bool:
        return False

    def code(self, frame: Frame, machine: Machine) -> Code:
        (x,), size, out = frame.anchor.inputs, self.result.size, KernelWriter(frame)
        source, target = frame.pointer(frame.places[x]), frame.pointer(frame.kernel.place)
        out.let("first", f"begin * {_RUN}")
        out.let("count", f"nk_dim_min(end * {_RUN}, ", size, ") - first")
        way = "from" if is_half(x.dtype) else "to"
        out.do(f"nk_cast_{way}_float16", f"{source} + first", "count", f"{target} + first")
        return out.code("cast", ceil_div(size, _RUN), size // machine.lanes, "kernels/halves.h")
