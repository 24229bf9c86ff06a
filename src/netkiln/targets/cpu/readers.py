"""Which kernels read and write each buffer."""

from collections import defaultdict
from collections.abc import Sequence

from netkiln.codegen.places import Buffer, Place
from netkiln.codegen.program import Item, Nested
from netkiln.codegen.scalar import Frame
from netkiln.ir import Node
from netkiln.ops import Cast, Map, Pad


def operands(frame: Frame) -> list[tuple[Node | None, int, Place]]:
    """What a kernel reads from memory: the member that reads it, as which operand, and the place.

    A plain copy has no member.
    """
    kernel = frame.kernel
    if kernel.root not in kernel.members:
        return [(None, 0, frame.places[kernel.root])]
    return [
        (node, number, frame.places[x])
        for node in kernel.members
        for number, x in enumerate(node.inputs)
        if x not in kernel.members and x in frame.places
        if number or not isinstance(node.op, Pad)
    ]


def elementwise(frame: Frame, top: Node) -> tuple[set[Node], list[Node]]:
    """The members that `top` is computed from at its own index, and the tensors that they read."""
    members, waiting, stored = set[Node](), [top], []
    while waiting:
        x = waiting.pop()
        if x.shape != top.shape or x in members:
            continue
        if x not in frame.kernel.members:
            stored += [x] * (x in frame.places)
        elif isinstance(x.op, Map | Cast):
            members.add(x)
            waiting += x.inputs
    return members, stored


class Users:
    """A buffer's `readers` are positions in `items`. A loop or a branch reads all of its own."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.writers: dict[Buffer, list[Frame]] = defaultdict(list)
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        for position, item in enumerate(items):
            if isinstance(item, Frame):
                self.writers[item.kernel.place.buffer].append(item)
                for _, _, place in operands(item):
                    self.readers[place.buffer].add(position)
            elif isinstance(item, Nested):
                for buffer in item.buffers:
                    self.readers[buffer].add(position)
