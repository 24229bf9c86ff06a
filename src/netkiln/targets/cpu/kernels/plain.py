"""Plain loop nests, arranged so that the C compiler vectorises them and threads can share them."""

from collections.abc import Sequence
from dataclasses import replace

from netkiln.codegen import c, generic
from netkiln.codegen.nest import Loop, Nest
from netkiln.codegen.scalar import Frame, expressions
from netkiln.ir import Dim, dims
from netkiln.targets.cpu.code import Code, innermost, nested, over_items, statements
from netkiln.targets.cpu.machine import Machine

#: Items enough for threads to share evenly.
_ITEMS = 32
_RUN = 2048
_TRANSPOSE_BLOCK = 32


def code(frame: Frame, machine: Machine) -> Code:
    nests = generic.nests(frame)
    anchor = frame.kernel.anchor
    kind = type(anchor.op).__name__.lower() if anchor else "map"
    work = dims.total(nest.work for nest in nests)
    if len(nests) == 1:
        outer, body = _arranged(frame, nests[0], machine)
    else:
        outer = []
        body = [s for n in nests for s in innermost(frame, n.loops, statements(frame, n.body))]
    shared = 0
    while shared < len(outer) and _trips(outer[:shared]) < _ITEMS:
        shared += 1
    text, items = over_items(frame, outer[:shared], nested(frame, outer[shared:], body))
    return Code(kind, text, items, work // min(machine.lanes, 8))


def _trips(loops: Sequence[Loop]) -> int:
    return dims.estimate(*(loop.count for loop in loops))


def _arranged(frame: Frame, nest: Nest, machine: Machine) -> tuple[list[Loop], list[str]]:
    """The loops that threads may share, and what stands inside them."""
    if not nest.inner and not nest.accumulators and not nest.step:
        return _pointwise(frame, nest)
    read, limits = expressions(nest.step), [d for x in nest.inner for d in (x.begin, x.end)]
    if nest.loops and nest.accumulators:
        last = nest.loops[-1]
        free = last.symbol not in dims.symbols(*limits)
        if free and _walks(last, read) and _trips([last]) >= 4:
            return _side_by_side(frame, nest, 4 * max(machine.lanes, 4))
    lanes = 2 * max(machine.lanes, 4)
    if nest.combine and nest.inner and nest.inner[-1].is_whole and _trips(nest.inner[-1:]) >= lanes:
        return list(nest.loops), _in_lanes(frame, nest, lanes)
    starts = [f"{c.ctype(a.dtype)} {a.name} = {a.start};" for a in nest.accumulators]
    steps = nested(frame, nest.inner, statements(frame, nest.step))
    return list(nest.loops), starts + steps + statements(frame, nest.body)


def _walks(loop: Loop, offsets: list[Dim]) -> bool:
    """Whether `loop` steps through some tensor one element at a time."""
    return any(dims.coefficient(offset, loop.symbol) == 1 for offset in offsets)


def _blocked(nest: Nest, loop: Loop, size: int) -> tuple[list[Loop], Loop, Nest]:
    """`loop` as a loop over blocks, if it needs one, and a loop within a block."""
    if dims.at_most(loop.end, size):
        return [], loop, nest
    blocks = Loop.over(loop.name + "b", dims.ceil_div(loop.end, size))
    end = dims.minimum(size, loop.end - blocks.index * size)
    within = replace(Loop.over(loop.name, size), end=end)
    return (
        [blocks],
        within,
        nest.substituted({loop.symbol.name: blocks.index * size + within.index}),
    )


def _pointwise(frame: Frame, nest: Nest) -> tuple[list[Loop], list[str]]:
    if not nest.loops or not all(";" in str(line[-1]) for line in nest.body):
        return list(nest.loops), statements(frame, nest.body)
    *outer, last = nest.loops
    strided = [d for d in expressions(nest.body) if dims.coefficient(d, last.symbol) not in (0, 1)]
    partner = next((loop for loop in outer if _walks(loop, strided)), None)
    if partner is not None:
        # A transpose: the lines that one block reads stay in the cache while `partner` runs.
        blocks, last, nest = _blocked(nest, last, _TRANSPOSE_BLOCK)
        outer = [loop for loop in outer if loop is not partner] + blocks
        inner = [partner, last]
    else:
        blocks, last, nest = (
            _blocked(nest, last, _RUN) if _trips(outer) < _ITEMS else ([], last, nest)
        )
        outer, inner = outer + blocks, [last]
    return outer, innermost(frame, inner, statements(frame, nest.body))


def _side_by_side(frame: Frame, nest: Nest, width: int) -> tuple[list[Loop], list[str]]:
    """Neighbouring results are reduced together, one a lane."""
    blocks, lane, nest = _blocked(nest, nest.loops[-1], width)
    state = [(c.ctype(a.dtype), a.name, f"{a.name}s[{lane.name}]", a) for a in nest.accumulators]
    fetch = [f"{kind} {name} = {slot};" for kind, name, slot, _ in state]
    keep = [f"{slot} = {name};" for _, name, slot, _ in state]
    body = [f"{kind} {name}s[{width}];" for kind, name, _, _ in state]
    body += innermost(frame, [lane], [f"{slot} = {a.start};" for _, _, slot, a in state])
    body += innermost(frame, [*nest.inner, lane], fetch + statements(frame, nest.step) + keep)
    if nest.body:
        body += innermost(frame, [lane], fetch + statements(frame, nest.body))
    return [*nest.loops[:-1], *blocks], body


def _in_lanes(frame: Frame, nest: Nest, lanes: int) -> list[str]:
    """One result's terms are dealt out to `lanes` partial results."""
    (total,), (*outer, last) = nest.accumulators, nest.inner
    assert nest.combine is not None
    kind, lane = c.ctype(total.dtype), Loop.over("lane", lanes)

    def steps(loops: list[Loop], first: Dim) -> list[str]:
        step = statements(frame, nest.substituted({last.symbol.name: first + lane.index}).step)
        return innermost(
            frame, loops, [f"{kind} total = parts[lane];", *step, "parts[lane] = total;"]
        )

    rounds, left = Loop.over("turn", last.end // lanes), last.end % lanes
    dealt = steps([rounds, lane], rounds.index * lanes)
    if left != 0:
        dealt += steps([replace(lane, end=left)], last.end - left)
    body = [f"{kind} parts[{lanes}];", *innermost(frame, [lane], [f"parts[lane] = {total.start};"])]
    body += nested(frame, outer, dealt)
    while (lanes := lanes // 2) >= 1:
        merged = c.function(nest.combine, total.dtype, ["parts[lane]", f"parts[lane + {lanes}]"])
        body += innermost(frame, [Loop.over("lane", lanes)], [f"parts[lane] = {merged};"])
    return [*body, f"const {kind} total = parts[0];", *statements(frame, nest.body)]
