"""Attention in ONNX and in ONNX Runtime. Inside, tensors are `[batch, heads, tokens, features]`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from netkiln.frontends import static
from netkiln.frontends.context import Context
from netkiln.frontends.layers.rearranging import extend, stack, take, unsqueeze
from netkiln.frontends.onnx.operators import products
from netkiln.frontends.onnx.operators.int8 import MICROSOFT, matmul_integer_to_float
from netkiln.frontends.onnx.registry import Operator, operator
from netkiln.frontends.onnx.values import tensors
from netkiln.ir import Dim, Node, Shape, dims
from netkiln.ir.errors import ModelError, UnsupportedError
from netkiln.ir.types import BOOL, FLOAT32, INT64
from netkiln.ops import Attention, Gather, Iota, UpdateCache, build
from netkiln.ops.build import add, apply, cast, mul, narrow, positions, reshape, sub, where
from netkiln.ops.shapes import expect


def _refuse(**unsupported: object) -> None:
    for name, given in unsupported.items():
        if given:
            raise UnsupportedError(f"{name!r} is not supported")


def _heads(x: Node, count: int) -> Node:
    """A tensor of rank 4 has its heads apart already."""
    if x.rank == 4:
        return x
    expect(x.rank == 3 and count > 0, f"cannot form {count} heads", x)
    return build.move_axis(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 2, 1)


def _joined(x: Node) -> Node:
    batch, heads, tokens, features = x.shape
    return reshape(build.move_axis(x, 1, 2), (batch, tokens, heads * features))


def _parts(x: Node, widths: Sequence[Dim]) -> list[Node]:
    cuts = zip(accumulate(widths, initial=0), widths, strict=False)
    return [narrow(x, -1, *cut) for cut in cuts]


@operator("Attention")
def standard_attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    lengths: Node | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
) -> list[Node]:
    """`lengths` counts each sequence's keys, where `k` is a cache with room to spare."""
    queries, k, v = map(_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    earlier, k, v = _with_past(past_key, past_value, k, v)
    shape, zero = (*queries.shape[:3], k.shape[2]), build.like(0, q)
    keys, ends = positions(shape, 3), lengths and unsqueeze(lengths, [1, 2, 3])
    age = sub(add(positions(shape, 2), sub(ends, shape[2]) if ends else earlier), keys)
    ahead = 0 if is_causal else right_window_size
    kept = [apply("lt", keys, ends)] if ends else []
    kept += [apply("le", -ahead, age)] * (ahead >= 0)
    kept += [apply("le", age, left_window_size)] * (left_window_size >= 0)
    biases = [where(reduce(partial(apply, "and"), kept), zero, -np.inf)] if kept else []
    if mask:
        mask = where(mask, zero, -np.inf) if mask.dtype == BOOL else cast(mask, q.dtype)
        none = (0,) * mask.rank
        biases.append(build.pad(mask, none, (*none[1:], shape[3] - mask.shape[-1]), -np.inf))
    bias = [reduce(add, biases)] if biases else []
    op = Attention(scale, max(softcap, 0), zero_if_masked=True)
    stages = [replace(op, softcap=0).scores(queries, k), op.scores(queries, k)]
    stages += [op.scores(queries, k, *bias), op.probabilities(queries, k, *bias)]
    y = op(queries, k, v, *bias)
    return [y if q.rank == 4 else _joined(y), k, v, stages[qk_matmul_output_mode]]


def _with_past(
    past_key: Node | None, past_value: Node | None, k: Node, v: Node
) -> tuple[Dim, Node, Node]:
    """How many tokens came earlier, and all the keys and values."""
    if not (past_key and past_value):
        return 0, k, v
    return past_key.shape[2], build.concat([past_key, k], 2), build.concat([past_value, v], 2)


def _kept(mask: Node, shape: Shape) -> Node:
    """A mask holds a flag for each key, or each sequence's end and perhaps then its start."""
    if mask.rank in (2, 3):
        return unsqueeze(apply("lt", 0, mask), [1, 2][: 4 - mask.rank])
    batch, keys = shape[0], positions(shape, 3)
    expect(mask.rank == 1, "the mask must have a rank of 1, 2 or 3", mask)
    if mask.shape[0] != 2 * batch:
        return apply("lt", keys, reshape(cast(mask, INT64), (batch, 1, 1, 1)))
    ends, starts = (take(reshape(cast(mask, INT64), (2, batch, 1, 1, 1)), 0, i) for i in (0, 1))
    return apply("and", apply("le", starts, keys), apply("lt", keys, ends))


@operator("MultiHeadAttention", domains=MICROSOFT)
def multi_head_attention(
    q: Node,
    k: Node,
    v: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    past_sequence_length: Node | None = None,
    cache_indirection: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Node]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    q, k, v = (_heads(x, num_heads) for x in _biased(q, k, v, bias))
    earlier, k, v = _with_past(past_key, past_value, k, v)
    shape, masks = (*q.shape[:3], k.shape[2]), [attention_bias] if attention_bias else []
    if mask:
        masks.append(where(_kept(mask, shape), 0, build.constant(mask_filter_value, FLOAT32)))
    if unidirectional:
        # A single query sees every key, whether or not a cache holds them.
        last = add(positions(shape, 2), earlier + k.shape[2] * dims.maximum(2 - q.shape[2], 0))
        masks.append(apply("le", positions(shape, 3), last))
    return [_joined(Attention(scale or None)(q, k, v, *masks)), k, v]


def _biased(q: Node, k: Node, v: Node, bias: Node | None) -> list[Node]:
    """Keys and values that come with their heads apart have their bias in them."""
    if bias is None:
        return [q, k, v]
    shifts = _parts(bias, [q.shape[-1], q.shape[-1], bias.type.size - 2 * q.shape[-1]])
    return [x if x.rank == 4 else add(x, b) for x, b in zip((q, k, v), shifts, strict=True)]


@operator("Attention", domains=MICROSOFT)
def attention(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_sequence_length: Node | None = None,
    *,
    qkv_hidden_sizes: Sequence[Dim] = (),
    outputs: int,
    **attributes: Any,
) -> list[Node]:
    widths = qkv_hidden_sizes or [weights.shape[-1] // 3] * 3
    q, k, v = (products.matmul(x, part) for part in _parts(weights, widths))
    return _self_attention([q, k, v, bias, mask, attention_bias], past, outputs, attributes)


@operator("QAttention", domains=MICROSOFT)
def quantized_attention(
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero_point: Node | None = None,
    weight_zero_point: Node | None = None,
    past: Node | None = None,
    *,
    outputs: int,
    **attributes: Any,
) -> list[Node]:
    attributes.pop("qkv_hidden_sizes", None)
    y = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point)
    operands = [*_parts(y, [y.shape[-1] // 3] * 3), bias, mask, None]
    return _self_attention(operands, past, outputs, attributes)


def _self_attention(
    operands: Sequence[Node | None], past: Node | None, outputs: int, attributes: dict[str, Any]
) -> list[Node]:
    """One tensor caches both keys and values."""
    _refuse(
        **{name: attributes.pop(name, 0) for name in ("do_rotary", "past_present_share_buffer")}
    )
    cache = (past and take(past, 0, i) for i in (0, 1))
    y, k, v = tensors(Operator(multi_head_attention)([*operands, *cache], attributes))
    return [y, stack([k, v], 0)] if outputs > 1 else [y]


def _rotated(x: Node, places: Node, cosines: Node, sines: Node, interleaved: bool) -> Node:
    """`places` is `[batch, tokens]`. The features beyond twice the tables' width stay."""
    *lead, features = x.shape
    half = cosines.shape[-1]
    cos, sin = (unsqueeze(Gather(0)(table, places), [1]) for table in (cosines, sines))
    axis, pair = (-1, (half, 2)) if interleaved else (-2, (2, half))
    pairs = reshape(narrow(x, 3, 0, 2 * half), (*lead, *pair))
    a, b = take(pairs, axis, 0), take(pairs, axis, 1)
    rotated = stack([sub(mul(a, cos), mul(b, sin)), add(mul(a, sin), mul(b, cos))], axis)
    rest = narrow(x, 3, 2 * half, features - 2 * half)
    return build.concat([reshape(rotated, (*lead, 2 * half)), rest], 3)


@operator("RotaryEmbedding", domains=MICROSOFT)
def rotary_embedding(
    x: Node,
    places: Node,
    cosines: Node,
    sines: Node,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Node:
    """One number in `places` is that of the first token."""
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    width = 2 * cosines.shape[-1]
    (count,) = [num_heads] if num_heads else static.integers([x.shape[-1] // width])
    heads = _heads(x, count)
    if places.rank < 2:
        places = add(reshape(places, (1, 1)), Iota(heads.shape[2])())
    cos, sin = (narrow(t, -1, 0, (rotary_embedding_dim or width) // 2) for t in (cosines, sines))
    y = _rotated(heads, places, cos, sin, bool(interleaved))
    return y if x.rank == 4 else _joined(y)


@operator("GroupQueryAttention", domains=MICROSOFT)
def group_query_attention(
    q: Node,
    k: Node | None = None,
    v: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    lasts: Node | None = None,
    longest: Node | None = None,
    cosines: Node | None = None,
    sines: Node | None = None,
    position_ids: Node | None = None,
    attention_bias: Node | None = None,
    head_sink: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
    context: Context,
) -> list[Node]:
    """`lasts` is the place of each sequence's last token, cache included, and `longest` the most
    tokens that any has. A cache may have room to spare."""
    _refuse(position_ids=position_ids)
    if not (lasts and longest and ((cosines and sines) or not do_rotary)):
        raise ModelError("the lengths of its sequences, or its tables of angles, are missing")
    counts = (num_heads, kv_num_heads, kv_num_heads)
    if not (k and v):
        q, k, v = _parts(q, [q.shape[-1] // sum(counts) * count for count in counts])
    q, k, v = map(_heads, (q, k, v), counts)
    batch, _, tokens, _ = q.shape
    held = past_key.shape[2] if past_key else 0
    room = dims.maximum(context.measure(longest, held + tokens), held)
    starts = build.maximum(add(reshape(cast(lasts, INT64), (batch,)), 1 - tokens), 0)
    places = add(reshape(starts, (batch, 1)), Iota(tokens)())
    if do_rotary and cosines and sines:
        q, k = (_rotated(x, places, cosines, sines, bool(rotary_interleaved)) for x in (q, k))
    k, v = map(partial(_cached, starts, room), (past_key, past_value), (k, v))

    biases = [extend(attention_bias, 3, room)] if attention_bias else []
    age = sub(unsqueeze(places, [1, 3]), Iota(room)())
    seen = apply("le", 0, age)
    if local_window_size >= 0:
        seen = apply("and", seen, apply("lt", age, local_window_size))
    sinks = [reshape(head_sink, (num_heads, 1, 1))] if head_sink else []
    sinks = sinks or [build.like(0, q)] * (smooth_softmax > 0)
    op = Attention(scale or None, softcap, has_sinks=bool(sinks))
    return [_joined(op(q, k, v, *biases, seen, *sinks)), k, v]


def _cached(starts: Node, room: Dim, past: Node | None, new: Node) -> Node:
    return UpdateCache(room)(past or narrow(new, 2, 0, 0), new, starts)
