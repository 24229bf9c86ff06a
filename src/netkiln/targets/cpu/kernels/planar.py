"""The channel-first convolution kernel: pixels in the vector, and a list of weights a filter."""

from dataclasses import dataclass, replace
from math import lcm

from netkiln.codegen import indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.indices import Index
from netkiln.codegen.nest import Loop, Nest
from netkiln.codegen.scalar import Block, Frame, expressions
from netkiln.ir import Dim, Node, Op, Shape, Shared, dims, walk
from netkiln.ir.types import FLOAT32
from netkiln.ops import Cast, Constant, Input, Map, Reshape, Transpose, build
from netkiln.targets.cpu.code import Code, CpuOp, render, vector_loops
from netkiln.targets.cpu.kernels.planes import MAX_GROUP, Scheme
from netkiln.targets.cpu.kernels.tiles import MAX_CHAIN
from netkiln.targets.cpu.machine import Machine

#: A sum that is too long for one chain goes in runs of this many terms.
RUN = 1024


def absorb_view(node: Node, shared: Shared) -> Node | None:
    """The kernel takes over the views after it, so that its result is stored in their order."""
    match node:
        case Node(Reshape() | Transpose(), [Node(Planar() as op, inputs) as y]) if not shared(y):
            return replace(op, result=node.type, views=(*op.views, node.op))(*inputs)
    return None


def is_turned(x: Node) -> bool:
    """Whether `x` is a view, or an elementwise function of one, that puts another axis last."""
    index = indices.variable("last", x.shape[-1])
    at: indices.Index = (*[0] * (x.rank - 1), index)
    while x.op.is_view or isinstance(x.op, Map | Cast):
        if x.op.is_view:
            at, x = indices.operand_index(x, at), x.inputs[0]
        else:
            x = max(x.inputs, key=lambda operand: dims.estimate(operand.type.size))
            at = indices.broadcast_index(at, x.shape)
    return bool(at) and at[-1] == 0


def reads_only_inputs(x: Node) -> bool:
    """Whether `x` is an elementwise function of the model's inputs."""
    beyond: list[Node] = []

    def stop(node: Node) -> bool:
        if not (node.op.is_view or isinstance(node.op, Map | Cast | Input | Constant)):
            beyond.append(node)
        return bool(beyond)

    walk([x], stop)
    return not beyond


@dataclass(frozen=True)
class Planar(CpuOp):
    """Takes the input, the blocks' values and offsets, and where each row of blocks starts.

    Its result is `views` of `shape`, which like the input is `[image, channel, row, column]`.
    Either is turned in registers on the way, if it is stored channels-last.
    """

    shape: Shape
    scheme: Scheme
    before: Shape
    density: float | None
    computes_input: bool
    views: tuple[Op, ...] = ()

    finishes_once = True

    def access(self, operand: int) -> Access:
        return "dense" if operand else "once" if self.computes_input else "many"

    def code(self, frame: Frame, machine: Machine) -> Code:
        x, values, offsets, starts = frame.anchor.inputs
        scheme, (images, filters, height, width) = self.scheme, self.shape
        down, across, lanes = scheme.down, scheme.across, scheme.lanes
        grid = (images, dims.ceil_div(height, down.count), dims.ceil_div(width, across.count))
        bands, names = dims.product(grid), ("image", "band_row", "band_column")
        image, row, column = (
            0 if n == 1 else indices.variable(name, n) for name, n in zip(names, grid, strict=True)
        )
        place = indices.unflatten(indices.variable("band", bands), grid)
        corner = (image, row * down.count, column * across.count)
        can_turn = lanes == machine.lanes >= 4
        staging = self._staging(frame, corner, can_turn)
        group, finishing = self._finishing(frame, corner, can_turn)
        channels = max(dims.estimate(x.shape[1]), lanes)
        planes_size = _aligned(channels * scheme.planes * scheme.plane_size + scheme.span)
        stage_size = 0 if scheme.is_staged_in_place else _aligned(channels * scheme.stage_size)
        common = {"scheme": scheme, "span": scheme.span, "offset_type": f"{offsets.dtype.name}_t"}
        common["run"] = RUN * (dims.estimate(x.shape[1]) * down.taps * across.taps > MAX_CHAIN)
        text = render(
            "planar.c.j2",
            **common,
            position=[(name, frame.text(i)) for name, i in zip(names, place, strict=True)],
            channels=dims.estimate(x.shape[1]),
            filters=filters,
            group=group,
            planes_size=planes_size,
            stage_size=stage_size,
            staging=staging,
            finishing=finishing,
            tables=[frame.address(table, (0,) * table.rank) for table in (values, offsets, starts)],
        )
        work = images * height * width * (values.shape[0] - 1) * scheme.block
        return Code(
            f"{'planar' if self.density is None else 'sparse'} {scheme.block}x1",
            text,
            bands * scheme.parts,
            (work + 4 * (x.type.size + self.result.size)) // lanes,
            2 * work,
            scratch=4 * (planes_size + stage_size + group * scheme.span),
            helpers=render("planar_tile.c.j2", **common),
            notes={} if self.density is None else {"density": self.density},
        )

    def _staging(self, frame: Frame, corner: Index, can_turn: bool) -> dict[str, object]:
        """The part of the band that lies inside the input, and the loops that copy it."""
        x, scheme = frame.anchor.inputs[0], self.scheme
        axes, channels = (scheme.down, scheme.across), dims.estimate(x.shape[1])
        skips, counts, firsts = [], [], []
        for axis, start, pad, size in zip(axes, corner[1:], self.before, x.shape[2:], strict=True):
            first = start * axis.stride - pad
            skips.append(skip := dims.maximum(-first, 0))
            counts.append(_clipped(size - first, axis.reach) - skip)
            firsts.append(first + skip)
        r, q = (_loop(n, a.reach, count) for n, a, count in zip("rq", axes, counts, strict=True))
        k, at = Loop.over("k", channels), (skips[0] + r.index) * scheme.stage_pitch + skips[1]

        def read(channel: Dim, *target: str | Dim) -> Block:
            block = Block(frame)
            value = block.value(x, (corner[0], channel, firsts[0] + r.index, firsts[1] + q.index))
            block.lines.append((*target, f" = {value};"))
            return block

        turned = can_turn and channels >= 4 and _runs_along(read(k.index, ""), k, q)
        if turned:
            j = Loop.over("j", min(scheme.lanes, channels))
            channel = indices.variable("k", channels - j.count + 1) + j.index
            loops = vector_loops(frame, (j,), read(channel, "square[q - run][", j.index, "]"))
        else:
            target = k.index * scheme.stage_size + at + q.index
            loops = _loops(frame, (k, r, q), read(k.index, "stage[", target, "]"))
        return {
            "is_whole": counts == [axis.reach for axis in axes],
            "rows": frame.text(counts[0]),
            "columns": frame.text(counts[1]),
            "at": frame.text(at),
            "turned": turned,
            "loops": loops,
        }

    def _finishing(
        self, frame: Frame, corner: Index, can_turn: bool
    ) -> tuple[int, dict[str, object]]:
        """How many filters are finished together, and the loops that do it."""
        scheme, filters = self.scheme, dims.estimate(self.shape[1])
        cuts = zip("rq", (scheme.down, scheme.across), self.shape[2:], corner[1:], strict=True)
        r, q = (_loop(name, a.count, _left(n, start, a.count)) for name, a, n, start in cuts)

        def finish(channel: Dim, *value: str | Dim) -> Block:
            block, y = Block(frame), build.placeholder("y", FLOAT32, self.shape)
            index: Index = (corner[0], channel, corner[1] + r.index, corner[2] + q.index)
            for view in self.views:
                index = indices.result_index(y := view(y), index)
            block.finish(index, *value)
            return block

        probe = finish((k := Loop.over("k", filters)).index, "0")
        probe.lines = probe.lines[-1:]
        turned = can_turn and filters >= 4 and _runs_along(probe, k, q)
        unit = lcm(scheme.block, scheme.lanes if turned else 1)
        group = unit
        if turned or scheme.lanes == 1:
            sizes = range(unit, max(MAX_GROUP, unit) + 1, unit)
            group = min(sizes, key=lambda n: (-(-filters // n) * (n + unit // 2), -n))
        first = 0 if filters <= group else indices.variable("group", -(-filters // group)) * group
        j = _loop("j", group, _left(filters, first, group))
        if turned:
            block = finish(first + j.index, "turned[pixel - run][", j.index, "]")
            loops = vector_loops(frame, (j,), block)
        else:
            at = j.index * scheme.span + r.index * scheme.pitch + q.index
            loops = _loops(frame, (j, r, q), finish(first + j.index, "sums[", at, "]"))
        limits = {"rows": frame.text(r.end), "columns": frame.text(q.end)}
        return group, {**limits, "turned": turned, "loops": loops}


def _runs_along(block: Block, along: Loop, other: Loop) -> bool:
    """Whether `block` walks some tensor densely by `along`, and in strides by `other`."""
    steps = [
        (dims.coefficient(offset, along.symbol), dims.coefficient(offset, other.symbol))
        for offset in expressions(block.lines)
    ]
    return any(a == 1 and b not in (0, 1) for a, b in steps)


def _aligned(floats: int) -> int:
    return -(-floats // 16) * 16


def _loop(name: str, most: int, count: Dim) -> Loop:
    return replace(Loop.over(name, most), end=count)


def _clipped(count: Dim, most: int) -> Dim:
    return most if dims.at_most(most, count) else dims.minimum(count, most)


def _left(total: Dim, first: Dim, step: int) -> Dim:
    """How many of the `step` places from `first`, a multiple of it, lie before `total`."""
    return step if total % step == 0 else _clipped(total - first, step)


def _loops(frame: Frame, loops: tuple[Loop, ...], block: Block) -> str:
    """Like `vector_loops`, without the loops of one trip."""
    once = {loop.symbol.name: 0 for loop in loops if loop.end == 1}
    block.lines = list(Nest((), tuple(block.lines)).substituted(once).body)
    return vector_loops(frame, tuple(loop for loop in loops if loop.end != 1), block)
