"""Determinants, by Gaussian elimination with partial pivoting."""

from netkiln.frontends.layers import control
from netkiln.frontends.layers.arithmetic import narrowed, widened
from netkiln.frontends.layers.rearranging import take_along
from netkiln.ir import Dim, Node
from netkiln.ops import ArgReduce, build
from netkiln.ops.build import apply, mul, narrow, where
from netkiln.ops.shapes import expect


def determinant(x: Node) -> Node:
    """Of each matrix on the last two axes."""
    expect(x.rank >= 2, "it takes square matrices", x)
    *batch, n, _ = x.shape
    matrix = widened(build.reshape(x, (*batch, n, n)))
    rows = build.positions(matrix.shape, x.rank - 2)

    def eliminate(k: Dim, states: list[Node]) -> list[Node]:
        a, product = states
        sizes = where(apply("le", k, rows), apply("abs", narrow(a, -1, k, 1)), -1)
        chosen = ArgReduce("max", x.rank - 2)(sizes)
        top = take_along(a, build.broadcast(chosen, (*batch, 1, n)), -2)
        pivot = narrow(top, -1, k, 1)
        a = where(apply("eq", rows, chosen), narrow(a, -2, k, 1), a)
        factors = where(apply("eq", pivot, 0), 0, build.div(narrow(a, -1, k, 1), pivot))
        signed = where(apply("eq", chosen, k), pivot, apply("neg", pivot))
        return [build.sub(a, mul(factors, top)), mul(product, signed)]

    one = build.broadcast(build.like(1, matrix), (*batch, 1, 1))
    _, product = control.loop(n, [matrix, one], eliminate)
    return narrowed(build.reshape(product, batch), x.dtype)
