"""What the classifiers and regressors of `ai.onnx.ml` share: rows in, scores and labels out."""

from collections.abc import Sequence

from netkiln.frontends.onnx.values import Text
from netkiln.ir import Node
from netkiln.ir.errors import ModelError, UnsupportedError
from netkiln.ir.types import FLOAT32, INT64
from netkiln.ops import ArgReduce, Gather, MatMul, Softmax, build
from netkiln.ops.build import apply
from netkiln.ops.shapes import expect

ML = ("ai.onnx.ml",)
#: SOFTMAX_ZERO leaves out the scores of up to this size.
_ZERO = 1e-7


def as_rows(x: Node) -> Node:
    expect(x.rank in (1, 2), "the input must be a row of features, or several", x)
    return build.reshape(x, (1, *x.shape)) if x.rank == 1 else x


def matrix(values: Sequence[float], rows: int, name: str) -> Node:
    if rows < 1 or not values or len(values) % rows:
        raise ModelError(f"its {len(values)} {name} do not make {rows} rows")
    return build.reshape(build.constant(values, FLOAT32), (rows, len(values) // rows))


def products(x: Node, vectors: Node) -> Node:
    """Of each row of `x` with each row of `vectors`."""
    return MatMul()(build.cast(as_rows(x), FLOAT32), build.transpose(vectors, (1, 0)))


def transformed(scores: Node, transform: str) -> Node:
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return apply("sigmoid", scores)
        case "SOFTMAX":
            return Softmax(1)(scores)
        case "SOFTMAX_ZERO":
            powers = apply("exp", build.sub(scores, build.reduce("max", scores, [1])))
            powers = build.where(apply("le", apply("abs", scores), _ZERO), 0, powers)
            return build.div(powers, build.reduce("add", powers, [1]))
    raise UnsupportedError(f"the post_transform {transform!r} is not supported")


def both_classes(score: Node, is_probability: bool) -> Node:
    """Two classes' scores from the second's."""
    is_first = build.constant([True, False])
    return build.where(
        is_first, build.sub(1, score) if is_probability else apply("neg", score), score
    )


def best(scores: Node) -> Node:
    return ArgReduce("max", 1)(scores)


def labelled(
    choice: Node, classes: int, integers: Sequence[int], words: Sequence[str]
) -> Node | Text:
    """The labels for a column of positions among the classes."""
    if len(words or integers) != classes:
        raise ModelError(f"it has {len(words or integers)} labels for {classes} classes")
    choice = build.reshape(build.cast(choice, INT64), choice.shape[:1])
    if words:
        return Text(choice, tuple(words))
    is_plain = tuple(integers) == tuple(range(classes))
    return choice if is_plain else Gather(0)(build.constant(integers, INT64), choice)
