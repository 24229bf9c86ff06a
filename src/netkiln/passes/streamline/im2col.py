"""A convolution that was lowered to Im2Col and a matrix product becomes a convolution again."""

from itertools import product

from netkiln.ir import Node, Shared, dims
from netkiln.ops import Concat, Constant, Conv, MatMul, Slice, Window, build


def product_of_patches(node: Node, shared: Shared) -> Node | None:
    match node:
        case Node(MatMul(), [Node(Concat(axis), taps), Node(Constant(weights))]):
            cuts = [tap.op for tap in taps if isinstance(tap.op, Slice)]
            if len(cuts) < len(taps) or weights.ndim != 2 or not 2 <= axis == node.rank - 1:
                return None
            (x,), first = taps[0].inputs, cuts[0]
            if any(tap.inputs[0] is not x for tap in taps) or first.shape[-1] != x.shape[-1]:
                return None
            if (window := _window(cuts)) is None or first.shape[0] != x.shape[0]:
                return None
            if window.positions(x.shape[1:-1]) != node.shape[1:-1]:
                return None
            filters = weights.reshape(*window.size, -1, weights.shape[-1])
            return Conv(window)(x, build.constant(filters))
    return None


def _window(cuts: list[Slice]) -> Window | None:
    """The window whose places, in order, see these slices."""
    steps, none = cuts[0].steps, (0,) * (len(cuts[0].steps) - 2)
    if any(cut.steps != steps or not dims.is_static(cut.starts) for cut in cuts):
        return None
    starts = [dims.static(cut.starts) for cut in cuts]
    offsets = [sorted(set(axis)) for axis in zip(*starts, strict=True)][1:-1]
    gaps = tuple(axis[1] if len(axis) > 1 else 1 for axis in offsets)
    places = (range(0, len(axis) * gap, gap) for axis, gap in zip(offsets, gaps, strict=True))
    if starts != list(product([0], *places, [0])) or min(steps) < 1 or steps[0] * steps[-1] > 1:
        return None
    return Window(tuple(map(len, offsets)), steps[1:-1], gaps, none, none)


RULES = (product_of_patches,)
