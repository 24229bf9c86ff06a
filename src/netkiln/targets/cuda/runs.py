"""Statements over a few neighbouring elements, each run of which is one load or one store.

nvcc does not join such accesses by itself: told that a pointer is aligned, it forgets that nothing
else writes there, and then waits for every store before the next load.
"""

from collections.abc import Iterable
from math import gcd

from netkiln.codegen import indices
from netkiln.codegen.nest import Loop
from netkiln.codegen.places import Place
from netkiln.codegen.scalar import Frame, Line
from netkiln.ir import Dim, dims
from netkiln.targets.cuda.code import CHUNK, braced, is_aligned, statements


def lanes(count: Dim, most: int) -> Loop:
    """The loop over the longest run, of a power of two up to `most`, that divides `count`."""
    return Loop.over("lane", gcd(most, *(factor for _, factor in dims.terms(count))))


def unrolled(frame: Frame, lane: Loop, lines: Iterable[Line]) -> str:
    """`lines` for each `lane`. They must not read what they write."""
    places = {f"{name}[": place for place, name in frame.pointers.items()}
    before: list[Line] = []
    body: list[Line] = []
    after: list[Line] = []
    for line in lines:
        at = next((i for i, part in enumerate(line) if part in places), None)
        start = None if at is None else _start(frame, places[str(line[at])], line[at + 1], lane)
        if at is None or start is None:
            body.append(line)
            continue
        name, address = f"run{next(frame.numbers)}", ("&", line[at], start, "]")
        if at == 0:
            before.append((f"auto {name} = nk_blank<{lane.count}>(", *address, ");"))
            after.append(("nk_write(", *address, f", {name});"))
        else:
            before.append((f"const auto {name} = nk_read<{lane.count}>(", *address, ");"))
        body.append((*line[:at], f"{name}.at[", lane.index, *line[at + 2 :]))
    loop = braced(f"for (int lane = 0; lane < {lane.count}; lane++)", statements(frame, body))
    parts = (statements(frame, before), "#pragma unroll", loop, statements(frame, after))
    return "\n".join(filter(None, parts))


def _start(frame: Frame, place: Place, offset: str | Dim, lane: Loop) -> Dim | None:
    """Where the lanes' elements start, if they are an aligned run that is known beforehand."""
    if isinstance(offset, str) or dims.coefficient(offset, lane.symbol) != 1:
        return None
    start = offset - lane.index
    picked = any(x.name.startswith(f"{indices.LOCAL}v") for x in dims.symbols(start))
    unit = min(dims.estimate(lane.count), CHUNK // place.dtype.itemsize)
    return start if start % unit == 0 and is_aligned(frame, place) and not picked else None
