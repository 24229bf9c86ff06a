"""ONNX Runtime's weights of a few bits, with a scale for each block."""

import numpy as np

from netkiln.frontends.onnx.operators import products
from netkiln.frontends.onnx.operators.indexing import gather
from netkiln.frontends.onnx.operators.int8 import MICROSOFT
from netkiln.frontends.onnx.registry import operator
from netkiln.ir import Array, Node
from netkiln.ir.errors import UnsupportedError
from netkiln.ir.types import is_integer
from netkiln.ops import BlockDequantize, Constant, build
from netkiln.ops.shapes import expect


def _stored(x: Node) -> Array:
    if not isinstance(x.op, Constant):
        raise UnsupportedError("its weights, scales and zero points must be constants")
    return x.op.value


def _unpacked(data: Array, bits: int, axis: int, count: int | None = None) -> Array:
    """The first `count` levels on `axis`. A byte holds several of them, lowest bits first."""
    data = data.swapaxes(axis, -1)
    if data.dtype == np.uint8:
        levels = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
        data = levels.reshape(*data.shape[:-1], -1)
    return data[..., :count].swapaxes(axis, -1)


def _weights(
    levels: Array, scales: Array, zeros: Array | None, bits: int, block: int, axis: int
) -> Node:
    middle = np.uint8(1 << bits - 1 if levels.dtype == np.uint8 else 0)
    zero = middle if zeros is None else _unpacked(zeros, bits, axis, scales.shape[axis])
    op = BlockDequantize(tuple(block if i == axis else 1 for i in range(levels.ndim)))
    return build.cast(op(*map(build.constant, (levels, scales, zero))), scales.dtype)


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
    """`accuracy_level` allows rounding `a`, and does not ask for it."""
    _check(b, bits, block_size)
    if g_idx:
        raise UnsupportedError("'g_idx' is not supported")
    data, factors = (_stored(x).reshape(N, -1).T for x in (b, scales))
    zeros = _stored(zero_points).reshape(N, -1).T if zero_points else None
    weights = _weights(_unpacked(data, bits, 0, K), factors, zeros, bits, block_size, axis=0)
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
    levels = _unpacked(_stored(data), bits, axis)
    zeros = _stored(zero_points) if zero_points else None
    table = _weights(levels, _stored(scales), zeros, bits, block_size, axis)
    return gather(table, indices, axis=gather_axis)
