"""The plan: every kernel's C function, and the code that launches them in order."""

from typing import Any

from netkiln.codegen import c, memory, plan, program
from netkiln.codegen.places import Buffer
from netkiln.codegen.plan import Step
from netkiln.codegen.scalar import Frame
from netkiln.ir import Dim, Graph, dims
from netkiln.targets.cpu import bands, overwrite
from netkiln.targets.cpu.code import Code, CpuOp, render
from netkiln.targets.cpu.kernels import plain
from netkiln.targets.cpu.machine import Machine

#: A kernel is shared among threads if it and the whole model take at least this many cycles.
_SHARED_KERNEL = 12_000
_SHARED_MODEL = 200_000


def _share(code: Code) -> Dim:
    return dims.ceil_div(code.scratch, memory.ALIGNMENT) * memory.ALIGNMENT


class Plan(plan.Plan[Code]):
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self._machine = machine
        items = bands.grouped(program.items(graph), machine)
        overwrite.reuse_residuals(items)
        super().__init__(graph, items)

    @property
    def is_serial(self) -> bool:
        """Whether no call ever uses the thread pool."""
        return dims.bounds(self._cycles)[1] < _SHARED_MODEL

    @property
    def _cycles(self) -> Dim:
        return dims.total(step.code.cycles for step in self.steps)

    def files(self) -> dict[str, str]:
        values, groups = self._texts()
        files = {
            "nk_kernels.h": render("kernels.h.j2", lanes=self._machine.lanes),
            "nk_plan.c": render(
                "plan.c.j2",
                cycles=self._largest(self._cycles),
                shared_kernel=_SHARED_KERNEL,
                shared_model=_SHARED_MODEL,
                **values,
            ),
        }
        for number, text in enumerate(groups):
            files[f"nk_kernels_{number}.c"] = f'#include "nk_kernels.h"\n{text}'
        return files

    def _step(self, frame: Frame) -> Step[Code]:
        machine, op = self._machine, frame.kernel.anchor.op if frame.kernel.anchor else None
        if isinstance(frame, bands.Chain):
            code = bands.code(frame, machine)
        else:
            code = (op.code if isinstance(op, CpuOp) else plain.code)(frame, machine)
        scratch = Buffer("arena", _share(code) * machine.threads) if code.scratch != 0 else None
        return Step(frame, code, scratch)

    def _function(self, step: Step[Code]) -> str:
        frame, code = step.frame, step.code
        return render(
            "kernel.c.j2",
            kind=code.kind,
            pointers=[
                (name, f"{'const ' * (place != frame.kernel.place)}{c.storage(place.dtype)}")
                for place, name in frame.pointers.items()
            ],
            sizes=[(name, self._sizes.names.index(size)) for size, name in frame.sizes.items()],
            scratch=step.scratch is not None,
            checks=bool(frame.checks),
            body=code.text,
            helpers=code.helpers,
        )

    def _launch_values(self, step: Step[Code]) -> dict[str, Any]:
        return {
            "scratch_bytes": self._dim(_share(step.code)),
            "items": self._dim(step.code.items),
            "cycles": self._dim(step.code.cycles),
        }
