"""Encoders of categories, which may be numbers or words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from netkiln.frontends.context import Context
from netkiln.frontends.layers.rearranging import unsqueeze
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.onnx.scores import ML
from netkiln.frontends.onnx.values import Text, Value, constant
from netkiln.ir import Array, Node, conditions
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32, INT32, INT64, is_float
from netkiln.ops import Gather, build
from netkiln.ops.build import apply, cast, where


def _positions(x: Value, keys: Array) -> Node:
    """Where each element stands last in `keys`, or -1. NaN matches NaN."""
    if isinstance(x, Text) and keys.dtype == object:
        known = {word: i for i, word in enumerate(keys)}
        return Gather(0)(build.constant([*(known.get(w, -1) for w in x.words), -1], INT32), x.codes)
    if not isinstance(x, Node) or x.dtype != keys.dtype or not keys.size:
        raise ModelError("it needs keys, of the same type as its input")
    ordered, from_end = np.unique(keys[::-1], return_index=True)
    table, places = build.constant(ordered), build.constant(len(keys) - 1 - from_end, INT32)
    at = build.constant(0, INT32)
    for bit in reversed(range(max(len(ordered) - 1, 1).bit_length())):
        further = build.minimum(build.add(at, 1 << bit), len(ordered) - 1)
        at = where(apply("le", Gather(0)(table, further), x), further, at)
    found = where(apply("eq", Gather(0)(table, at), x), Gather(0)(places, at), -1)
    if np.isnan(ordered[-1]):
        return where(apply("eq", x, x), found, len(keys) - 1 - from_end[-1])
    return found


def _encoded(x: Value, keys: Array, values: Array, default: Any) -> Value:
    if keys.shape != values.shape:
        raise ModelError(f"it has {keys.size} keys, but {values.size} values")
    table = constant(np.append(values, np.array(default, values.dtype)))
    if isinstance(table, Text):
        return Text(Gather(0)(table.codes, _positions(x, keys)), table.words)
    return Gather(0)(table, _positions(x, keys))


def _given(
    name: str,
    integers: Sequence[int],
    floats: Sequence[float],
    words: Sequence[str],
    tensor: Array | None = None,
) -> Array:
    lists = (np.array(integers, INT64), np.array(floats, FLOAT32), np.array(words, object), tensor)
    if len(given := [x for x in lists if x is not None and x.size]) != 1:
        raise ModelError(f"exactly one of its attributes {name}_* must be set")
    return given[0].ravel()


@operator("LabelEncoder", domains=ML, any_values=True)
def label_encoder(
    x: Value,
    *,
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Array | None = None,
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Array | None = None,
    classes_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_float: float = -0.0,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> Value:
    if classes_strings:  # The first opset.
        return category_mapper(
            x,
            cats_int64s=range(len(classes_strings)),
            cats_strings=classes_strings,
            default_int64=default_int64,
            default_string=default_string,
        )
    keys = _given("keys", keys_int64s, keys_floats, keys_strings, keys_tensor)
    values = _given("values", values_int64s, values_floats, values_strings, values_tensor)
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _encoded(x, keys, values, default if default_tensor is None else default_tensor.item())


@operator("CategoryMapper", domains=ML, any_values=True)
def category_mapper(
    x: Value,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    numbers, words = np.array(cats_int64s, INT64), np.array(cats_strings, object)
    if isinstance(x, Text):
        return _encoded(x, words, numbers, default_int64)
    return _encoded(x, numbers, words, default_string)


@operator("OneHotEncoder", domains=ML, any_values=True)
def one_hot_encoder(
    x: Value,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    zeros: int = 1,
    context: Context,
) -> Node:
    categories = _given("cats", cats_int64s, (), cats_strings)
    at = _positions(cast(x, INT64) if isinstance(x, Node) else x, categories)
    if isinstance(x, Node) and is_float(x.dtype):  # The cast makes 0 of NaN.
        at = where(apply("eq", x, x), at, -1)
    if not zeros:
        is_unknown = build.reduce("max", apply("lt", at, 0), range(at.rank))
        reason = "an input holds a category that the encoder does not know"
        context.require(conditions.equal(context.measure(is_unknown, 1), 0, reason))
    return cast(apply("eq", unsqueeze(at, [-1]), np.arange(len(categories))), FLOAT32)
