"""Plain loop nests: a thread for each result, or a team of threads for a long reduction."""

from netkiln.codegen import c, generic
from netkiln.codegen.nest import Accumulator, Loop, Nest
from netkiln.codegen.scalar import Frame, expressions
from netkiln.ir import dims
from netkiln.ops import ArgReduce, Scatter
from netkiln.targets.cuda import code as cuda
from netkiln.targets.cuda import runs
from netkiln.targets.cuda.code import Code, Form, braced, statements

#: Neighbouring elements that one thread takes.
_RUN = 4
_WARP = 32
_MAX_THREADS = 1024


def code(frame: Frame) -> Code:
    anchor = frame.kernel.anchor
    kind = type(anchor.op).__name__.lower() if anchor else "map"
    if anchor and isinstance(anchor.op, Scatter):
        nests = [generic.scatter(frame, slices_apart=True).simplified()]
    else:
        nests = generic.nests(frame)
    if len(nests) == 1 and (form := _shared_reduction(frame, nests[0])):
        return Code(kind, (form,))
    return Code(kind, (cuda.one_a_thread(frame, [_alone(frame, x) for x in nests]),))


def _alone(frame: Frame, nest: Nest) -> tuple[tuple[Loop, ...], str]:
    """The loops that become threads, and one thread's statements."""
    large = dims.estimate(cuda.trips(nest.loops)) >= cuda.BUSY
    if large and not nest.step:
        *outer, last = nest.loops
        lane = runs.lanes(last.count, _RUN)
        run = Loop.over("run", last.count // lane.count)
        nest = nest.substituted({last.symbol.name: run.index * lane.count + lane.index})
        return (*outer, run), runs.unrolled(frame, lane, nest.body)
    steps = statements(frame, nest.step)
    for loop in reversed(nest.inner):
        steps = _loop(frame, loop, steps)
    return nest.loops, "\n".join([*_starts(nest), steps, statements(frame, nest.body)])


def _loop(frame: Frame, loop: Loop, body: str) -> str:
    i = loop.name
    return braced(
        frame.text(f"for (int {i} = ", loop.begin, f"; {i} < ", loop.end, f"; {i}++)"), body
    )


def _starts(nest: Nest) -> list[str]:
    return [f"{c.ctype(x.dtype)} {x.name} = {x.start};" for x in nest.accumulators]


def _shared_reduction(frame: Frame, nest: Nest) -> Form | None:
    """Neighbouring threads read neighbouring elements: of one result, or else of the next ones."""
    if not (nest.inner and all(loop.is_whole for loop in nest.inner)):
        return None
    op = frame.anchor.op
    combine = op.combine if isinstance(op, ArgReduce) else nest.combine
    if combine is None:
        return None
    results, terms = (dims.estimate(cuda.trips(x)) for x in (nest.loops, nest.inner))
    along = any(dims.coefficient(at, nest.inner[-1].symbol) == 1 for at in expressions(nest.step))
    apart = 1 if along else min(cuda.power_of_two(results), _WARP)
    wanted = max(2 * cuda.BUSY // max(results, 1), _WARP * along)
    lanes = cuda.power_of_two(min(wanted, terms // 4, _MAX_THREADS // apart))
    if lanes < 4:
        return None
    apart = max(apart, _WARP // lanes) if apart > 1 else 1
    count = frame.text(cuda.trips(nest.inner))
    merge = f"nk_merge<{cuda.team_block(lanes, apart)}, {lanes}, {apart}>"
    body = [
        f"const int lane = threadIdx.x / {apart} % {lanes};",
        *_starts(nest),
        braced(
            f"for (int turn = lane; turn < {count}; turn += {lanes})",
            cuda.counters(frame, nest.inner, "turn"),
            statements(frame, nest.step),
        ),
        *_merged(merge, combine, *nest.accumulators),
        braced("if (wanted && lane == 0)", statements(frame, nest.body)),
    ]
    return cuda.in_teams(frame, nest.loops, lanes, apart, "\n".join(body))


def _merged(
    merge: str, combine: str, total: Accumulator, position: Accumulator | None = None
) -> list[str]:
    """Gives each lane the team's `total`, or else the first `position` at which a lane saw it."""

    def merged(x: Accumulator, function: str) -> str:
        kind, both = c.ctype(x.dtype), c.function(function, x.dtype, ["a", "b"])
        return f"{merge}({x.name}, []({kind} a, {kind} b) -> {kind} {{ return {both}; }})"

    own = total.name
    if position is None:
        return [f"{own} = {merged(total, combine)};"]
    return [
        f"if ({own} != {merged(total, combine)} && {own} == {own}) {position.name} = INT64_MAX;",
        f"{position.name} = {merged(position, 'min')};",
    ]
