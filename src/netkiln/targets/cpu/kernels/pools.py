"""Float32 pools of images that are stored channels first, with a line's pixels in the vector."""

from dataclasses import dataclass, replace

from netkiln.codegen import c, indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.nest import Loop, loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ir import Array, Graph, Node, Shared, dims, rewrite
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32
from netkiln.ops import Pool, Transpose, build
from netkiln.ops.reductions import identity
from netkiln.passes import identities, layout
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter, trips

#: A window is unrolled along each axis.
_MAX_TAPS = 13
#: The lines of the result in an item. A line is read back once its stores have left their queue.
_BAND = 8


def lower(graph: Graph, machine: Machine) -> Graph:
    """It takes the pools whose input would be transposed for them alone."""

    def rule(node: Node, shared: Shared) -> Node | None:
        match node:
            case Node(Pool("add" | "max") as op, [Node(Transpose((0, 2, 3, 1)), [x]) as moved]):
                width = max(dims.estimate(node.shape[2]), dims.estimate(x.shape[3]) // 2)
                wide = width >= 2 * machine.lanes and 0 not in x.shape
                small = max(op.window.size) <= _MAX_TAPS
                if node.dtype == FLOAT32 and wide and small and not shared(moved):
                    result = build.move_axis(node, -1, 1).type
                    return build.move_axis(PlanarPool(result, op)(x), 1, -1)
        return None

    lowered = rewrite(graph, [rule])
    if lowered is graph:
        return graph
    return rewrite(layout.cancel_transposes(lowered), identities.RULES)


@dataclass(frozen=True)
class PlanarPool(CpuOp):
    """Pools down the columns into padded lines in scratch memory, and then along those."""

    pool: Pool

    def evaluate(self, *inputs: Array) -> Array:
        return self.pool.evaluate(inputs[0].transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)

    def access(self, operand: int) -> Access:
        return "rows"

    def combined(self, block: Block, terms: list[str]) -> str:
        total, *others = terms
        for term in others:
            total = block.let(FLOAT32, c.function(self.pool.combine, FLOAT32, [total, term]))
        return total

    def code(self, frame: Frame, machine: Machine) -> Code:
        (x,), window, shape = frame.anchor.inputs, self.pool.window, self.result.shape
        height, width = x.shape[2:]
        planes, plane = loops_over("i", shape[:2])
        loops, out = (*planes, Loop.over("band", ceil_div(shape[2], _BAND))), KernelWriter(frame)
        pitch = ceil_div(window.before[1] + width + window.after[1], machine.lanes) * machine.lanes
        floats, column = (_BAND + 1) * pitch, Loop.over("x", width)
        out.line("float *const blank = (float *)scratch, *const lines = blank + ", pitch, ";")
        with out.loop("x", floats):
            out.line(f"blank[x] = {c.literal(identity(self.pool.combine, FLOAT32)[()], FLOAT32)};")
        with out.items(loops):
            out.let("top", f"band * {_BAND}")
            out.let("bottom", f"nk_dim_min(top + {_BAND}, ", shape[2], ")")
            with out.rolled("y", "bottom", "top"):
                down, taps = Block(frame), range(window.size[0])
                for tap in taps:
                    y = f"y{tap}"
                    out.let(
                        y,
                        f"y * {window.strides[0]} + ",
                        tap * window.dilations[0] - window.before[0],
                    )
                    line = frame.address(x, (*plane, indices.variable(y, height), 0))
                    inside = out.text(f"{y} >= 0 && {y} < ", height)
                    out.line(f"const float *const line{tap} = {inside} ? {line} : blank;")
                terms = [down.let(FLOAT32, f"line{tap}[", column.index, "]") for tap in taps]
                total = self.combined(down, terms + ["0.0f"] * (self.pool.combine == "add"))
                at = window.before[1] + column.index
                down.lines.append(("lines[(y - top) * ", pitch, " + ", at, f"] = {total};"))
                out.vectorised((column,), down)
            with out.rolled("y", "bottom", "top"):
                along, column = Block(frame), Loop.over("x", shape[3])
                first = column.index * window.strides[1]
                terms = [
                    along.let(FLOAT32, "lines[(y - top) * ", pitch, " + ", first + tap, "]")
                    for tap in range(0, window.spans[1], window.dilations[1])
                ]
                index = (*plane, indices.variable("y", shape[2]), column.index)
                along.finish(index, self.combined(along, terms))
                out.vectorised((column,), along)
        cycles = 2 * sum(window.size) * self.result.size // machine.lanes
        return replace(out.code("pool planar", trips(loops), cycles), scratch=4 * floats)
