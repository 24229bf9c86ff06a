"""The plan: every kernel with its launcher, and the code that queues them in order."""

from netkiln.codegen import c, plan, program
from netkiln.codegen.fusion import fuse
from netkiln.codegen.places import Buffer
from netkiln.codegen.plan import Step
from netkiln.codegen.program import Check, Item, Nested
from netkiln.codegen.scalar import Frame
from netkiln.ir import Graph, dims
from netkiln.ops import Loop, Sizes, TopK
from netkiln.targets.cuda import halves
from netkiln.targets.cuda.code import Code, CudaOp, render
from netkiln.targets.cuda.kernels import plain, ranks, windows
from netkiln.targets.cuda.narrow import MAX_ELEMENTS, NarrowFrame

#: The workspace starts with this much room for nk_control.
CONTROL_BYTES = 2048
_PREFETCHED_BYTES = 16 << 20
STATUSES = {
    "NO_GPU": "there is no NVIDIA GPU with a driver as recent as the CUDA runtime",
    "NO_GPU_MEMORY": "the GPU has too little memory",
    "GPU_FAILED": "the GPU failed",
}


def _asks_host(item: Item) -> bool:
    """Whether what is launched after `item` depends on a tensor's value."""
    if isinstance(item, Nested):
        return not isinstance(item.node.op, Loop) or item.node.op.conditional
    return isinstance(item, Check) and item.measure is not None


class Plan(plan.Plan[Code]):
    def __init__(self, graph: Graph, precision: str) -> None:
        tree = program.items(graph, halves.fuse_in_halves if precision == "f16" else fuse)
        super().__init__(graph, tree, [*STATUSES.values()])
        self._graph = graph
        self.checks = any(step.frame.checks for step in self.steps)
        self.replayable = not any(map(_asks_host, program.flattened(tree)))
        self.workspace = None if self.arena.slots else CONTROL_BYTES + self.arena.fixed

    def files(self) -> dict[str, str]:
        graph, (values, groups) = self._graph, self._texts()
        counts = dict.fromkeys(node.type.size for part in graph.nested() for node in part.nodes)
        main = render(
            "plan.cu.j2",
            unbounded=[self._largest(n) for n in counts if dims.bounds(n)[1] > MAX_ELEMENTS],
            max_elements=MAX_ELEMENTS,
            tensor_bytes=[
                self._largest(x.type.nbytes)
                for x in (*graph.inputs.values(), *graph.outputs.values())
            ],
            clears=any(map(_uses_control, self.steps)),
            **values,
        )
        others = (f'#include "nk_kernels.cuh"\n{text}' for text in groups)
        return {"nk_plan.cu": main} | {f"nk_kernels_{i}.cu": x for i, x in enumerate(others)}

    def _step(self, frame: Frame) -> Step[Code]:
        frame = NarrowFrame(frame.kernel, frame.places, in_body=frame.in_body)
        code = _code(frame)
        return Step(frame, code, Buffer("arena", code.scratch) if code.scratch else None)

    def _function(self, step: Step[Code]) -> str:
        frame, kernel = step.frame, step.frame.kernel
        types = {x: f"{'const ' * (x != kernel.place)}{c.storage(x.dtype)}" for x in frame.pointers}
        # Arithmetic on sizes that is a tensor's value, not an index, may need all 64 bits.
        size = "int64_t" if any(isinstance(x.op, Sizes) for x in kernel.members) else "int"
        passed = {
            f"{types[place]} *__restrict__ {name}": f"tensors[{i}]"
            for i, (place, name) in enumerate(frame.pointers.items())
        }
        passed |= {f"{size} {name}": name for name in frame.sizes.values()}
        passed |= {"char *scratch": "scratch"} if step.scratch else {}
        passed |= {"nk_control *control": "queue->control"} if _uses_control(step) else {}
        passed |= {"int status": "status"} if frame.checks else {}
        return render(
            "kernel.cu.j2",
            code=step.code,
            parameters=passed.keys(),
            launches=step.code.launches(passed.values()),
            sizes=[(name, self._size(size)) for size, name in frame.sizes.items()],
            checks=bool(frame.checks),
            prefetched=_prefetched(frame),
        )

    def _start_kernel(self, step: Step[Code], number: int, name: str, status: str | None) -> str:
        kernel = step.frame.kernel
        doing = c.string(f"launching {(kernel.anchor or kernel.root).label}")
        rest = f"tensors, {self._scratch(step)}, {status or 'NK_OK'}"
        return f"NK_TRY(NK(step)(run->queue, {number}, {doing}, NK(launch_{name}), {rest}));"


def _code(frame: Frame) -> Code:
    anchor = frame.kernel.anchor
    if anchor is None:
        return plain.code(frame)
    if isinstance(anchor.op, CudaOp):
        return anchor.op.code(frame)
    if isinstance(anchor.op, TopK):
        return ranks.code(frame)
    return windows.code(frame) if windows.takes(anchor) else plain.code(frame)


def _prefetched(frame: Frame) -> list[tuple[str, int]]:
    """The weights that a kernel asks for while it waits. Of a table it may need only a few rows."""
    whole = (x for x in frame.pointers if x.buffer.space == "weights" and x.start == 0)
    sizes = [(frame.pointers[x], dims.estimate(x.buffer.nbytes)) for x in whole]
    return [] if frame.checks else [x for x in sizes if x[1] <= _PREFETCHED_BYTES]


def _uses_control(step: Step[Code]) -> bool:
    return bool(step.scratch or step.frame.checks)
