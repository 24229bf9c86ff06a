"""Pools and reductions of chains are done on the integers."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from netkiln.ir import Array, Node, Range, Shared, dims
from netkiln.ir.types import INT32, is_float, is_integer
from netkiln.ops import Cast, Constant, Mean, Pool, Quantize, Reduce, Threshold, build
from netkiln.passes import broadcasting
from netkiln.passes.fold import folded
from netkiln.passes.streamline.affine_forms import Affine, affine_forms, fits, total, whole
from netkiln.passes.streamline.chains import Chain, through, with_sources
from netkiln.passes.streamline.fixed_point import in_fixed_point, with_branches_joined
from netkiln.passes.streamline.padding import with_zero_padding
from netkiln.passes.streamline.quantizers import chain_from, quantized

#: The magnitude of an average pool's sums in fixed point, and the least that leaves for each value.
_SUM_BITS = 30
_VALUE_BITS = 24


def _pooled_axes(node: Node, *combines: str) -> set[int] | None:
    """The axes along which `node` combines elements, if it does so in one of these ways."""
    match node.op:
        case Pool(combine) if combine in combines:
            return set(range(1, node.rank - 1))
        case Reduce(combine, axes) if combine in combines:
            return set(axes)
    return None


def _picks(node: Node) -> set[int] | None:
    """The pooled axes, if every result of `node` is one of its input's elements."""
    if (axes := _pooled_axes(node, "min", "max")) is None:
        return None
    levels = build.placeholder("levels", np.uint8, node.inputs[0].shape)
    return axes if fits(node.op(build.minimum(levels, 1))) else None


def _count(pool: Node, axes: set[int]) -> int | None:
    """How many elements each result of `pool` combines, unless that is open."""
    if isinstance(pool.op, Pool):
        return prod(pool.op.window.size)
    sizes = [pool.inputs[0].shape[axis] for axis in axes]
    return prod(dims.static(sizes)) if dims.is_static(sizes) else None


def mean_as_sum(node: Node, shared: Shared) -> Node | None:
    """The other rules, and post-training quantisation, know a mean as a sum and a division."""
    return build.mean(node.inputs[0], node.op.axes) if isinstance(node.op, Mean) else None


def mean_of_levels(node: Node, shared: Shared) -> Node | None:
    summed = mean_as_sum(node, shared)
    return summed if summed and Chain.of(node.inputs[0]) else None


def sum_of_levels(node: Node, shared: Shared) -> Node | None:
    """The sum in an average pool."""
    if not is_float(node.dtype) or (axes := _pooled_axes(node, "add")) is None:
        return None
    form = Affine.of(node.inputs[0])
    if (form := form and form.unclamped()) is None or (count := _count(node, axes)) is None:
        return None
    form = form.summed() or form
    if axes.intersection(broadcasting.varying(node.rank, form.offset, *form.gains.values())):
        return None
    parts, offset = [], form.offset
    for x, gain in form.gains.items():
        op = node.op
        if isinstance(op, Pool):
            if (padded := with_zero_padding(x, op.window, gain, offset)) is None:
                if not gain.all() or (zero := whole(-offset / gain)) is None:
                    return None
                padded, offset = (build.sub(build.cast(x, INT32), zero), op.window), np.zeros(())
            x, op = padded[0], replace(op, window=padded[1])
        if not x.range.within(Range.of_type(INT32)) or not fits(sums := op(build.cast(x, INT32))):
            return None
        parts.append(
            Affine({sums: broadcasting.compact(gain)}, broadcasting.compact(offset) * count)
        )
        offset = np.zeros(())
    return with_sources(total(parts).node(node.dtype), node.sources)


def sum_in_fixed_point(node: Node, shared: Shared) -> Node | None:
    """A small average pool whose quantiser comes only after it, as with a plain ReLU before it."""
    if (found := chain_from(node, Pool, Reduce)) is None:
        return None
    pool, late, views = found
    if (axes := _pooled_axes(pool, "add")) is None or not (count := _count(pool, axes)):
        return None
    bits = _SUM_BITS - (count - 1).bit_length()
    if bits < _VALUE_BITS or (early := Chain.of(pool.inputs[0])) is None:
        return None
    early, back = early.channels_last()
    form = affine_forms(early)[-1] or affine_forms(with_branches_joined(early))[-1]
    if (form := form and in_fixed_point(form, bits)) is None:
        return None
    ((x, unit),) = form.gains.items()
    sums = pool.op(through(back, with_sources(x, early.sources or pool.sources)))
    value = with_sources(Affine({sums: unit}).node(pool.dtype), pool.sources)
    chain = late.mapped(lambda _: value)
    assert chain is not None
    return with_sources(through(views, quantized(node, chain)), node.sources + late.sources)


def extreme_of_levels(node: Node, shared: Shared) -> Node | None:
    """A max pool of activations. One of accumulators waits for `quantize_before_pool`."""
    if _pooled_axes(node, "min", "max") is None or (axes := _picks(node)) is None:
        return None
    (x,) = node.inputs
    if is_integer(node.dtype):
        widened = isinstance(x.op, Cast) and x.inputs[0].type.range == x.range
        return x.op(node.op(x.inputs[0])) if widened else None
    if (chain := Chain.of(x)) is None or (form := affine_forms(chain)[-1]) is None:
        return None
    if len(chain.terms) > 1 or chain.terms[0].range.bits > 8 or axes.intersection(chain.axes):
        return None
    if not all((gain >= 0).all() for gain in form.gains.values()):
        return None
    return with_sources(
        chain.after(lambda term: with_sources(node.op(term), node.sources)), chain.sources
    )


def extreme_of_sums(node: Node, shared: Shared) -> Node | None:
    """Any other max pool of an affine form. A channel with a negative gain is pooled negated."""
    if not is_float(node.dtype) or (axes := _picks(node)) is None:
        return None
    chain = Chain.of(node.inputs[0])
    if chain is None or (form := affine_forms(chain)[-1]) is None:
        return None
    if len(form.gains) > 1:
        if (form := form.single()) is None:
            return None
        chain = Chain.of(with_sources(form.node(node.dtype), chain.sources))
    if chain is None or axes.intersection(chain.axes):
        return None
    (x,), (gain,) = chain.terms, form.gains.values()
    if x.range.bits > 31:
        return None
    sign = broadcasting.compact(np.where(gain < 0, -1, 1))
    if (sign < 0).any():
        pooled = build.mul(node.op(build.mul(build.cast(x, INT32), sign)), sign)
    else:
        pooled = node.op(x)
    return with_sources(chain.after(lambda _: with_sources(pooled, node.sources)), chain.sources)


def threshold_before_pool(node: Node, shared: Shared) -> Node | None:
    """Thresholds on pooled accumulators move ahead too, which leaves a pool of few bits."""
    match node:
        case Node(Threshold(), [Node(Pool(), [x]) as pool, table, Node(Constant(falling))]):
            if is_float(x.dtype) or shared(pool) or _picks(pool) is None:
                return None
            if not max(node.range.bits, 8) < x.range.bits <= 32:
                return None
            reals = (build.cast(x, np.float64), folded(build.cast(table, np.float64)))
            rising = with_sources(node.op(*reals, build.constant([False])), node.sources)
            pooled = with_sources(pool.op(rising), pool.sources)
            return build.cast(_mirror(node.range, falling)(pooled), node.dtype)
    return None


def quantize_before_pool(node: Node, shared: Shared) -> Node | None:
    """A quantiser keeps order, so it can come before a max pool.

    A channel with a negative gain in between is mirrored for the pool, and back after it.
    """
    if (found := chain_from(node, Pool, Reduce)) is None:
        return None
    pool, chain, views = found
    if (form := affine_forms(chain)[-1]) is None or (axes := _picks(pool)) is None:
        return None
    if axes.intersection(chain.axes) or (early := chain.mapped(lambda x: x.inputs[0])) is None:
        return None
    sources, mirror = node.sources + chain.sources, _mirror(node.range, form.gains[pool] < 0)
    levels = with_sources(mirror(quantized(node, early)), sources)
    pooled = with_sources(mirror(with_sources(pool.op(levels), pool.sources)), sources)
    return with_sources(build.cast(through(views, pooled), node.dtype), sources)


def _mirror(levels: Range, falling: Array) -> Callable[[Node], Node]:
    if not falling.any():
        return lambda x: x
    sign, origin = np.where(falling, -1, 1), np.where(falling, levels.low + levels.high, 0)
    return lambda x: Quantize(levels)(build.add(build.mul(build.cast(x, np.float64), sign), origin))


RULES = (mean_of_levels, sum_of_levels, extreme_of_levels, quantize_before_pool)
LATE_RULES = (sum_in_fixed_point, extreme_of_sums, threshold_before_pool)
