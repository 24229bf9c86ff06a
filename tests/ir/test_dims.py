"""Random expressions, against the same arithmetic on Python's integers."""

import operator
import random
from itertools import pairwise

import pytest

from netkiln.ir import dims

A, B = dims.size("a"), dims.size("b")
STEPS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
]
DIVISIONS = [
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (dims.ceil_div, lambda a, b: -(-a // b)),
]
POINTS = [{"a": a, "b": b} for a in (1, 2, 3, 7, 24) for b in (1, 2, 5, 12, 1001)]


def draw(rng, depth):
    """An expression, with its value at each of `POINTS`."""
    if depth == 0:
        leaf = rng.choice(["a", "b", rng.randint(-4, 9)])
        dim = dims.size(leaf) if isinstance(leaf, str) else leaf
        return dim, [point.get(leaf, leaf) for point in POINTS]
    (left, lefts), (right, rights) = (draw(rng, rng.randrange(depth)) for _ in range(2))
    symbolic, plain = rng.choice(STEPS + DIVISIONS * 2 * dims.at_most(1, right))
    return symbolic(left, right), list(map(plain, lefts, rights))


@pytest.fixture(scope="module")
def expressions():
    return [draw(random.Random(seed), 4) for seed in range(600)]


def test_simplification_keeps_the_value(expressions):
    for dim, values in expressions:
        assert [dims.substitute(dim, point) for point in POINTS] == values, dim


def test_bounds_hold_every_value(expressions):
    for dim, values in expressions:
        low, high = dims.bounds(dim)
        assert low <= min(values) <= max(values) <= high, dim


def test_what_is_proved_is_true(expressions):
    pairs = pairwise(expressions)
    proved = [(x, y) for x, y in pairs if dims.at_most(x[0], y[0])]
    assert len(proved) > 50
    for (small, smalls), (large, larges) in proved:
        assert all(map(operator.le, smalls, larges)), (small, large)


def test_equal_polynomials_are_equal():
    assert (A + B) * (A - B) == A * A - B * B
    assert (6 * A * B) // (2 * A) == 3 * B
    assert A // 2 // 3 == A // 6
    assert (4 * A + 3) % 4 == 3
    assert (3 * A + 11) // 3 == A + 3
    assert isinstance(A + 1 - A, int)


def test_minima_and_maxima_are_ordered():
    assert dims.at_most(dims.minimum(A, 512), A)
    assert dims.at_most(A, dims.maximum(A, B))
    assert not dims.at_most(A, B)


def test_a_proof_of_too_many_cases_is_given_up():
    total = dims.total(dims.minimum(dims.size(f"a{i}"), dims.size(f"b{i}")) for i in range(30))
    assert not dims.at_most(total, 1000)
