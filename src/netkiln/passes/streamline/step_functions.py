"""A quantiser's level as a function of one integer, found through the model's own arithmetic.

The integer's range is halved until interval arithmetic shows that each part gives one level. The
bounds are computed in the chain's own types, and rounding keeps order, so they are exact.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from netkiln.ir import Array, Node, Range
from netkiln.ir.types import BOOL, INT32, INT64
from netkiln.ops import Cast, Gather, Map, Threshold, build
from netkiln.ops.quantized import narrowest
from netkiln.passes.streamline.chains import Chain, Step

#: The level of each value, given the column of thresholds that it meets.
Levels: TypeAlias = Callable[[Array, Array], Array]
_Interval: TypeAlias = tuple[Array, Array]

#: The most intervals that a search holds at a time, and the most entries in a table.
_MAX_INTERVALS = 1 << 22
_MAX_TABLE = 1 << 24
#: Functions whose extremes lie at the corners of their operands' intervals.
_MONOTONE = (
    "floor ceil trunc round sqrt exp expm1 log log1p asin acos atan sinh tanh asinh acosh atanh "
    "erf sigmoid neg sign add sub mul div min max lt le not and or"
)
_AT_CORNERS = frozenset(_MONOTONE.split())


class StepFunction(NamedTuple):
    """Runs of one level, ordered by channel and then by the integer at which each starts."""

    channel: Array
    start: Array
    level: Array


def search(chain: Chain, levels: Levels, declared: Range) -> StepFunction | None:
    """For a chain of one term that varies along its last axis. None if the runs are too many."""
    (x,) = chain.terms
    count = x.shape[-1] if chain.axes else 1
    assert isinstance(count, int)
    if x.range.bits > 48 or count << min(x.range.bits, declared.bits) > _MAX_INTERVALS:
        return None
    channel = np.arange(count)
    first, last = np.full(count, x.range.low), np.full(count, x.range.high)
    found, held = [], 0
    while len(channel):
        if held + len(channel) > _MAX_INTERVALS:
            return None
        with np.errstate(all="ignore"):
            low, high = _bounds(chain, channel, (first.astype(x.dtype), last.astype(x.dtype)))
            columns = _at(chain.columns, channel)
            least, most = levels(low, columns), levels(high, columns)
        settled = (first == last) | ((least == most) & (low <= high))
        found.append((channel[settled], first[settled], least[settled]))
        held += len(found[-1][0])
        channel, first, last = channel[~settled], first[~settled], last[~settled]
        middle = (first + last) >> 1
        channel, first, last = np.tile(channel, 2), np.r_[first, middle + 1], np.r_[middle, last]
    channel, start, level = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((start, channel))
    return joined(channel[order], start[order], level[order])


def joined(channel: Array, start: Array, level: Array) -> StepFunction:
    """Ordered runs, with neighbours of one level made one."""
    level = level.astype(INT64)
    new = np.r_[True, (np.diff(channel) != 0) | (np.diff(level) != 0)]
    return StepFunction(channel[new], start[new], level[new])


def _at(constant: Array, channel: Array) -> Array:
    return constant.reshape(-1)[channel] if constant.size > 1 else constant.reshape(())


def _bounds(chain: Chain, channel: Array, term: _Interval) -> _Interval:
    """NaN stands for a bound that is not known."""
    found: list[_Interval] = []
    for item in chain.items:
        if isinstance(item, Step):
            found.append(_stepped(item, [found[i] for i in item.operands]))
        elif isinstance(item, Node):
            found.append(term)
        else:
            found.append((value := _at(item, channel), value))
    return found[-1]


def _stepped(step: Step, operands: list[_Interval]) -> _Interval:
    function = step.op.function if isinstance(step.op, Map) else ""
    (a, b), (c, d) = operands[0], operands[-1]
    if function == "where":
        yes = operands[1]
        low = np.where(a, yes[0], np.where(b, np.minimum(yes[0], c), c))
        return low, np.where(a, yes[1], np.where(b, np.maximum(yes[1], d), d))
    corners: list[tuple[Array, ...]] = [(x,) for x in (a, b)[: 1 + (a is not b)]]
    if len(operands) == 2:
        corners = [(x, y) for (x,) in corners for y in (c, d)[: 1 + (c is not d)]]
    low = high = step.op.evaluate(*corners[0])
    for corner in corners[1:]:
        value = step.op.evaluate(*corner)
        low, high = np.minimum(low, value), np.maximum(high, value)
    if function == "abs":
        return np.where((a < 0) & (b > 0), np.zeros((), low.dtype), low), high
    if function == "div":
        unknown = (c <= 0) & (d >= 0) & (c != d)
    elif isinstance(step.op, Cast) or function in _AT_CORNERS:
        unknown = np.zeros((), BOOL)
    else:
        unknown = (a != b) | (c != d)
    if step.dtype == BOOL:
        unknown = unknown | (a != a) | (c != c)
        return low & ~unknown, high | unknown
    return (np.where(unknown, np.nan, low), high) if unknown.any() else (low, high)


def as_node(x: Node, runs: StepFunction, declared: Range) -> Node | None:
    """Thresholds on `x` if each channel is monotone, and else a look-up in a table."""
    channel, start, level = runs
    levels = Range(int(level.min()), int(level.max()))
    if declared.bipolar or levels.low == levels.high:
        levels = declared
    firsts = np.flatnonzero(np.r_[True, np.diff(channel) != 0])
    count, run = len(firsts), np.arange(len(channel)) - firsts[channel]
    change = np.diff(level, prepend=0) * (run > 0)
    rises, falls = (
        np.bincount(channel[way], minlength=count) > 0 for way in (change > 0, change < 0)
    )
    if not (rises & falls).any():
        return _thresholds(x, runs, falls, levels)
    if x.range.bits > 8:
        numbers = Range(0, int(run.max()))
        numbered = _thresholds(x, StepFunction(channel, start, run), np.zeros(count, BOOL), numbers)
        if numbered is None:
            return None
        x, start = numbered, run
    width = x.range.high - x.range.low + 1
    entry = np.searchsorted(
        channel * width + start - x.range.low, np.arange(count * width), "right"
    )
    origins = np.arange(count) * width - x.range.low
    index = build.add(build.cast(x, INT32), origins) if origins.any() else x
    return Gather(0)(build.constant(level[entry - 1], narrowest(levels)), index)


def _thresholds(x: Node, runs: StepFunction, falling: Array, levels: Range) -> Node | None:
    channel, start, level = runs
    op, count = Threshold(levels, narrowest(levels)), len(falling)
    if not 0 < op.steps * count <= _MAX_TABLE:
        return None
    reached = (level - levels.low) // (1 + levels.bipolar)
    reached = np.where(falling[channel], op.steps - reached, reached)
    table = np.full((op.steps + 1, count), x.range.high + 1)
    table[reached, channel] = start
    table = np.minimum.accumulate(table[::-1])[::-1][1:]
    if (table == table[:, :1]).all() and (falling == falling[0]).all():
        table, falling = table[:, :1], falling[:1]
    fits = np.can_cast(x.dtype, INT32) and x.range.high < np.iinfo(INT32).max
    thresholds = np.ascontiguousarray(table, INT32 if fits else INT64)
    return op(x, build.constant(thresholds), build.constant(falling))
