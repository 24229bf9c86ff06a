"""The greedy step of non-maximum suppression."""

from dataclasses import dataclass

import numpy as np

from netkiln.ir import Array, Dim, Node, Op, Range, TensorType, dims
from netkiln.ir.types import INT64
from netkiln.ops.shapes import expect


@dataclass(frozen=True)
class Suppress(Op):
    """`(ranked, counts, most, overlap, *corners)`: for each row of `ranked`, the boxes that are
    kept, in order, and then -1 up to `room`, which must hold them.

    The first `counts` of a row name its candidates, best first. One is kept unless `most` have
    been, or its intersection over union with a kept one is above `overlap`. `corners` are the two
    low and the two high coordinates, with the boxes on their last axis.
    """

    room: Dim

    def infer(self, *inputs: Node) -> TensorType:
        ranked, _, _, _, *corners = inputs
        expect(len(corners) == 4, "a box has four coordinates", *corners)
        return TensorType(INT64, (*ranked.shape[:-1], self.room), Range(-1, ranked.range.high))

    def evaluate(self, *inputs: Array) -> Array:
        ranked, counts, most, overlap, *corners = inputs
        lead, (room,) = ranked.shape[:-1], dims.static([self.room])
        corners = [np.broadcast_to(x, (*lead, x.shape[-1])) for x in corners]
        kept = np.full((*lead, room), -1, INT64)
        for row in np.ndindex(lead):
            boxes, left = np.stack([x[row] for x in corners]), ranked[row][: counts[row].item()]
            area = (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])
            for slot in range(min(room, int(most))):
                if left.size == 0:
                    break
                best, left = left[:1], left[1:]
                low = np.maximum(boxes[:2, left], boxes[:2, best])
                sides = np.maximum(np.minimum(boxes[2:, left], boxes[2:, best]) - low, 0)
                shared = sides[0] * sides[1]
                left = left[~(shared / (area[left] + area[best] - shared) > overlap)]
                kept[row][slot] = best[0]
        return kept
