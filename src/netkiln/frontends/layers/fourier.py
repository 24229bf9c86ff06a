"""Discrete Fourier transforms along the last axis, as matrix products."""

import math
from typing import NamedTuple

import numpy as np

from netkiln.frontends.layers.arithmetic import matmul
from netkiln.ir import Dim, DType, Node
from netkiln.ir.errors import UnsupportedError
from netkiln.ops import build
from netkiln.ops.build import add, apply, cast, move_axis, mul, reshape, sub

#: Longer transforms are split in two, as by Cooley and Tukey. A prime length cannot be.
_MAX_DIRECT, _MAX_PRIME = 512, 8192


class Complex(NamedTuple):
    """`imaginary` is None for a real tensor."""

    real: Node
    imaginary: Node | None = None


def transform(x: Complex, count: Dim, inverse: bool) -> tuple[Node, Node]:
    """The first `count` terms of the transform, unscaled."""
    *batch, n = x.real.shape
    if not isinstance(n, int) or n <= _MAX_DIRECT:
        return _times(x, _roots(n, count, n, inverse, x.real.dtype), True)
    rows = next(k for k in range(math.isqrt(n), 0, -1) if n % k == 0)
    if rows == 1:
        if n > _MAX_PRIME:
            raise UnsupportedError(
                f"a transform of length {n} has too large a prime factor: pad it"
            )
        return _times(x, _roots(n, count, n, inverse, x.real.dtype), True)
    columns = n // rows

    def transposed(parts: tuple[Node, Node | None], *shape: Dim) -> Complex:
        a, b = (part and move_axis(reshape(part, (*batch, *shape)), -1, -2) for part in parts)
        assert a is not None
        return Complex(a, b)

    short = Complex(*transform(transposed(x, rows, columns), rows, inverse))
    twisted = _times(short, _roots(columns, rows, n, inverse, x.real.dtype), False)
    long = transform(transposed(twisted, columns, rows), columns, inverse)
    a, b = (build.narrow(reshape(move_axis(y, -1, -2), (*batch, n)), -1, 0, count) for y in long)
    return a, b


def _roots(rows: Dim, columns: Dim, n: Dim, inverse: bool, dtype: DType) -> tuple[Node, Node]:
    """The `n`th root of unity, to the power of each element's row times its column."""
    powers = apply("mod", mul(*(build.positions((rows, columns), axis) for axis in (0, 1))), n)
    angle = build.div(mul(cast(powers, np.float64), math.tau if inverse else -math.tau), n)
    return cast(apply("cos", angle), dtype), cast(apply("sin", angle), dtype)


def _times(x: Complex, by: tuple[Node, Node], as_matrices: bool) -> tuple[Node, Node]:
    product = matmul if as_matrices else mul
    real, imaginary = (product(x.real, part) for part in by)
    if x.imaginary is None:
        return real, imaginary
    return sub(real, product(x.imaginary, by[1])), add(imaginary, product(x.imaginary, by[0]))
