"""The static check: whatever DRAM's timing, a program neither overflows, races nor deadlocks."""

from collections.abc import Iterable, Sequence

from netkiln.targets.accel import isa, timing
from netkiln.targets.accel.config import Config
from netkiln.targets.accel.hazards import Hazards, place
from netkiln.targets.accel.isa import End, Instruction, Unit
from netkiln.targets.accel.timing import Event, ProgramError

#: How many instructions of each unit have certainly finished.
_Clock = tuple[int, ...]


def check(
    program: Sequence[Instruction],
    config: Config,
    tensors: int,
    constants: bytes,
    inputs: Iterable[tuple[int, int]],
) -> list[Event]:
    """The program's timeline, or else a `ProgramError`.

    DRAM holds `tensors` vectors, of which the host fills the ranges `inputs`; then `constants`;
    then the program. Only tokens and each unit's own order count as keeping two accesses apart.
    """
    hazards = Hazards(config, tensors, constants)
    for start, stop in inputs:
        hazards.given(start, stop)
    base = tensors + len(constants) // config.block
    events: list[Event] = []
    timestamps: list[int] = []
    clocks: list[list[_Clock]] = [[(0, 0, 0)] for _ in Unit]
    arrived: dict[int, _Clock] = {-1: (0, 0, 0)}
    queued = [1, 0, 0]
    for event in timing.timeline(program, base, config):
        op = event.instruction
        known = [arrived[event.position], clocks[op.unit][-1]]
        known += (clocks[unit][tokens] for unit, tokens in enumerate(isa.waits(op)))
        clock = list(map(max, *known))
        try:
            for number, memory in hazards.follow(len(events), op):
                if timestamps[number] > clock[events[number].instruction.unit]:
                    raise ProgramError(f"races for {place(memory)} with {_named(events[number])}")
            for position in timing.fetched(op, base, config):
                if 0 <= position < len(program):
                    arrived[position] = tuple(clock)
                    queued[program[position].unit] += 1
            for unit in Unit:
                if op.unit == Unit.LOAD and (excess := queued[unit] - clock[unit] - isa.QUEUE) > 0:
                    raise ProgramError(f"overflows the {unit.name.lower()} queue by {excess}")
                if isinstance(op, End) and unit != Unit.LOAD and clock[unit] < queued[unit]:
                    raise ProgramError(f"stops the core before {unit.name.lower()} has finished")
        except ProgramError as error:
            raise ProgramError(f"{_named(event)} {error}") from None
        clock[op.unit] += 1
        clocks[op.unit].append(tuple(clock))
        timestamps.append(clock[op.unit])
        events.append(event)
    return events


def _named(event: Event) -> str:
    return f"instruction {event.position} ({isa.text(event.instruction)})"
