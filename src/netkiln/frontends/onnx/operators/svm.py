"""Support vector machines, as libsvm evaluates them."""

from collections.abc import Sequence

import numpy as np

from netkiln.frontends.layers.arithmetic import power
from netkiln.frontends.layers.control import loop
from netkiln.frontends.layers.rearranging import squeeze, unsqueeze
from netkiln.frontends.onnx import scores
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.onnx.scores import ML, matrix, products
from netkiln.frontends.onnx.values import Value
from netkiln.ir import Dim, Node
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32, INT32
from netkiln.ops import Gather, MatMul, build
from netkiln.ops.build import add, apply, cast, div, mul, reduce, sub, where

#: libsvm's constants: the least probability of a pair's class, and when its iteration stops.
_LEAST, _MAX_SWEEPS, _ERROR = 1e-7, 100, 0.005


def _decisions(
    x: Node, vectors: Node, weights: Node, kind: str, parameters: Sequence[float]
) -> Node:
    """For each row of `weights`, the weighted sum of the kernel of `x` with each vector."""
    gamma, offset, degree = parameters or (0, 0, 0)
    match kind:
        case "LINEAR":
            return products(x, MatMul()(weights, vectors))
        case "POLY":
            kernel = power(add(mul(products(x, vectors), gamma), offset), degree)
        case "SIGMOID":
            kernel = apply("tanh", add(mul(products(x, vectors), gamma), offset))
        case "RBF":
            x = cast(scores.as_rows(x), FLOAT32)
            x = build.reshape(x, (x.shape[0], vectors.shape[1], 1))
            gaps = sub(x, build.transpose(vectors, (1, 0)))
            kernel = apply("exp", mul(squeeze(reduce("add", mul(gaps, gaps), [1]), [1]), -gamma))
        case _:
            raise ModelError(f"there is no kernel_type {kind!r}")
    return products(kernel, weights)


@operator("SVMRegressor", domains=ML)
def svm_regressor(
    x: Node,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Node:
    weights = matrix(coefficients, 1, "coefficients")
    if n_supports:
        vectors = matrix(support_vectors, n_supports, "support_vectors")
        y = add(_decisions(x, vectors, weights, kernel_type, kernel_params), rho[0])
    else:
        y = add(products(x, weights), rho[0])
    if one_class:
        y = where(apply("lt", 0, y), build.like(1, y), -1)
    return scores.transformed(y, post_transform)


@operator("SVMClassifier", domains=ML)
def svm_classifier(
    x: Node,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> list[Value]:
    """Each pair of classes has a decision, which is a vote for the first if it is positive."""
    classes = len(classlabels_strings or classlabels_ints)
    if not any(vectors_per_class):
        tally = y = add(products(x, matrix(coefficients, classes, "coefficients")), rho[0])
    else:
        vectors = matrix(support_vectors, sum(vectors_per_class), "support_vectors")
        first, second = np.triu_indices(classes, 1)
        given = len(vectors_per_class), len(rho), len(coefficients)
        if given != (classes, len(first), (classes - 1) * vectors.shape[0]):
            raise ModelError(f"vectors_per_class, rho and coefficients must suit {classes} classes")
        # A vector has a coefficient against each class but its own.
        table = np.reshape(coefficients, (classes - 1, -1))
        owner = np.repeat(range(classes), vectors_per_class)
        weights = table[second - 1] * (owner == first[:, None])
        weights = build.constant(weights + table[first] * (owner == second[:, None]), FLOAT32)
        y = add(_decisions(x, vectors, weights, kernel_type, kernel_params), np.array(rho))
        wins = where(apply("lt", 0, y), build.constant(first, INT32), second)
        votes = cast(apply("eq", unsqueeze(wins, [2]), np.arange(classes)), INT32)
        tally = squeeze(reduce("add", votes, [1]), [1])
        if prob_a:
            y = _coupled(add(mul(y, np.array(prob_a)), np.array(prob_b)), classes)
        elif classes == 2:
            y = scores.both_classes(y, is_probability=False)
    label = scores.labelled(scores.best(tally), classes, classlabels_ints, classlabels_strings)
    return [label, scores.transformed(y, post_transform)]


def _coupled(odds: Node, classes: int) -> Node:
    """The classes' probabilities from each pair's log-odds against its first class.

    This is the second method of Wu, Lin and Weng (2004), which minimises `p'Qp`. It stops so early
    that only the same sweeps give the same result.
    """
    pairs, is_own = np.zeros((classes, classes), INT32), np.eye(classes, dtype=bool)
    pairs[np.triu_indices(classes, 1)] = range(classes * (classes - 1) // 2)
    odds = mul(Gather(1)(odds, build.constant(pairs + pairs.T)), 2 * np.tri(classes) - 1)
    beats = where(build.constant(is_own), 0, build.clip(apply("sigmoid", odds), _LEAST, 1 - _LEAST))
    diagonal = reduce("add", mul(beats, beats), [1])
    q = where(
        build.constant(is_own),
        diagonal,
        apply("neg", mul(beats, build.transpose(beats, (0, 2, 1)))),
    )

    def slopes(p: Node) -> Node:
        qp = build.transpose(reduce("add", mul(q, p), [2]), (0, 2, 1))
        return sub(reduce("add", mul(p, qp), [2]), qp)

    def step(number: Dim, states: list[Node]) -> list[Node]:
        (p,) = states
        is_due = apply("eq", build.positions(p.shape, 2), number)
        change = where(is_due, div(slopes(p), diagonal), 0)
        return [div(add(p, change), add(reduce("add", change, [2]), 1))]

    def sweep(_: Dim, states: list[Node]) -> list[Node]:
        p = states[1]
        is_off = apply("le", _ERROR / classes, reduce("max", apply("abs", slopes(p)), [2]))
        goes_on = build.reshape(reduce("max", is_off, [0]), ())
        return [goes_on, where(is_off, *loop(classes, [p], step), p)]

    start = build.broadcast(build.constant(1 / classes, FLOAT32), diagonal.shape)
    _, p = loop(_MAX_SWEEPS, [build.constant(True), start], sweep, conditional=True)
    return build.reshape(p, (odds.shape[0], classes))
