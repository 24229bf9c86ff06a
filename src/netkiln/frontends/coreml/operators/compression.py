"""Compressed weights. All expand, but blocks with scales, and large matrices."""

from collections.abc import Sequence
from math import prod

import numpy as np

from netkiln.frontends.coreml.files import unpack
from netkiln.frontends.coreml.operators.registry import Ints, operator
from netkiln.ir import Array, Node
from netkiln.ir.errors import ModelError
from netkiln.ir.types import is_float
from netkiln.ops import BlockDequantize
from netkiln.ops.build import constant
from netkiln.ops.quantized import LARGE_MATRIX, unscaled
from netkiln.passes.fold import folded


@operator
def constexpr_cast(source_val: Array, output_dtype: str) -> Node:
    return constant(source_val)


@operator
def constexpr_affine_dequantize(
    quantized_data: Array, zero_point: Array, scale: Array, axis: int
) -> Node:
    shape = [1] * quantized_data.ndim
    if shape:
        shape[axis] = -1
    scale, zero_point = np.broadcast_arrays(scale.reshape(shape), zero_point.reshape(shape))
    return constexpr_blockwise_shift_scale(quantized_data, scale, zero_point)


@operator
def constexpr_blockwise_shift_scale(data: Array, scale: Array, offset: Array | None = None) -> Node:
    """Filters with a scale each are plain floats, into which a batch norm can fold."""
    weights = _scaled(data, scale, offset)
    blocked = any(1 < m < n for m, n in zip(scale.shape, data.shape, strict=True))
    is_matrix = data.ndim == 2 and data.size >= LARGE_MATRIX
    return weights if blocked or is_matrix else folded(weights)


@operator
def constexpr_lut_to_dense(
    indices: Array, lut: Array, shape: Ints | None = None, vector_axis: int = 0
) -> Node:
    """Before iOS 18 the indices are packed bytes, and `shape` is given."""
    if shape is not None:
        bits = (len(lut) - 1).bit_length()
        indices = unpack(indices.astype(np.uint8), bits, prod(shape), "little").reshape(shape)
        lut = lut.reshape(*[1] * len(shape), -1, 1)
    is_matrix = indices.size >= LARGE_MATRIX and prod(indices.shape[2:]) == 1
    if is_matrix and lut.shape[-1] == 1 and is_float(lut.dtype):
        return unscaled(constant(indices), constant(lut[..., 0]))
    return constant(_looked_up(indices, lut, vector_axis))


@operator
def constexpr_sparse_to_dense(nonzero_data: Array, mask: Array, shape: Ints | None = None) -> Node:
    if shape is not None:
        mask = unpack(mask.astype(np.uint8), 1, prod(shape), "little").reshape(shape)
    return constant(_dense(nonzero_data, mask))


@operator
def constexpr_lut_to_sparse(
    indices_mask: Array, indices_nonzero_data: Array, lut: Array, vector_axis: int = 0
) -> list[Node]:
    weights = _looked_up(_dense(indices_nonzero_data, indices_mask), lut, vector_axis)
    mask = indices_mask.repeat(lut.shape[-1], vector_axis)
    return [constant(mask), constant(weights[mask != 0])]


@operator
def constexpr_sparse_blockwise_shift_scale(
    data_mask: Array, nonzero_data: Array, scale: Array, offset: Array | None = None
) -> list[Node]:
    weights = folded(_scaled(_dense(nonzero_data, data_mask), scale, offset)).op.evaluate()
    return [constant(data_mask), constant(weights[data_mask != 0])]


def _dense(kept: Array, mask: Array) -> Array:
    dense = np.zeros(mask.shape, kept.dtype)
    dense[mask != 0] = kept
    return dense


def _block_of(blocks: Sequence[int], shape: Ints) -> Ints:
    if any(size % count for count, size in zip(blocks, shape, strict=True)):
        raise ModelError(f"{list(blocks)} blocks do not divide weights of {list(shape)}")
    return tuple(size // count for count, size in zip(blocks, shape, strict=True))


def _scaled(codes: Array, scale: Array, offset: Array | None) -> Node:
    operands = map(constant, (codes, scale, 0 if offset is None else offset))
    return BlockDequantize(_block_of(scale.shape, codes.shape))(*operands)


def _looked_up(indices: Array, lut: Array, axis: int) -> Array:
    """`lut` is `[*blocks, entries, vector]`; each entry's vector is laid along `axis`."""
    *blocks, entries, length = lut.shape
    table = np.arange(prod(blocks)).reshape(blocks)
    for along, size in enumerate(_block_of(blocks, indices.shape)):
        table = table.repeat(size, along) if blocks[along] > 1 else table
    vectors = lut.reshape(-1, entries, length)[table, indices]
    shape = list(indices.shape)
    shape[axis] *= length
    return np.reshape(np.moveaxis(vectors, -1, axis % indices.ndim + 1), shape)
