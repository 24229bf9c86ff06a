"""The memory plan: intermediates share one arena, and constants one block of weights."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from netkiln.codegen.places import Buffer
from netkiln.ir import Dim, dims
from netkiln.ir.arrays import release, rows_in_pieces
from netkiln.runtime import spill

ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    return dims.ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Arena:
    """Buffers of fixed size lie at `offsets` in the first `fixed` bytes. Each other buffer has one
    of the `slots` that follow, which is as large as the largest of the sizes that it lists."""

    fixed: int
    offsets: dict[Buffer, int]
    slots: list[list[Dim]]
    slot_of: dict[Buffer, int]


def plan_arena(steps: Sequence[Iterable[Buffer]]) -> Arena:
    """`steps` are the buffers that each kernel touches. One lives from its first to its last."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for step, buffers in enumerate(steps):
        for buffer in buffers:
            if buffer.space == "arena":
                first.setdefault(buffer, step)
                last[buffer] = step
    fixed = {x: (first[x], last[x]) for x in first if isinstance(x.nbytes, int)}
    born, dead, slots = defaultdict(list), defaultdict(list), _Slots()
    for buffer in (x for x in first if x not in fixed):
        born[first[buffer]].append(buffer)
        dead[last[buffer]].append(buffer)
    for step in range(len(steps)):
        for buffer in born[step]:
            slots.take(buffer)
        for buffer in dead[step]:
            slots.release(buffer)
    return Arena(*_place(fixed), slots.sizes, slots.slot_of)


def _place(lives: Mapping[Buffer, tuple[int, int]]) -> tuple[int, dict[Buffer, int]]:
    """Largest first, each in the lowest gap that is free for all its life; and the total size."""
    order = sorted(lives, key=lambda buffer: -dims.estimate(buffer.nbytes))
    births, deaths = np.array([lives[x] for x in order], np.int32).reshape(-1, 2).T.copy()
    starts, ends = np.zeros((2, len(order)), np.int64)
    for number, buffer in enumerate(order):
        (birth, death), need = lives[buffer], aligned(dims.estimate(buffer.nbytes))
        together = np.flatnonzero((births[:number] <= death) & (deaths[:number] >= birth))
        together = together[np.argsort(starts[together])]
        gaps = np.maximum.accumulate(np.append(0, ends[together]))
        fits = np.append(starts[together] - gaps[:-1] >= need, True)
        starts[number] = gaps[fits.argmax()]
        ends[number] = starts[number] + need
    return int(ends.max(initial=0)), dict(zip(order, starts.tolist(), strict=True))


class _Slots:
    """Takes the free slot whose typical size is nearest."""

    def __init__(self) -> None:
        self.sizes: list[list[Dim]] = []
        self.slot_of: dict[Buffer, int] = {}
        self._typical: list[int] = []
        self._free: list[int] = []

    def take(self, buffer: Buffer) -> None:
        need = dims.estimate(buffer.nbytes)
        if not self._free:
            self._free.append(len(self.sizes))
            self.sizes.append([])
            self._typical.append(0)
        slot = min(self._free, key=lambda i: abs(self._typical[i] - need))
        self._free.remove(slot)
        self.slot_of[buffer], self._typical[slot] = slot, max(self._typical[slot], need)
        if buffer.nbytes not in self.sizes[slot]:
            self.sizes[slot].append(buffer.nbytes)

    def release(self, buffer: Buffer) -> None:
        self._free.append(self.slot_of[buffer])


def pack_weights(buffers: Iterable[Buffer]) -> tuple[bytes, dict[Buffer, int]]:
    """The constants among `buffers`, in the order of their first use, and each one's offset.
    Those with the same bytes lie in one place."""
    offsets, places, block = {}, dict[bytes, int](), io.BytesIO()
    for buffer in dict.fromkeys(buffers):
        if buffer.value is not None:
            start, digest = block.tell(), hashlib.sha256()
            for piece in rows_in_pieces(buffer.value):
                block.write(data := np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
                digest.update(data)
                if piece.flags.c_contiguous:  # Any other shares its pages with the next.
                    release(piece)
            block.write(bytes(-block.tell() % ALIGNMENT))
            offsets[buffer] = places.setdefault(digest.digest(), start)
            if offsets[buffer] != start:
                block.truncate(block.seek(start))
            if buffer.value.nbytes >= spill.LARGE_CONSTANT:
                spill.release()
    return block.getvalue(), offsets
