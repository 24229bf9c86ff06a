"""Seeded inputs that a model accepts, for checking and timing it when the user gives none."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops, reference
from netkiln.driver.precision import FULL_PRECISION
from netkiln.ir import Array, Dim, Graph, Node, dims
from netkiln.ir.conditions import Condition
from netkiln.ir.errors import InputError, SizeError
from netkiln.ir.feeds import check_feed
from netkiln.ir.types import is_float
from netkiln.runtime import features
from netkiln.runtime.state import as_first_call

_SIZES_TRIED = (*range(1, 1025), *range(1056, 1 << 15, 32))
_SIZES_COMPARED = 64
#: An open size is also tried at the largest of these that the model and the budget allow.
_LARGE_SIZES = (1024, 512, 259, 131, 67, 35, 19, 11)

#: A seeded input repeats this many values, so that only they need storing. It is a prime.
PERIOD = 16381
#: One sample leaves many weights unseen: behind a Relu that is off, under a quantiser's step, or in
#: rows that are not looked up. So samples grow in step with the weights.
_FEW_SAMPLES, _MOST_SAMPLES, _WEIGHTS_A_SAMPLE = 12, 256, 100
#: The samples together compute about this many elements, which takes NumPy well under a second.
_WORK = 1 << 26
#: What a node's own overhead, a matrix product and a score of attention cost, in such elements.
_NODE_WORK, _PRODUCTS_AN_ELEMENT, _SCORE_WORK = 2000, 64, 6
#: No more samples are drawn once their inputs and outputs hold this many elements.
_MOST_ELEMENTS = 1 << 18
#: Floats take each of these deviations in turn, and then lie between 0 and its limit. The
#: wider ones could overflow a lower precision, or make a size that depends on the data enormous.
_SCALES = ((1, 1), (0.25, 0.25), (4, 16), (64, 255))
#: With this slope, the logistic function is within 0.01 of the normal distribution function.
_LOGISTIC_TO_NORMAL = 1.702


class Sample(NamedTuple):
    """A feed, in the model's order and types, and the reference's outputs for it."""

    feed: dict[str, Array]
    outputs: dict[str, Array]


def take(graph: Graph, feed: Mapping[str, Any] | None = None) -> Sample:
    """The sample for `feed`, or else for seeded values.

    Where varied values make the model fail or leave the finite numbers, plainer ones are tried.
    """
    if feed is not None:
        inputs = graph.input_types
        plain = features.tensors(graph.features, graph.features.own_inputs(inputs), feed)
        arrays, _ = check_feed(inputs, as_first_call(graph.features, inputs, plain))
        try:
            return Sample(arrays, reference.run(graph, arrays))
        except SizeError as error:
            raise SizeError(". ".join(filter(None, [str(error), error.advice]))) from None
    accepted, sizes = [], small_sizes(graph)
    for fill in (None, 1, 0):
        made = _feed(graph, sizes, fill=fill)
        try:
            accepted.append(take(graph, made))
        except InputError as error:
            cause = str(error)
            continue
        if _is_finite(accepted[-1]):
            return accepted[-1]
    if not accepted:
        raise InputError(
            f"cannot make up inputs for {graph.name}: {cause}. "
            "Give some as `feed`, or as files after the model"
        )
    return accepted[0]


def seeded(graph: Graph, tolerance: float) -> list[Sample]:
    """Samples that differ in size, range and texture, so as to reach every kernel and weight."""
    found, small = [take(graph)], small_sizes(graph)
    is_delicate = tolerance > FULL_PRECISION or graph.measures
    scales = _SCALES[:2] if is_delicate else _SCALES
    stored, drawn = 0, max((x.size for x in found[0].feed.values()), default=0)
    for number, sizes in enumerate(_schedule(graph, small), 1):
        feed = _feed(graph, sizes, number, scales[number // 2 % len(scales)], drawn)
        drawn += max((x.size for x in feed.values()), default=0)
        with suppress(InputError):
            sample = take(graph, feed)
            stored += sum(min(x.size, PERIOD) for x in (*feed.values(), *sample.outputs.values()))
            # A model that masks with infinities is never finite.
            found += [sample] * (_is_finite(sample) or not _is_finite(found[0]))
        if stored > _MOST_ELEMENTS:
            break
    return found


def _schedule(graph: Graph, small: dict[str, int]) -> Iterator[dict[str, int]]:
    """The sizes of each sample after the first."""
    # However large the model, each open size is also tried large, if that adds little work.
    most = max(_WORK // 16, 2 * _work(graph, small))
    larger = [sizes for name in small if (sizes := _enlarged(graph, name, most))]
    yield from larger
    looks_up = any(_rows_indexed(graph, x, small) for x in graph.inputs.values())
    constants = (x for x in graph.nodes if isinstance(x.op, ops.Constant))
    wanted = sum(dims.estimate(*x.shape) for x in constants) // _WEIGHTS_A_SAMPLE
    sizes = larger[-1] if larger and looks_up else small
    affordable = _WORK // max(_work(graph, sizes), 1)
    yield from [sizes] * (min(_FEW_SAMPLES + wanted, _MOST_SAMPLES, affordable) - 1)


def _is_finite(sample: Sample) -> bool:
    return all(np.isfinite(y).all() for y in sample.outputs.values())


def _work(graph: Graph, sizes: Mapping[str, int]) -> int:
    """About how many elements the reference computes in one run."""

    @cache
    def count(*shape: Dim) -> int:
        return dims.estimate(*(dims.substitute(dim, sizes) for dim in shape))

    total = 0
    for node in (node for node in graph.nodes if node.inputs):
        taps = count(*node.op.window.size) if isinstance(node.op, ops.Conv | ops.Pool) else 1
        total += taps * (_NODE_WORK + count(*node.shape))
        if isinstance(node.op, ops.Conv | ops.MatMul):
            weights = node.inputs[1].shape
            products = taps * count(*node.shape, weights[-2])
            total += count(*weights) + products // _PRODUCTS_AN_ELEMENT
        elif isinstance(node.op, ops.Attention):
            total += _SCORE_WORK * count(*node.shape[:-1], node.inputs[1].shape[-2])
        elif isinstance(node.op, ops.If | ops.Loop):
            trips = count(*node.op.counters.values())
            total += trips * sum(_work(body, sizes) for body in node.op.bodies)
    return total


def _enlarged(graph: Graph, name: str, most_work: int) -> dict[str, int] | None:
    """Sizes of which `name` is large, to fill whole tiles and reach far positions."""
    for value in _LARGE_SIZES:
        with suppress(InputError):
            sizes = small_sizes(graph, {name: value})
            if 2 * sizes[name] > value and _work(graph, sizes) <= most_work:
                return sizes
    return None


def small_sizes(graph: Graph, start: Mapping[str, int] | None = None) -> dict[str, int]:
    """Values for the open sizes that meet the graph's conditions, and differ where they can.

    If possible they also meet those of its branches, so that any branch can be taken.
    """
    nested = [condition for part in graph.nested() for condition in part.conditions]
    for conditions in (nested, graph.conditions):
        sizes = {name: 3 + 2 * i if i else 2 for i, name in enumerate(graph.sizes)}
        sizes |= start or {}
        tried: list[dict[str, int]] = []
        while sizes not in tried and len(tried) <= 8 * len(sizes):
            if not (broken := _broken(conditions, sizes)):
                return sizes
            tried.append(sizes)
            repairs = _repairs(broken[0], sizes)
            sizes = min(repairs, key=lambda s: len(_broken(conditions, s)), default=sizes)
    raise InputError(
        f"cannot make up sizes for {graph.name}: {broken[0]}. "
        "Pin the inputs' shapes with `shapes=` or --shape"
    )


def _broken(conditions: Sequence[Condition], sizes: Mapping[str, int]) -> list[Condition]:
    return [condition for condition in conditions if condition.bind(sizes).refuted]


def _repairs(condition: Condition, sizes: dict[str, int]) -> Iterator[dict[str, int]]:
    """Ways to meet `condition` by giving one of its sizes, or all of them, a new value."""
    names = sorted(symbol.name for symbol in dims.symbols(condition.left, condition.right))
    names = [name for name in names if name in sizes]
    for group in dict.fromkeys([tuple(names), *((name,) for name in names)]):
        changed = (sizes | dict.fromkeys(group, value) for value in _SIZES_TRIED)
        yield from islice((s for s in changed if not _broken([condition], s)), _SIZES_COMPARED)


def _feed(
    graph: Graph,
    sizes: Mapping[str, int],
    number: int = 0,
    scale: tuple[float, float] = _SCALES[0],
    drawn: int = 0,
    fill: int | None = None,
) -> dict[str, Array]:
    """The inputs of sample `number`, before which an input has had `drawn` values.

    With `fill`, floats lie between 0 and 1, and integers are `fill`.
    """
    rng, feed = np.random.default_rng(number), {}
    for name, x in graph.inputs.items():
        shape = dims.static(dims.substitute(dim, sizes) for dim in x.shape)
        normal = _texture(rng, min(prod(shape), PERIOD), is_plain=number == 0)
        uniform = np.minimum(1 / (1 + np.exp(-_LOGISTIC_TO_NORMAL * normal)), 0.999)
        values: Any
        if name in graph.features.pictures:
            values = np.floor(256 * uniform)
        elif is_float(x.dtype):
            values = scale[1] * uniform if number % 2 else scale[0] * normal
            values = values if fill is None else 0.1 + 0.8 * uniform
        elif fill is not None:
            values = fill
        elif x.type.range and x.range.bipolar:
            values = np.where(normal < 0, -1, 1)
        elif x.type.range and (rows := _rows_indexed(graph, x, sizes)):
            # Each sample goes on through the rows of the table, in a shuffled order.
            order = drawn + np.arange(normal.size)
            values = (order * PERIOD % rows).clip(x.range.low, x.range.high)
        elif normal.size == 1 and (cases := _cases(graph, x)):
            values = cases[number % len(cases)]
        elif x.type.range and x.range.bits <= 16:
            values = x.range.low + np.floor((x.range.high - x.range.low + 1) * uniform)
        else:
            # Wide integers that index nothing are mostly masks, which keep their first position.
            values = (uniform < 0.75) | (np.arange(normal.size) % max(shape[-1:] or (1,)) == 0)
        try:
            feed[name] = np.resize(np.asarray(values).astype(x.dtype), shape)
        except MemoryError:
            raise InputError(f"there is not enough memory for the inputs of {graph.name}") from None
    return feed


def _texture(rng: np.random.Generator, count: int, is_plain: bool) -> Array:
    """Roughly normal values. White noise leaves much of a trained network silent, so all but plain
    ones also have runs of like values, and an offset."""
    noise = rng.standard_normal(count)
    if is_plain or count < 2:
        return noise
    length, share = round(count ** rng.uniform(0.1, 0.8)), rng.random()
    runs = np.repeat(rng.standard_normal(count // length + 1), length)[:count]
    return np.asarray(np.sqrt(1 - share) * noise + np.sqrt(share) * runs + rng.normal(0, 0.5))


def _readers(graph: Graph, x: Node) -> Iterator[tuple[Node, int]]:
    """Each node that reads `x`, or a view or a cast of it, with the number of that operand."""
    copies = {x}
    for node in graph.nodes:
        if (node.op.is_view or isinstance(node.op, ops.Cast)) and node.inputs[0] in copies:
            copies.add(node)
        yield from ((node, i) for i, operand in enumerate(node.inputs) if operand in copies)


def _rows_indexed(graph: Graph, x: Node, sizes: Mapping[str, int]) -> int:
    """The length of the shortest axis that the values of `x` index, or 0 if they index none."""
    lengths = []
    for node, i in _readers(graph, x):
        first = 1 if isinstance(node.op, ops.Gather) else 2
        if isinstance(node.op, ops.Gather | ops.Scatter) and i >= first:
            lengths.append(dims.substitute(node.inputs[0].shape[node.op.axis + i - first], sizes))
    return min(dims.static(lengths), default=0)


def _cases(graph: Graph, x: Node) -> list[Any]:
    """The constants that `x` is tested for, such as a sample rate, and then two other values."""
    tested = (node.inputs[1 - i].op for node, i in _readers(graph, x) if node.op == ops.Map("eq"))
    found = [op.value.flat[0] for op in tested if isinstance(op, ops.Constant) and op.value.size]
    return [*found, 1, 0] if found or x.dtype == bool else []
