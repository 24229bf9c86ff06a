"""Reductions, running totals and rankings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from netkiln.frontends.coreml.operators.registry import Ints, operator
from netkiln.frontends.layers import arithmetic, rearranging
from netkiln.ir import Dim, Node
from netkiln.ops import ArgReduce, Cumulative, TopK, build

_REDUCTIONS: dict[str, Callable[[Node, Sequence[int]], Node]] = {
    "sum": partial(build.reduce, "add"),
    "prod": partial(build.reduce, "mul"),
    "min": partial(build.reduce, "min"),
    "max": partial(build.reduce, "max"),
    "mean": arithmetic.mean,
    "l1_norm": lambda x, axes: build.reduce("add", build.apply("abs", x), axes),
    "l2_norm": partial(arithmetic.lp_norm, p=2),
    "sum_square": lambda x, axes: build.reduce("add", build.mul(x, x), axes),
    "log_sum": lambda x, axes: build.apply("log", build.reduce("add", x, axes)),
    "log_sum_exp": arithmetic.log_sum_exp,
}


def reduce(kind: str, x: Node, axes: Ints | None = None, keep_dims: bool = False) -> Node:
    chosen = sorted({build.axis_of(x, axis) for axis in (range(x.rank) if axes is None else axes)})
    return rearranging.squeeze(_REDUCTIONS[kind](x, chosen), () if keep_dims else chosen)


def reduce_arg(
    kind: Literal["min", "max"],
    x: Node,
    axis: int = -1,
    keep_dims: bool = False,
    output_dtype: str = "",
) -> Node:
    return rearranging.squeeze(
        ArgReduce(kind, build.axis_of(x, axis))(x), () if keep_dims else [axis]
    )


for _kind in _REDUCTIONS:
    operator(partial(reduce, _kind), f"reduce_{_kind}")
operator(partial(reduce_arg, "min"), "reduce_argmin")
operator(partial(reduce_arg, "max"), "reduce_argmax")


@operator
def cumsum(x: Node, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Node:
    return Cumulative("add", build.axis_of(x, axis), bool(exclusive), bool(reverse))(x)


@operator
def topk(
    x: Node,
    k: Dim = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "",
) -> list[Node]:
    indices = TopK(k, build.axis_of(x, axis), not ascending)(x)
    return [rearranging.take_along(x, indices, axis), indices]


@operator
def argsort(x: Node, axis: int = -1, ascending: bool = False) -> Node:
    return topk(x, x.shape[build.axis_of(x, axis)], axis, ascending)[1]
