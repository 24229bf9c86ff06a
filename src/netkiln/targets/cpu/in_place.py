"""A layer that adds a residual, and is the last to read it, writes its result over it.

The lines that it writes are then the ones that it has just read, and the arena is smaller.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from netkiln.codegen.places import Buffer, Place
from netkiln.codegen.program import Item, Nested
from netkiln.codegen.scalar import Frame
from netkiln.ir import Node
from netkiln.targets.cpu import readers
from netkiln.targets.cpu.bands import Chain
from netkiln.targets.cpu.kernel import CpuOp


def reuse_residuals(items: Sequence[Item]) -> None:
    """Moves results to their new places. `items` are one graph's, with its chains grouped."""
    flat = [x for item in items for x in (item.stages if isinstance(item, Chain) else [item])]
    frames = {id(item) for item in items if type(item) is Frame}
    users, held = readers.Users(flat), defaultdict[Buffer, list[Node]](list)
    nested = {buffer for item in items if isinstance(item, Nested) for buffer in item.buffers}
    for node, place in next((x.places for x in flat if isinstance(x, Frame)), {}).items():
        held[place.buffer].append(node)
    for position, frame in enumerate(flat):
        if not isinstance(frame, Frame) or id(frame) not in frames:
            continue
        own = frame.kernel.place.buffer
        if own in nested or len(users.writers[own]) > 1:
            continue
        for place in _overwritable(frame):
            if max(users.readers[place.buffer]) == position:
                frame.kernel.place = place
                users.readers[place.buffer] = users.readers[own]
                for node in held[own]:
                    frame.places[node] = replace(frame.places[node], buffer=place.buffer)
                break


def _overwritable(frame: Frame) -> list[Place]:
    """The places like the result's own, which the kernel reads only where it is about to write."""
    kernel, own = frame.kernel, frame.kernel.place
    op = kernel.anchor and kernel.anchor.op
    if not (isinstance(op, CpuOp) and op.finishes_once and own.buffer.space == "arena"):
        return []
    members, stored = readers.elementwise(frame, kernel.root)
    return [
        place
        for place in (frame.places[x] for x in stored)
        if (place.buffer.space, place.buffer.nbytes) == ("arena", own.buffer.nbytes)
        if replace(place, buffer=own.buffer) == own
        if all(
            node in members and node.inputs[number] in stored and other == place
            for node, number, other in readers.operands(frame)
            if node and other.buffer is place.buffer
        )
    ]
