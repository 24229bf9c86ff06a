"""Rewrites of gathers along the last axis, which go an element at a time, and of scatters."""

from itertools import pairwise

import numpy as np

from netkiln.ir import Node, Shared, dims
from netkiln.ops import Constant, Gather, Scatter, build

#: A run of at least this many indices that count up is worth a kernel of its own.
_LONG_RUN = 16


def slice_inside(node: Node, shared: Shared) -> Node | None:
    """Indices that mostly count up, as those of reflected, repeated or wrapped padding do."""
    match node:
        case Node(Gather(axis), [x, Node(Constant(value)) as index]) if value.ndim == 1:
            is_inside = index.range.low >= 0 and dims.at_most(index.range.high + 1, x.shape[axis])
            if axis != x.rank - 1 or value.size < _LONG_RUN or not is_inside:
                return None
            places = value.astype(np.int64)
            ends = [0, *np.flatnonzero(np.diff(places) != 1) + 1, places.size]
            first, last = map(int, max(pairwise(ends), key=lambda run: run[1] - run[0]))
            if last - first < max(_LONG_RUN, places.size / 2) or last - first == places.size:
                return None
            before, after = (
                Gather(axis)(x, build.constant(p)) for p in (places[:first], places[last:])
            )
            middle = build.narrow(x, axis, int(places[first]), last - first)
            return build.concat([p for p in (before, middle, after) if p.shape[axis] != 0], axis)
    return None


def uniform_start(node: Node, shared: Shared) -> Node | None:
    """A scatter into one value fills its result, and does not copy that from the weights."""
    match node:
        case Node(Scatter(), [Node(Constant(value)) as x, *rest]) if value.size > 1:
            if value.tobytes() == value.flat[:1].tobytes() * value.size:
                start = build.broadcast(build.constant(value.flat[0], x.dtype), x.shape)
                return node.op(start, *rest)
    return None


RULES = (slice_inside, uniform_start)
