"""Kernels that hand a large tensor from one to the next run together, a band of lines at a time.

The tensor then exists only as a window of lines that slides through each thread's scratch, and so
stays in the cache. This joins a depthwise convolution with its pointwise neighbours, a convolution
with its pool, and a softmax with its products. Each stage is the ordinary kernel, given a pointer
that puts the window where it expects those lines of the whole tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import lcm

from netkiln.codegen import c, indices, memory
from netkiln.codegen.fusion import Kernel
from netkiln.codegen.nest import Loop
from netkiln.codegen.places import Buffer, Place
from netkiln.codegen.program import Item
from netkiln.codegen.scalar import Frame
from netkiln.ir import Dim, Node, Shape, dims
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32
from netkiln.ops import Constant, Gather, Pad
from netkiln.targets.cpu import readers
from netkiln.targets.cpu.kernel import Code, CpuOp, Lines
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.writer import KernelWriter, trips

#: A band has at least this many rows of each product, so that its register tiles are full.
_LEAST_ROWS = 48
_MAX_STAGES = 6
#: A window tries to make this many lines for each that it moves.
_LINES_A_MOVE = 4


@dataclass(frozen=True)
class _Link:
    """A tensor of `shape` between two stages. `border` is the kernel that fills its padding."""

    buffer: Buffer
    shape: Shape
    border: Frame | None


@dataclass
class Chain(Frame):
    """`links[i]` lies between `stages[i]` and the next. A line is one index of `axis`."""

    stages: list[Frame] = field(default_factory=list)
    links: list[_Link] = field(default_factory=list)
    axis: int = 1

    def lines(self, number: int) -> Lines:
        found = _lines(self.stages[number], self.axis)
        assert found is not None
        return found

    def windows(self, band: int) -> list[int]:
        """The lines that each link holds while the last stage makes `band`."""
        held = []
        for number in range(len(self.links), 0, -1):
            lines = self.lines(number)
            held.append(band := (band - 1) * lines.stride + lines.span)
        return held[::-1]

    def held_bytes(self, band: int) -> int:
        pairs = zip(self.windows(band), self.links, strict=True)
        return sum(4 * n * dims.estimate(*link.shape[self.axis + 1 :]) for n, link in pairs)

    @property
    def overlaps(self) -> bool:
        """Whether neighbouring bands need some of the same lines."""
        return any(x.span > x.stride for x in map(self.lines, range(1, len(self.stages))))

    @property
    def least_band(self) -> int:
        band, scale, unit = 1, 1, 1
        for lines in map(self.lines, reversed(range(len(self.stages)))):
            if lines.tile > 1:
                rows = scale * dims.estimate(lines.items)
                band, unit = (
                    max(band, ceil_div(_LEAST_ROWS, rows)),
                    lcm(unit, lines.tile if rows == 1 else 1),
                )
            scale *= lines.stride
        return ceil_div(band, unit) * unit if unit <= 2 * band else band


def _lines(frame: Frame, axis: int) -> Lines | None:
    kernel = frame.kernel
    if kernel.anchor is None or not isinstance(kernel.anchor.op, CpuOp):
        return None
    checks = any(isinstance(node.op, Gather) for node in kernel.members)
    return None if checks else kernel.anchor.op.lines(axis)


class _Grouper:
    def __init__(self, items: Sequence[Item], machine: Machine) -> None:
        self.items, self.machine, self.users = items, machine, readers.Users(items)

    def source(self, frame: Frame) -> tuple[Frame, _Link] | None:
        """The kernel that alone makes what `frame` alone reads, and reads line by line."""
        anchor = frame.anchor
        elementwise, stored = readers.elementwise(frame, anchor.inputs[0])
        for x in stored:
            place = frame.places[x]
            alike = all(
                node is not None
                and node.inputs[number] is x
                and (node in elementwise or (node, number) == (anchor, 0))
                for node, number, other in readers.operands(frame)
                if other.buffer is place.buffer
            )
            alone = all(self.items[i] is frame for i in self.users.readers[place.buffer])
            if alike and alone and x.rank == anchor.rank and (found := self.maker(x, place)):
                return found
        return None

    def maker(self, x: Node, place: Place) -> tuple[Frame, _Link] | None:
        buffer, writers = place.buffer, self.users.writers[place.buffer]
        whole = buffer.nbytes == x.type.nbytes and place == Place.whole(buffer, x.type)
        large = dims.estimate(buffer.nbytes) > self.machine.isa.cache // 2
        if buffer.space != "arena" or x.dtype != FLOAT32 or not whole or not large:
            return None
        border, made = None, x
        if isinstance(x.op, Pad):
            border, made = next((w for w in writers if w.kernel.root is x), None), x.inputs[0]
            ends = (x.op.before[0], x.op.after[0], x.op.before[-1], x.op.after[-1])
            if ends != (0, 0, 0, 0) or not isinstance(x.inputs[1].op, Constant):
                return None
        match [writer for writer in writers if writer is not border]:
            case [maker] if maker.kernel.root is made and not maker.kernel.spine:
                return maker, _Link(buffer, x.shape, border)
        return None

    def chain(self, last: Frame, near: set[int]) -> Chain | None:
        """The longest chain that ends with `last`, of kernels whose ids are `near`."""
        if last.kernel.anchor is None:
            return None
        found = []
        for axis in dict.fromkeys((last.anchor.rank - 2, 1)):
            chain = Chain(last.kernel, last.places, stages=[last], axis=axis)
            while _lines(last, axis) and (source := self.source(chain.stages[0])):
                stage, link = source
                if id(stage) not in near or not _lines(stage, axis) or (link.border and axis != 1):
                    break
                longer = replace(chain, stages=[stage, *chain.stages], links=[link, *chain.links])
                if not self.fits(longer):
                    break
                chain = longer
            found.append(chain)
        best = max(found, key=lambda chain: len(chain.links))
        return best if best.links else None

    def fits(self, chain: Chain) -> bool:
        count, images = len(chain.stages), {x.anchor.shape[: chain.axis] for x in chain.stages}
        weights = sum(chain.lines(number).weight_bytes for number in range(count))
        held = weights + chain.held_bytes(chain.least_band)
        # Long attention's keys and values spill, but cost far less to read again than its scores.
        least = min(4 * dims.estimate(*link.shape[chain.axis :]) for link in chain.links)
        pays = held <= self.machine.isa.cache * 3 // 4 or (least >= 4 * held and not chain.overlaps)
        return count <= _MAX_STAGES and len(images) == 1 and pays


def grouped(items: Sequence[Item], machine: Machine) -> list[Item]:
    """`items`, with each chain in the place of its last kernel."""
    grouper, taken, result = _Grouper(items, machine), set[int](), list[Item]()
    # A kernel moves to the end of its chain, but never past a check or a loop.
    stretches, stretch = {}, set[int]()
    for item in items:
        stretch = stretch if isinstance(item, Frame) else set()
        stretch.add(id(item))
        stretches[id(item)] = stretch
    for item in reversed(items):
        if id(item) in taken:
            continue
        if isinstance(item, Frame) and (chain := grouper.chain(item, stretches[id(item)])):
            taken.update(map(id, (*chain.stages, *(link.border for link in chain.links))))
            members = {node: None for x in reversed(chain.stages) for node in x.kernel.members}
            last, first = item.kernel, chain.stages[0].anchor
            chain.kernel = Kernel(last.root, last.place, last.position, first, (), members)
            result.append(chain)
        else:
            result.append(item)
    return result[::-1]


def _band(chain: Chain, machine: Machine) -> int:
    """Sliding a window moves the lines that overlap, so then it is as tall as the cache allows."""
    band, height = chain.least_band, dims.estimate(chain.stages[-1].anchor.shape[chain.axis])
    while chain.overlaps and band < height and chain.held_bytes(band + 1) <= machine.isa.cache // 3:
        band += 1
    return band


def _spare_lines(chain: Chain, number: int, held: int, machine: Machine) -> int:
    """With room for more than it holds, a window moves its lines only after several bands."""
    reader, shape = chain.lines(number + 1), chain.links[number].shape
    overlap, line_bytes = reader.span - reader.stride, 4 * dims.estimate(*shape[chain.axis + 1 :])
    step = held - overlap
    if overlap <= 0 or step >= _LINES_A_MOVE * overlap:
        return 0
    return min(_LINES_A_MOVE * overlap, machine.isa.cache // 2 // line_bytes) // step * step


def code(chain: Chain, machine: Machine) -> Code:
    axis, band, shape = chain.axis, _band(chain, machine), chain.stages[-1].anchor.shape
    out, codes, made = KernelWriter(chain), list[Code](), band
    for number, stage in reversed(list(enumerate(chain.stages))):
        op, lines = stage.anchor.op, chain.lines(number)
        assert isinstance(op, CpuOp)
        codes.insert(0, part := op.band_code(stage, machine, made * lines.items))
        made *= lines.stride
        text = part.define(stage, "NK_NOINLINE static int NK_KERNEL")
        text = f"{part.helpers}/* Stage {number}: {part.kind} */\n{text}\n"
        out.helpers.line(text.replace("NK_KERNEL", f"stage{number}_NK_KERNEL"))
    images = dims.product(shape[:axis])
    parts = ceil_div(shape[axis], band) if machine.threads > 1 else 1
    if chain.overlaps:
        parts = ceil_div(machine.threads, images) if isinstance(images, int) else machine.threads
    share = band if parts != 1 and not chain.overlaps else ceil_div(shape[axis], parts)
    item = (Loop.over("image", images), Loop.over("part", parts))
    end: Dim = 0
    with out.items(item):
        out.let("stop", "nk_dim_min((part + 1) * ", share, ", ", shape[axis], ")")
        for number, (link, count) in enumerate(zip(chain.links, chain.windows(band), strict=True)):
            count += _spare_lines(chain, number, count, machine)
            out.line(f"nk_window w{number} = {_window(out, chain, number, end, count)};")
            size = 4 * count * dims.product(link.shape[axis + 1 :])
            end += ceil_div(size, memory.ALIGNMENT) * memory.ALIGNMENT
        with out.loop("line", "stop", out.text("part * ", share), band):
            _run_stages(out, chain, band, codes, end)
    kinds = "+".join(part.kind.split()[0] for part in codes)
    headers = ("kernels/bands.h", *(header for part in codes for header in part.headers))
    return replace(
        out.code(kinds, trips(item), dims.total(part.cycles for part in codes), *headers),
        flops=dims.total(part.flops for part in codes),
        scratch=end + dims.total(part.scratch for part in codes),
        notes={"stages": [part.kind for part in codes]},
    )


def _run_stages(out: KernelWriter, chain: Chain, band: int, codes: list[Code], own: Dim) -> None:
    """From the last stage back, each says which lines the one before must make. The stages' own
    scratch memory starts at the byte `own`."""
    last = len(chain.links)
    out.declare("const nk_lines", f"make{last}", f"{{line, nk_dim_min(line + {band}, stop)}}")
    for n in reversed(range(last)):
        reader = chain.lines(n + 1)
        slide = f"nk_window_slide(&w{n}, make{n + 1}, {reader.stride}, {reader.span})"
        out.declare("const nk_lines", f"make{n}", slide)
    for n, stage in enumerate(chain.stages):
        arguments = [_argument(chain, place) for place in stage.pointers]
        arguments += map(chain.size, stage.sizes)
        arguments += [out.text("scratch + ", own)] * (codes[n].scratch != 0)
        height, items = out.text(stage.anchor.shape[chain.axis]), out.text(chain.lines(n).items)
        arguments += (f"(image * {height} + make{n}.{end}) * {items}" for end in ("from", "to"))
        out.do(f"stage{n}_NK_KERNEL", *arguments)


def _window(out: KernelWriter, chain: Chain, number: int, offset: Dim, room: int) -> str:
    """The window after stage `number`, and which of its floats that stage leaves."""
    link, made = chain.links[number], chain.stages[number].anchor
    pitch = dims.product(link.shape[chain.axis + 1 :])
    members: dict[str, str | Dim] = {"data": out.text("(float *)(scratch + ", offset, ")")}
    members |= {"pitch": pitch, "height": made.shape[chain.axis], "inside": pitch, "room": room}
    if link.border:
        pad = link.border.kernel.root
        assert isinstance(pad.op, Pad) and isinstance(pad.inputs[1].op, Constant)
        members |= {"top": pad.op.before[1], "fill": c.literal(pad.inputs[1].op.value[()], FLOAT32)}
        # With more axes the padding is in many pieces, so the whole line is filled first.
        members["inside"] = 0
        if made.rank <= 4:
            members["left"] = indices.flatten(pad.op.before[2:], link.shape[2:])
            members["inside"] = dims.product(made.shape[2:])
    return out.struct("nk_window", **members)


def _argument(chain: Chain, place: Place) -> str:
    for number, link in enumerate(chain.links):
        if place.buffer is link.buffer:
            image = dims.product(link.shape[chain.axis :])
            return chain.text(
                f"nk_window_origin(&w{number}, image * ", image, " - ", place.start, ")"
            )
    return chain.pointer(place)
