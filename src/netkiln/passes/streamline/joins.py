"""Concatenations, padding and gathers of chains are done on the integers."""

from functools import partial, reduce
from operator import or_

import numpy as np

from netkiln.ir import Array, Dim, Node, Shared, dims
from netkiln.ir.types import is_float
from netkiln.ops import Concat, Constant, Gather, Pad, Slice, build
from netkiln.ops.quantized import narrowest
from netkiln.passes import broadcasting
from netkiln.passes.streamline.affine_forms import Affine
from netkiln.passes.streamline.chains import Chain, View, through, with_sources
from netkiln.passes.streamline.operands import MAX_BITS
from netkiln.passes.streamline.padding import padded_with
from netkiln.passes.streamline.quantizers import chain_from, chain_into, quantized


def _levels(x: Node, widest: int) -> tuple[Node, Array, Array] | None:
    """`x` as integers of up to `widest` bits, their gain and an offset."""
    form = Affine.of(x) if is_float(x.dtype) else None
    if (form := form and form.single()) is None:
        return None
    ((term, gain),) = form.gains.items()
    return (term, gain, form.offset) if term.range.bits <= widest else None


def concat_of_levels(node: Node, shared: Shared, widest: int = 8) -> Node | None:
    """Each piece keeps its own scale and zero point, along the joined axis."""
    if not isinstance(node.op, Concat):
        return None
    axis, pieces = node.op.axis, [piece for x in node.inputs if (piece := _levels(x, widest))]
    if len(pieces) < len(node.inputs):
        return None
    terms, gains, offsets = zip(*pieces, strict=True)
    gain, offset = (_joined(parts, node) for parts in (gains, offsets))
    if gain is None or offset is None:
        return None
    dtype = narrowest(reduce(or_, (term.range for term in terms)))
    joined = Concat(axis)(*(build.cast(term, dtype) for term in terms))
    return with_sources(Affine({joined: gain}, offset).node(node.dtype), node.sources)


def _joined(parts: tuple[Array, ...], node: Node) -> Array | None:
    assert isinstance(node.op, Concat)
    axis, values = (
        node.op.axis,
        [broadcasting.aligned(broadcasting.compact(p), node.rank) for p in parts],
    )
    if all(v.shape[axis] == 1 and np.array_equal(v, values[0]) for v in values):
        return values[0]
    if not dims.is_static(lengths := [x.shape[axis] for x in node.inputs]):
        return None
    shape = np.max([value.shape for value in values], 0).tolist()
    shapes = ((*shape[:axis], n, *shape[axis + 1 :]) for n in dims.static(lengths))
    return np.concatenate(list(map(np.broadcast_to, values, shapes)), axis)


def quantize_before_concat(node: Node, shared: Shared) -> Node | None:
    """Accumulators, and activations that are not affine, are quantised piece by piece."""
    if (found := chain_from(node, Concat)) is None:
        return None
    joined, chain, views = found
    assert isinstance(joined.op, Concat)
    axis, pieces = joined.op.axis, []
    start: Dim = 0
    for x in joined.inputs:
        cut = build.narrow(joined, axis, start, x.shape[axis]).op
        part = chain.mapped(lambda _: x, partial(broadcasting.viewed, shape=chain.shape, view=cut))  # noqa: B023
        if part is None:
            return None
        pieces.append(with_sources(quantized(node, part), node.sources + chain.sources))
        start += x.shape[axis]
    return through(views, with_sources(joined.op(*pieces), joined.sources))


def quantize_before_crop(node: Node, shared: Shared) -> Node | None:
    """A transposed convolution interleaves its channels, then crops. Constants that vary by
    position after the crop may vary only by channel before it."""
    if (whole := chain_into(node)) is None or len(whole.axes) < 2:
        return None
    if (found := chain_from(node, Slice)) is None:
        return None
    crop, chain, views = found
    assert isinstance(crop.op, Slice)
    if shared(crop.inputs[0]):
        return None
    if any(crop.shape[axis] != crop.inputs[0].shape[axis] for axis in chain.axes):
        return None
    if set(crop.op.steps) != {1} or (early := chain.mapped(lambda x: x.inputs[0])) is None:
        return None
    levels = with_sources(quantized(node, early), node.sources + chain.sources)
    return through((View.of(crop), *views), levels)


def pad_of_levels(node: Node, shared: Shared, widest: int = 8) -> Node | None:
    match node:
        case Node(Pad(before, after), [x, Node(Constant(fill))]) if piece := _levels(x, widest):
            term, gain, offset = piece
            if any(node.shape[i] != x.shape[i] for i in broadcasting.varying(x.rank, gain, offset)):
                return None
            if padded := padded_with(term, before, after, gain, offset - fill.astype(np.float64)):
                form = Affine({padded: broadcasting.compact(gain)}, broadcasting.compact(offset))
                return with_sources(form.node(node.dtype), node.sources)
    return None


def gather_of_levels(node: Node, shared: Shared) -> Node | None:
    """Nearest resizing, reflected padding and channel shuffles."""
    match node:
        case Node(Gather(axis), [x, index]) if is_float(x.dtype) and (chain := Chain.of(x)):
            if chain.axes and (index.rank != 1 or axis in chain.axes):
                return None
            picked = chain.after(lambda term: with_sources(node.op(term, index), node.sources))
            return with_sources(picked, chain.sources)
    return None


RULES = (
    concat_of_levels,
    quantize_before_concat,
    quantize_before_crop,
    pad_of_levels,
    gather_of_levels,
)
LATE_RULES = (partial(concat_of_levels, widest=MAX_BITS), partial(pad_of_levels, widest=31))
