"""Tree ensembles: `TreeEnsemble`, and the classifier and regressor that it replaced."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from netkiln.frontends.layers import trees
from netkiln.frontends.layers.arithmetic import narrowed
from netkiln.frontends.layers.trees import Splits, Votes
from netkiln.frontends.onnx import scores
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.onnx.scores import ML
from netkiln.frontends.onnx.values import Value
from netkiln.ir import Array, Node
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32, INT64
from netkiln.ops import build
from netkiln.ops.reductions import Combine

#: Both in the order in which `TreeEnsemble` numbers them.
_AGGREGATES: dict[str, Combine] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_LEAF = -1
_MODES = {"LEAF": _LEAF} | {f"BRANCH_{test}": i for i, test in enumerate(trees.TESTS[:-1])}


def _columns(prefix: str, *lists: Any) -> list[Array]:
    if len({len(values) for values in lists}) > 1:
        raise ModelError(f"its attributes {prefix}_* differ in length")
    return [
        np.ravel(x) if isinstance(x, np.ndarray) else np.array(x or np.zeros(0, INT64))
        for x in lists
    ]


def _either(values: Sequence[float], tensor: Array | None) -> Array:
    return np.array(values, FLOAT32) if tensor is None or not tensor.size else tensor


def _aggregated(
    x: Node, roots: Array, splits: Splits, votes: Votes, targets: int, aggregate: str
) -> Node:
    if aggregate not in _AGGREGATES:
        raise ModelError(f"there is no aggregate_function {aggregate!r}")
    y = trees.ensemble(scores.as_rows(x), roots, splits, votes, targets, _AGGREGATES[aggregate])
    return build.div(y, len(roots)) if aggregate == "AVERAGE" else y


@operator("TreeEnsemble", domains=ML)
def tree_ensemble(
    x: Node,
    *,
    tree_roots: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    n_targets: int = 1,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Node:
    features, tests, values, missing, *links = _columns(
        "nodes",
        *(nodes_featureids, nodes_modes, nodes_splits),
        nodes_missing_value_tracks_true or (0,) * len(nodes_featureids),
        *(nodes_truenodeids, nodes_falsenodeids, nodes_trueleafs, nodes_falseleafs),
    )
    targets, weights = _columns("leaf", leaf_targetids, leaf_weights)
    children, is_leaf = np.column_stack(links[:2]), np.column_stack(links[2:]) != 0
    inside = (children >= 0) & (children < np.where(is_leaf, len(weights), len(tests)))
    if not (inside.all() and all(0 <= root < len(tests) for root in tree_roots)):
        raise ModelError("a tree leads to a node that does not exist")
    if not np.isin(tests, range(len(trees.TESTS))).all():
        raise ModelError("nodes_modes has a mode that does not exist")
    members = np.zeros(0) if membership_values is None else np.ravel(membership_values)
    sets = np.split(members, np.flatnonzero(np.isnan(members[:-1])) + 1) if members.size else []
    if len(sets) != len(owners := np.flatnonzero(tests == trees.MEMBER).tolist()):
        raise ModelError(f"membership_values has {len(sets)} sets for {len(owners)} nodes")
    children = children + is_leaf * len(tests)
    splits = Splits(
        features, tests, values, missing != 0, children, dict(zip(owners, sets, strict=True))
    )
    votes = Votes(
        np.arange(len(weights)), targets, weights.astype(np.result_type(weights, FLOAT32))
    )
    aggregate = dict(enumerate(_AGGREGATES)).get(aggregate_function, str(aggregate_function))
    transform = dict(enumerate(_TRANSFORMS)).get(post_transform, str(post_transform))
    y = _aggregated(x, np.array(tree_roots, INT64), splits, votes, n_targets, aggregate)
    return narrowed(scores.transformed(y, transform), x.dtype)


def _numbered(
    x: Node,
    ballots: list[Array],
    targets: int,
    aggregate: str,
    *,
    nodes_treeids: Sequence[int],
    nodes_nodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Sequence[str],
    nodes_truenodeids: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Sequence[float] = (),
    nodes_hitrates_as_tensor: Array | None = None,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
) -> Node:
    """The scores of the older operators, which know a node by its tree's number and its own.
    `ballots` are each vote's tree, node, target and weight."""
    if unknown := set(nodes_modes) - _MODES.keys():
        raise ModelError(f"there is no mode {min(unknown)!r}")
    tree, own, features, tests, values, missing, *links = _columns(
        "nodes",
        *(nodes_treeids, nodes_nodeids, nodes_featureids, [*map(_MODES.get, nodes_modes)]),
        _either(nodes_values, nodes_values_as_tensor),
        nodes_missing_value_tracks_true or (0,) * len(nodes_treeids),
        *(nodes_truenodeids, nodes_falsenodeids),
    )
    is_split, count = tests != _LEAF, np.count_nonzero(tests != _LEAF)
    numbers = np.where(is_split, np.cumsum(is_split), count + np.cumsum(~is_split)) - 1
    names, first = np.unique((tree << 32) + own, return_index=True)
    if len(names) < len(tree) or not len(tree):
        raise ModelError("it needs nodes, each with a number of its own in its tree")

    def find(tree: Array, own: Array) -> Array:
        wanted = (tree << 32) + own
        at = np.minimum(np.searchsorted(names, wanted), len(names) - 1)
        for i in np.flatnonzero(names[at] != wanted)[:1]:
            raise ModelError(f"tree {tree[i]} has no node {own[i]}")
        return np.asarray(numbers[first[at]])

    children = np.column_stack([find(tree[is_split], link[is_split]) for link in links])
    splits = Splits(
        features[is_split], tests[is_split], values[is_split], missing[is_split] != 0, children, {}
    )
    leaves = find(*ballots[:2]) - count
    votes = Votes(*(column[leaves >= 0] for column in (leaves, *ballots[2:])))
    roots = numbers[np.unique(tree, return_index=True)[1]]
    y = _aggregated(x, roots, splits, votes, targets, aggregate)
    if not (base := np.ravel(_either(base_values, base_values_as_tensor))).size:
        return y
    if len(base) not in (1, targets):
        raise ModelError(f"it has {len(base)} base_values for {targets} targets")
    return build.add(y, base)


@operator("TreeEnsembleRegressor", domains=ML)
def tree_ensemble_regressor(
    x: Node,
    *,
    target_treeids: Sequence[int],
    target_nodeids: Sequence[int],
    target_ids: Sequence[int],
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Array | None = None,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Any,
) -> Node:
    """With one target a leaf has one vote, as in ONNX Runtime. skl2onnx repeats it in the trees
    that give a classifier's `decision_leaf`."""
    weights = _either(target_weights, target_weights_as_tensor)
    ballots = _columns("target", target_treeids, target_nodeids, target_ids, weights)
    if n_targets == 1:
        firsts = np.unique((ballots[0] << 32) + ballots[1], return_index=True)[1]
        ballots = [column[firsts] for column in ballots]
    y = _numbered(x, ballots, n_targets, aggregate_function, **nodes)
    return build.cast(scores.transformed(y, post_transform), FLOAT32)


@operator("TreeEnsembleClassifier", domains=ML)
def tree_ensemble_classifier(
    x: Node,
    *,
    class_treeids: Sequence[int],
    class_nodeids: Sequence[int],
    class_ids: Sequence[int],
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **nodes: Any,
) -> list[Value]:
    """With two classes, converters give the second's score alone, under the first's number. It is
    a probability if no weight is negative and no transform follows."""
    weights = _either(class_weights, class_weights_as_tensor)
    ballots = _columns("class", class_treeids, class_nodeids, class_ids, weights)
    classes = len(classlabels_strings or classlabels_int64s)
    bases = _either(nodes.get("base_values", ()), nodes.get("base_values_as_tensor")).size
    is_lone = classes == 2 and not ballots[2].any() and bases < 2
    y = _numbered(x, ballots, 1 if is_lone else classes, "SUM", **nodes)
    if is_lone:
        y = scores.both_classes(y, post_transform == "NONE" and bool((weights >= 0).all()))
    label = scores.labelled(scores.best(y), classes, classlabels_int64s, classlabels_strings)
    return [label, build.cast(scores.transformed(y, post_transform), FLOAT32)]
