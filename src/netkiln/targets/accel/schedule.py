"""From instructions in the order of their meaning to a program in the order of their time.

Compute and store keep their order, and so do the loads of any one buffer. Whenever the load unit
falls idle it takes, of the loads that can start, the one that is needed first. So it fills each
buffer as far ahead as there is room, which gives double buffering and prefetch across layers.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from netkiln.ir.errors import UnsupportedError
from netkiln.targets.accel import isa, timing
from netkiln.targets.accel.config import Config
from netkiln.targets.accel.hazards import TARGETS, Hazards
from netkiln.targets.accel.isa import Buffer, End, Instruction, Load, Unit
from netkiln.targets.accel.timing import Event

_NEVER = 1 << 62


class Schedule:
    """`order` lists the numbers of the instructions as they start, and `cycles` is the last end."""

    def __init__(self, ops: Sequence[Instruction], hazards: Hazards, config: Config) -> None:
        self._ops, self._config = ops, config
        self._needs = [
            [number for number, _ in hazards.follow(i, op) if ops[number].unit != op.unit]
            for i, op in enumerate(ops)
        ]
        streams: dict[str | Unit, deque[int]] = defaultdict(deque)
        for i, op in enumerate(ops):
            streams[TARGETS[Buffer(op.buffer)] if isinstance(op, Load) else op.unit].append(i)
        events = [Event(i, op, _NEVER, _NEVER) for i, op in enumerate(ops)]
        timer, latest = timing.Timer(config), [Event(-1, End(), 0)] * len(Unit)

        def earliest(stream: deque[int]) -> tuple[int, int, deque[int]]:
            start = latest[ops[i := stream[0]].unit].end
            for number in self._needs[i]:
                start = max(start, events[number].end)
            return start, i, stream

        self.order: list[int] = []
        for _ in ops:
            start, i, stream = min(map(earliest, filter(None, streams.values())))
            assert start < _NEVER, "an instruction can never start"
            self.order.append(stream.popleft())
            events[i].start, latest[ops[i].unit] = start, events[i]
            timer.start(events[i])
        self.cycles = max(event.end for event in latest)

    def program(self, base: int) -> list[Instruction]:
        """With tokens, in pages that each start by fetching the next, to lie at vector `base`."""
        ops = [*(self._ops[i] for i in self.order), End()]
        pages = [ops[i : i + isa.PAGE - 1] for i in range(0, len(ops), isa.PAGE - 1)]
        for k in reversed(range(len(pages) - 1)):
            fetch = timing.fetch((k + 1) * isa.PAGE, len(pages[k + 1]), base, self._config)
            pages[k].insert(0, fetch)
        program = [op for page in pages for op in page]

        counts, ordinals, totals = [1, 0, 0], {}, []
        for page in pages:
            for op in page:
                counts[op.unit] += 1
                ordinals[id(op)] = counts[op.unit]
            totals.append(tuple(counts))
        if max(counts) >= 1 << isa.TOKEN_BITS:
            raise too_long()
        waits = {id(op): [0, 0, 0] for op in program}
        for op, needs in zip(self._ops, self._needs, strict=True):
            for other in (self._ops[number] for number in needs):
                waits[id(op)][other.unit] = max(waits[id(op)][other.unit], ordinals[id(other)])
        for page, total in zip(pages, totals[1:], strict=False):
            waits[id(page[0])] = [count - isa.QUEUE for count in total]
        waits[id(program[-1])] = counts

        # A wait that its unit has already made is left out.
        waited = [[0, 0, 0] for _ in Unit]
        for op in program:
            for unit, tokens in zip(Unit, waits[id(op)], strict=True):
                if unit != op.unit and tokens > waited[op.unit][unit]:
                    waited[op.unit][unit] = tokens
                    setattr(op, f"after_{unit.name.lower()}", tokens)
        return program + [End() for _ in range(isa.PAGE - len(program))]


def too_long() -> UnsupportedError:
    return UnsupportedError(
        f"the program needs over {(1 << isa.TOKEN_BITS) - 1:,} instructions for one unit, which is "
        "all that its tokens count. Use larger buffers or larger tiles"
    )
