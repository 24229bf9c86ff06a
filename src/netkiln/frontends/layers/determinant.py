"""Determinants, by Gaussian elimination with partial pivoting."""

from netkiln.frontends.layers import control
from netkiln.frontends.layers.arithmetic import narrowed, widened
from netkiln.frontends.layers.rearranging import take_along
from netkiln.ir import Dim, Node, dims
from netkiln.ops import ArgReduce, build
from netkiln.ops.build import apply, mul, narrow, where
from netkiln.ops.shapes import expect

#: A large matrix drops its finished rows and columns after about a quarter of its steps, to leave
#: a multiple of this many.
_UNIT = 8


def determinant(x: Node) -> Node:
    """Of each matrix on the last two axes."""
    expect(x.rank >= 2, "it takes square matrices", x)
    *batch, n, _ = x.shape
    matrix = widened(build.reshape(x, (*batch, n, n)))

    def eliminate(k: Dim, states: list[Node]) -> list[Node]:
        a, product = states
        rows = build.positions(a.shape, x.rank - 2)
        column = narrow(a, -1, k, 1)
        sizes = where(apply("le", k, rows), apply("abs", column), -1)
        chosen = ArgReduce("max", x.rank - 2)(sizes)
        top = take_along(a, build.broadcast(chosen, (*batch, 1, a.shape[-1])), -2)
        pivot = narrow(top, -1, k, 1)
        a, column = (where(apply("eq", rows, chosen), narrow(y, -2, k, 1), y) for y in (a, column))
        factors = where(apply("eq", pivot, 0), 0, build.div(column, pivot))
        signed = where(apply("eq", chosen, k), pivot, apply("neg", pivot))
        return [build.sub(a, mul(factors, top)), mul(product, signed)]

    product = build.broadcast(build.like(1, matrix), (*batch, 1, 1))
    while isinstance(n, int) and n > 2 * _UNIT:
        done = n - min(dims.ceil_div(3 * n, 4 * _UNIT), (n - 1) // _UNIT) * _UNIT
        matrix, product = control.loop(done, [matrix, product], eliminate)
        n -= done
        matrix = narrow(narrow(matrix, -1, done, n), -2, done, n)
    _, product = control.loop(n, [matrix, product], eliminate)
    return narrowed(build.reshape(product, batch), x.dtype)
