"""Linear models, and the steps that scikit-learn's converter puts around any model."""

from collections.abc import Sequence

import numpy as np

from netkiln.frontends.layers.arithmetic import lp_norm
from netkiln.frontends.onnx import scores
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.onnx.scores import ML
from netkiln.frontends.onnx.values import Value
from netkiln.ir import Node, dims
from netkiln.ir.types import FLOAT32, is_float
from netkiln.ops import Gather, build
from netkiln.ops.build import apply, cast
from netkiln.ops.shapes import expect


@operator("ArrayFeatureExtractor", domains=ML)
def array_feature_extractor(x: Node, indices: Node) -> Node:
    rows = build.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return Gather(build.axis_of(rows, -1))(rows, build.reshape(indices, (indices.type.size,)))


def _as_float(x: Node) -> Node:
    """Float64 stays, since rounding it first would lose its distance from a constant."""
    return x if x.dtype == np.float64 else cast(x, FLOAT32)


@operator("Binarizer", domains=ML)
def binarizer(x: Node, *, threshold: float = 0) -> Node:
    return cast(apply("lt", threshold, _as_float(x)), x.dtype)


@operator("Normalizer", domains=ML)
def normalizer(x: Node, *, norm: str = "MAX") -> Node:
    expect(norm in ("MAX", "L1", "L2"), f"there is no norm {norm!r}", x)
    x = cast(x, FLOAT32)
    size = build.reduce("max", x, [-1]) if norm == "MAX" else lp_norm(x, [-1], int(norm[1]))
    return build.where(apply("eq", size, 0), x, build.div(x, size))


@operator("Scaler", domains=ML)
def scaler(x: Node, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Node:
    return cast(build.mul(build.sub(_as_float(x), np.array(offset)), np.array(scale)), FLOAT32)


@operator("Imputer", domains=ML)
def imputer(
    x: Node,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Node:
    new = imputed_value_floats if is_float(x.dtype) else imputed_value_int64s
    old = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    expect(len(new) > 0, "it has no imputed values of its input's type", x)
    is_missing = apply("not", apply("eq", x, x)) if np.isnan(old) else apply("eq", x, old)
    return build.where(is_missing, np.array(new), x)


@operator("FeatureVectorizer", domains=ML)
def feature_vectorizer(*inputs: Node, inputdimensions: Sequence[int]) -> Node:
    """Each input is cut to its number of columns, or filled up with zeros."""
    pieces = []
    for x, count in zip(map(scores.as_rows, inputs), inputdimensions, strict=True):
        x = build.narrow(cast(x, FLOAT32), 1, 0, dims.minimum(x.shape[1], count))
        pieces.append(build.pad(x, (0, 0), (0, count - x.shape[1])))
    return build.concat(pieces, 1)


def _linear(
    x: Node, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Node:
    y = scores.products(x, scores.matrix(coefficients, count, "coefficients"))
    expect(len(intercepts) in (0, count), f"it has {len(intercepts)} intercepts", y)
    return build.add(y, np.array(intercepts)) if intercepts else y


@operator("LinearRegressor", domains=ML)
def linear_regressor(
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Node:
    return scores.transformed(_linear(x, coefficients, intercepts, targets), post_transform)


@operator("LinearClassifier", domains=ML)
def linear_classifier(
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    classes = len(classlabels_strings or classlabels_ints)
    y = _linear(x, coefficients, intercepts, len(intercepts) or classes)
    if classes == 2 and y.shape[1] == 1:
        choice, y = apply("lt", 0, y), scores.both_classes(y, post_transform == "NONE")
    else:
        choice = scores.best(y)
    label = scores.labelled(
        choice, dims.estimate(y.shape[1]), classlabels_ints, classlabels_strings
    )
    return [label, scores.transformed(y, post_transform)]


@operator("ZipMap", domains=ML)
def zip_map(
    x: Node, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Node:
    """Each map stays a row. `text.classifier` keeps the keys."""
    return scores.as_rows(x)
