"""Decision trees with any kind of test, as `ops.TreeEnsemble`, which has one: `key > threshold`.

A float's key is an integer of its width that sorts as the floats do. NaN gets the least key or the
greatest, so a feature whose missing values go now one way and now the other makes two columns. A
test for a set of values becomes a binary search.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln.ir import Array, DType, Node, dims
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32, INT32
from netkiln.ops import Bits, Gather, TreeEnsemble, build
from netkiln.ops.build import apply
from netkiln.ops.elementwise import FUNCTIONS
from netkiln.ops.reductions import Combine, identity
from netkiln.ops.shapes import expect
from netkiln.ops.trees import heights

#: The tests, in the order in which ONNX numbers them.
TESTS = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(TESTS))
_MAX_DEPTH = 10_000


@dataclass(frozen=True)
class Splits:
    """One entry a split. `children` has the node for a test that holds, then that for one that
    fails. Nodes are numbered splits first, then leaves. `sets` belong to the `MEMBER` tests."""

    features: Array
    tests: Array
    values: Array
    missing_passes: Array
    children: Array
    sets: Mapping[int, Array]


@dataclass(frozen=True)
class Votes:
    """One entry a vote: a leaf, counted from 0, gives a weight to a target."""

    leaves: Array
    targets: Array
    weights: Array


def ensemble(
    x: Node, roots: Array, splits: Splits, votes: Votes, targets: int, combine: Combine
) -> Node:
    """`[rows, targets]`, in the type of the weights. A target that gets no vote is 0."""
    x = build.cast(x, np.float64 if x.dtype == np.float64 else FLOAT32)
    most = dims.bounds(x.shape[1])[1]
    known = ((splits.features >= 0) & (splits.features < most)).all()
    expect(bool(known), "a tree tests a feature that the input lacks", x)
    if not (roots.size and targets > 0 and np.isin(votes.targets, range(targets)).all()):
        raise ModelError(f"it needs trees, whose leaves vote for its {targets} targets")
    count, ends = len(splits.tests), (roots, splits.children, votes.leaves + len(splits.tests))
    leaves = max(int(nodes.max(initial=0)) for nodes in ends) + 2 - count  # The last has no votes.
    table = _table(splits, x.dtype)
    added = len(table) - count
    children = np.where(table[:, 3:] >= count, table[:, 3:] + added, table[:, 3:])
    children = np.where(children < 0, count + ~children, children)
    if (height := heights(children, _MAX_DEPTH)) is None:
        raise ModelError(f"a tree has a cycle, or is over {_MAX_DEPTH:,} deep")
    roots = np.where(roots >= count, roots + added, roots)
    depth = int(height[np.minimum(roots, len(table))].max())
    groups = _groups(roots, children, height, votes, leaves, targets)
    values = np.full((leaves, targets // len(groups)), identity(combine, votes.weights.dtype))
    function: Any = FUNCTIONS[combine].numpy
    function.at(values, (votes.leaves, votes.targets % values.shape[1]), votes.weights)
    used, columns = np.unique(2 * table[:, 0] + table[:, 1], return_inverse=True)
    keys = _keys(Gather(1)(x, build.constant(used // 2, INT32)), used % 2 == 1)
    y = TreeEnsemble(combine, depth)(
        keys,
        build.constant(groups, INT32),
        build.constant(columns, INT32),
        build.constant(table[:, 2], keys.dtype),
        build.constant(children, INT32),
        build.constant(values),
    )
    y = build.reshape(y, (x.shape[0], targets))
    return y if combine == "add" else build.where(apply("eq", y, identity(combine, y.dtype)), 0, y)


def _keys(x: Node, missing_is_high: Array) -> Node:
    bits = Bits(np.dtype(f"i{x.dtype.itemsize}"))(x)
    low, high = bits.range.low, bits.range.high
    keys = build.where(apply("lt", bits, 0), apply("xor", bits, high), bits)
    return build.where(apply("eq", x, x), keys, np.where(missing_is_high, high, low))


def _last_key(values: Array, dtype: DType, inclusive: Array | bool) -> Array:
    """The greatest key of a `dtype` that is under each value, or that equals it if `inclusive`."""
    with np.errstate(over="ignore"):
        near = values.astype(dtype)
    bits = np.where(near == 0, np.where(inclusive, 0.0, -0.0), near).astype(dtype)
    bits = bits.view(f"i{dtype.itemsize}")
    keys = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits).astype(np.int64)
    keys = np.where(near == 0, np.where(values > 0, 0, np.where(values < 0, -1, keys)), keys)
    return np.asarray(keys - np.where(inclusive, near > values, near >= values))


def _table(splits: Splits, dtype: DType) -> Array:
    """A row a split: its feature, whether NaN is high, its threshold, and its children for a low
    key and a high one. The rows that sets add come last, and are children `~0`, `~1` and so on."""
    tests, limits = splits.tests, np.iinfo(f"i{dtype.itemsize}")
    is_above = (tests == GT) | (tests == GTE)
    thresholds = _last_key(splits.values, dtype, (tests == LEQ) | (tests == GT))
    never = np.where(is_above, limits.max - 1, limits.min)
    table = np.column_stack(
        [
            splits.features,
            is_above == splits.missing_passes,
            np.where(np.isnan(splits.values), never, thresholds),
            np.where(is_above[:, None], splits.children[:, ::-1], splits.children),
        ]
    )
    added: list[Sequence[int]] = []

    def search(feature: int, bounds: list[int], ends: list[int]) -> Sequence[int]:
        """The row that leads the keys up to `bounds[i]` to `ends[i]`, and the rest to the last."""
        half, sides = len(bounds) // 2, []
        for some, reached in (
            (bounds[:half], ends[: half + 1]),
            (bounds[half + 1 :], ends[half + 1 :]),
        ):
            if some:
                added.append(search(feature, some, reached))
            sides.append(-len(added) if some else reached[0])
        return (feature, 0, bounds[half], *sides)

    for split, (members, has_missing, inside, outside) in _sets(splits).items():
        members = np.unique(members[~np.isnan(members)])
        edges = _last_key(np.repeat(members, 2), dtype, np.tile([False, True], len(members)))
        bounds, ends = edges.tolist(), [outside, *[inside, outside] * len(members)]
        if has_missing or not bounds:
            bounds, ends = [limits.min, *bounds], [inside if has_missing else outside, *ends]
        table[split] = search(splits.features[split], bounds, ends)
    if not len(table):  # Every tree is a lone leaf. Nothing leads to this split.
        added.append((0, 0, 0, 0, 0))
    return np.concatenate([table, np.array(added, np.int64).reshape(-1, 5)])


def _sets(splits: Splits) -> dict[int, tuple[Array, bool, int, int]]:
    """Each test for a set: the members, whether NaN counts as one, and the nodes for members and
    for others. LightGBM's converter writes a set as a chain of equalities, which this joins."""
    tests, children = splits.tests, splits.children
    parents = np.bincount(children.ravel(), minlength=len(tests))
    follows: dict[int, int] = {}
    for split in np.flatnonzero(tests == EQ).tolist():
        inside, other = children[split].tolist()
        if other < len(tests) and tests[other] == EQ and parents[other] == 1:
            same = (splits.features[other], children[other, 0]) == (splits.features[split], inside)
            follows |= {split: other} if same else {}
    found = {}
    for split in sorted({*np.flatnonzero(tests >= EQ).tolist()}.difference(follows.values())):
        chain = [split]
        while chain[-1] in follows:
            chain.append(follows[chain[-1]])
        members, (inside, outside) = splits.values[chain], children[chain[-1]].tolist()
        if tests[split] == NEQ:
            found[split] = (members, False, outside, inside)
        else:
            has_missing = bool(splits.missing_passes[chain].any())
            found[split] = (splits.sets.get(split, members), has_missing, inside, outside)
    return found


def _groups(
    roots: Array, children: Array, height: Array, votes: Votes, leaves: int, targets: int
) -> Array:
    """The roots for each target, if each tree votes for one, as in boosting; else all as one group.
    Short groups are filled up with the last leaf."""
    if targets == 1:
        return roots[None]
    count = len(children)
    least, most = np.full(count + leaves, targets), np.full(count + leaves, 0)
    np.minimum.at(least, count + votes.leaves, votes.targets)
    np.maximum.at(most, count + votes.leaves, votes.targets)
    order = np.argsort(height[:-1], kind="stable")
    for level in np.split(order, np.flatnonzero(np.diff(height[order])) + 1):
        least[level], most[level] = least[children[level]].min(1), most[children[level]].max(1)
    if (least[roots] < most[roots]).any():
        return roots[None]
    groups = np.full((targets, np.bincount(most[roots]).max()), count + leaves - 1)
    for target, group in enumerate(groups):
        own = roots[most[roots] == target]
        group[: len(own)] = own
    return groups
