"""ONNX Runtime's and GGUF's weights of a few bits, with a scale for each block."""

from dataclasses import replace
from math import prod

import numpy as np

from netkiln.frontends.layers import gguf
from netkiln.frontends.layers.arithmetic import narrowed
from netkiln.frontends.onnx.files import element_type
from netkiln.frontends.onnx.operators import products
from netkiln.frontends.onnx.operators.indexing import gather
from netkiln.frontends.onnx.operators.int8 import MICROSOFT
from netkiln.frontends.onnx.registry import operator
from netkiln.ir import Array, Expr, Node
from netkiln.ir.errors import UnsupportedError
from netkiln.ir.types import is_float, is_integer
from netkiln.ops import BlockDequantize, Constant, build
from netkiln.ops.quantized import LARGE_MATRIX, BitFields
from netkiln.ops.shapes import expect

#: The `accuracy_level` that lets a product round its activations to int8.
_INT8_ACCURACY = 4


def _stored(x: Node) -> Array:
    if not isinstance(x.op, Constant):
        raise UnsupportedError("its weights, scales and zero points must be constants")
    return x.op.value


def _weights(
    levels: Array,
    scales: Array,
    zeros: Array | None,
    fields: BitFields,
    block_size: int,
    int8_products: bool = False,
) -> Node:
    """Only uint8 holds several levels, or several zero points, in a byte."""
    is_packed, axis = levels.dtype == np.uint8, fields.axis
    if zeros is None:
        zeros = np.array(1 << fields.bits - 1 if is_packed else 0, np.uint8)
    elif zeros.dtype == np.uint8:
        zeros = replace(fields, count=scales.shape[axis]).unpack(zeros)
    block = tuple(block_size if i == axis else 1 for i in range(levels.ndim))
    op = BlockDequantize(block, fields if is_packed else None, int8_products)
    return narrowed(op(*map(build.constant, (levels, scales, zeros))), scales.dtype)


def _check(data: Node, bits: int, block_size: int) -> None:
    fits = is_integer(data.dtype) and bits in (2, 4, 8) and 0 < block_size <= 1 << 16
    expect(fits, f"cannot read blocks of {block_size} levels of {bits} bits", data)


@operator("MatMulNBits", domains=MICROSOFT)
def matmul_n_bits(
    a: Node,
    b: Node,
    scales: Node,
    zero_points: Node | None = None,
    g_idx: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
) -> Node:
    _check(b, bits, block_size)
    if g_idx:
        raise UnsupportedError("'g_idx' is not supported")
    data, factors = (_stored(x).reshape(N, -1).T for x in (b, scales))
    zeros = _stored(zero_points).reshape(N, -1).T if zero_points else None
    in_int8 = accuracy_level == _INT8_ACCURACY
    weights = _weights(data, factors, zeros, BitFields(bits, 0, K), block_size, in_int8)
    y = products.matmul(a, weights)
    return build.add(y, bias) if bias else y


@operator("GatherBlockQuantized", domains=MICROSOFT)
def gather_block_quantized(
    data: Node,
    indices: Node,
    scales: Node,
    zero_points: Node | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    _check(data, bits, block_size)
    axis = build.axis_of(data, quantize_axis)
    levels = _stored(data)
    fields = BitFields(bits, axis, levels.shape[axis] * 8 // bits)
    zeros = _stored(zero_points) if zero_points else None
    table = _weights(levels, _stored(scales), zeros, fields, block_size)
    return gather(table, indices, axis=gather_axis)


@operator("DequantizePacked")
def dequantize_packed(
    x: Node, *, format: str, shape: tuple[int, ...], output_dtype: int = 1
) -> Node:
    layouts = {f"gguf:{name}": layout for name, layout in gguf.LAYOUTS.items()}
    if (layout := layouts.get(format)) is None:
        known = ", ".join(gguf.LAYOUTS)
        raise UnsupportedError(f"it cannot decode {format!r}; quantise the model as one of {known}")
    dtype, size = element_type(output_dtype), layout.weights
    expect(is_float(dtype) and dtype.itemsize > 1, f"it cannot give {dtype.name}", x)
    fills_blocks = len(shape) > 0 and min(shape) >= 0 and shape[-1] % size == 0
    expect(fills_blocks, f"the rows of {list(shape)} must be whole blocks of {size} weights", x)
    count = prod(shape) // size
    fits = x.dtype == np.uint8 and x.rank == 1
    fits = fits and (isinstance(x.shape[0], Expr) or x.shape[0] == count * layout.nbytes)
    expect(fits, f"{list(shape)} in {format} takes a vector of {count * layout.nbytes} bytes", x)
    blocks = layout.decode(build.reshape(x, (count, layout.nbytes)))
    is_matrix = isinstance(x.op, Constant) and len(shape) == 2 and prod(shape) >= LARGE_MATRIX
    packed = gguf.packed_matrix(blocks, shape) if is_matrix else None
    return narrowed(packed or build.reshape(gguf.dequantized(blocks), shape), dtype)
