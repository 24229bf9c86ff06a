"""Random operators. An element is a hash of its place, its node and the input `SEED`, so every
target draws the same numbers. The nodes' own `seed` has no use."""

import math

import numpy as np

from netkiln.frontends.context import Context
from netkiln.frontends.layers.rearranging import squeeze, unsqueeze
from netkiln.frontends.onnx.files import element_type
from netkiln.frontends.onnx.operators.products import Ints
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.onnx.structure import SEED
from netkiln.ir import DType, Node, Shape, dims
from netkiln.ir.types import FLOAT32, INT32
from netkiln.ops import Cumulative, Iota, Softmax, build
from netkiln.ops.build import add, apply, cast, mul
from netkiln.ops.shapes import expect

#: SplitMix64's step, and the shift and the factor of each of its rounds.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_FRACTION_BITS = 24


def _drawn(state: Node, number: Node) -> Node:
    """The generator's results, without running it up to them."""
    x = add(state, mul(cast(add(number, 1), np.uint64), _STEP))
    for shift, factor in _ROUNDS:
        x = mul(apply("xor", x, apply("shr", x, shift)), factor)
    return x


def _fractions(shape: Shape, context: Context) -> Node:
    """Float32, from 0 up to but without 1."""
    stream = build.constant(context.next_stream())
    state = _drawn(cast(context.given[SEED], np.uint64), stream)
    bits = apply("shr", _drawn(state, Iota(dims.product(shape))()), 64 - _FRACTION_BITS)
    return build.reshape(mul(cast(cast(bits, INT32), FLOAT32), 2.0**-_FRACTION_BITS), shape)


def _type(code: int, like: Node | None) -> DType:
    return element_type(code) if code else like.dtype if like else FLOAT32


@operator("RandomUniform", "RandomUniformLike")
def uniform(
    like: Node | None = None,
    *,
    shape: Ints = (),
    dtype: int = 0,
    low: float = 0,
    high: float = 1,
    seed: float = 0,
    context: Context,
) -> Node:
    y = _fractions(like.shape if like else shape, context)
    return cast(add(mul(y, high - low), low), _type(dtype, like))


@operator("RandomNormal", "RandomNormalLike")
def normal(
    like: Node | None = None,
    *,
    shape: Ints = (),
    dtype: int = 0,
    mean: float = 0,
    scale: float = 1,
    seed: float = 0,
    context: Context,
) -> Node:
    """By the transform of Box and Muller."""
    a, b = (_fractions(like.shape if like else shape, context) for _ in range(2))
    radius = apply("sqrt", mul(apply("log", build.sub(1, a)), -2))
    y = mul(radius, apply("cos", mul(b, math.tau)))
    return cast(add(mul(y, scale), mean), _type(dtype, like))


@operator("Bernoulli")
def bernoulli(chances: Node, *, dtype: int = 0, seed: float = 0, context: Context) -> Node:
    wins = apply("lt", _fractions(chances.shape, context), cast(chances, FLOAT32))
    return cast(wins, _type(dtype, chances))


@operator("Multinomial")
def multinomial(
    logits: Node, *, dtype: int = 6, sample_size: int = 1, seed: float = 0, context: Context
) -> Node:
    expect(logits.rank == 2, "it takes a row of classes for each sample", logits)
    batch, classes = logits.shape
    totals = unsqueeze(Cumulative("add", 1)(Softmax(1)(cast(logits, FLOAT32))), [1])
    picks = mul(
        _fractions((batch, sample_size, 1), context), build.narrow(totals, 2, classes - 1, 1)
    )
    passed = cast(apply("le", build.narrow(totals, 2, 0, classes - 1), picks), element_type(dtype))
    return squeeze(build.reduce("add", passed, [2]), [2])
