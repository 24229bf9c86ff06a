"""Reductions, running totals and rankings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

from netkiln.frontends import static
from netkiln.frontends.layers import arithmetic, rearranging
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.static import Static
from netkiln.ir import Node
from netkiln.ops import ArgReduce, Cumulative, TopK, build

Reduction: TypeAlias = Callable[[Node, Sequence[int]], Node]


def _log_sum(x: Node, axes: Sequence[int]) -> Node:
    total = build.reduce("add", arithmetic.floating(x), axes)
    return arithmetic.narrowed(build.apply("log", total), x.dtype)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": partial(build.reduce, "add"),
    "ReduceProd": partial(build.reduce, "mul"),
    "ReduceMin": partial(build.reduce, "min"),
    "ReduceMax": partial(build.reduce, "max"),
    "ReduceMean": arithmetic.mean,
    "ReduceL1": lambda x, axes: build.reduce("add", build.apply("abs", x), axes),
    "ReduceL2": partial(arithmetic.lp_norm, p=2),
    "ReduceSumSquare": lambda x, axes: build.reduce("add", build.mul(x, x), axes),
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": arithmetic.log_sum_exp,
}


def _reducing(reduction: Reduction) -> Callable[..., Node]:
    def lower(
        x: Node, axes: Static = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Node:
        given = static.integers(axes) or range(0 if noop_with_empty_axes else x.rank)
        chosen = sorted({build.axis_of(x, axis) for axis in given})
        return rearranging.squeeze(reduction(x, chosen), () if keepdims else chosen)

    return lower


def _arg_reducing(combine: Literal["min", "max"]) -> Callable[..., Node]:
    def lower(x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
        axis = build.axis_of(x, axis)
        if select_last_index:
            y = build.sub(x.shape[axis] - 1, ArgReduce(combine, axis)(build.flip(x, axis)))
        else:
            y = ArgReduce(combine, axis)(x)
        return y if keepdims else rearranging.squeeze(y, [axis])

    return lower


def _running(combine: Literal["add", "mul"]) -> Callable[..., Node]:
    def lower(x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
        (along,) = (build.axis_of(x, given) for given in static.integers(axis))
        return Cumulative(combine, along, bool(exclusive), bool(reverse))(x)

    return lower


for _name, _reduction in _REDUCTIONS.items():
    operator(_name)(_reducing(_reduction))
operator("ArgMin")(_arg_reducing("min"))
operator("ArgMax")(_arg_reducing("max"))
operator("CumSum")(_running("add"))
operator("CumProd")(_running("mul"))


@operator("TopK")
def top_k(x: Node, k: Static, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Node]:
    (count,) = static.sizes(k)
    indices = TopK(count, build.axis_of(x, axis), bool(largest))(x)
    return [rearranging.take_along(x, indices, axis), indices]


@operator("GlobalAveragePool")
def global_average_pool(x: Node) -> Node:
    return arithmetic.mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Node) -> Node:
    return build.reduce("max", x, range(2, x.rank))


@operator("GlobalLpPool")
def global_lp_pool(x: Node, *, p: int = 2) -> Node:
    return arithmetic.lp_norm(x, range(2, x.rank), p)
