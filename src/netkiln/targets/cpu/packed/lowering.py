"""Which products and look-ups keep their weights packed."""

from dataclasses import replace
from functools import cache
from math import gcd

from netkiln.ir import Graph, Node, Shared, TensorType, base_of, dims, rewrite
from netkiln.ir.types import FLOAT32
from netkiln.ops import BlockDequantize, Constant, Conv, Gather, MatMul, build
from netkiln.ops.quantized import INT8_RUN, allows_int8
from netkiln.targets.cpu.gemm.problem import Problem, padded_input
from netkiln.targets.cpu.kernels import pruning
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.packed.int8_rows import Int8Rows
from netkiln.targets.cpu.packed.lookup import PackedLookup
from netkiln.targets.cpu.packed.matrix import Matrix
from netkiln.targets.cpu.packed.product import FEW_ROWS, PackedProduct

#: Wider vectors fill the registers with two strips.
_NARROW_LANES = 4
#: A convolution goes tap by tap, in passes of at least this many channels.
_TAP_UNIT = 32


def lower(graph: Graph, machine: Machine) -> Graph:
    strips = 4 if machine.lanes <= _NARROW_LANES else 2

    @cache
    def matrix_of(w: Node) -> Matrix | None:
        found = Matrix.of(w)
        return None if found and _has_better_kernel(found, machine) else found

    weights = (x.inputs[1] for x in graph.nodes if _is_product(x))
    multiplied = {_address(w) for w in weights if matrix_of(w)}

    def product(node: Node, shared: Shared) -> Node | None:
        if not _is_product(node) or not (matrix := matrix_of(node.inputs[1])):
            return None
        if isinstance(node.op, Conv) and matrix.halves is not None:
            return None  # For those, see `convolution`.
        x, (packing, stored) = node.inputs[0], matrix.packed(strips, machine.lanes)
        problem = Problem((), node.shape[:-1], matrix.depth, node.shape[-1])
        if not allows_int8(node) or (run := gcd(packing.block, INT8_RUN)) < INT8_RUN // 2:
            return PackedProduct(node.type, problem, packing)(x, *stored)
        rounding = Int8Rows.of(x, run, packing.bits)
        return PackedProduct(node.type, problem, packing, rounding)(x, *stored, rounding(x))

    def lookup(node: Node, shared: Shared) -> Node | None:
        """A table that a product reads too is stored once, in the product's way."""
        if node.op != Gather(0) or len(node.inputs) != 2 or node.inputs[0].rank != 2:
            return None
        table, picks = node.inputs
        is_tied = _address(table) in multiplied
        is_wanted = is_tied or isinstance(base_of(table).op, BlockDequantize)
        if not is_wanted or not (matrix := Matrix.of(table, transposed=True)):
            return None
        packing, stored = matrix.packed(*((strips, machine.lanes) if is_tied else (1, 1)))
        op = PackedLookup(TensorType(FLOAT32, node.shape), packing, len(matrix.levels))
        return build.cast(op(picks, *stored), node.dtype)

    def convolution(node: Node, shared: Shared) -> Node | None:
        if not _waits_for_weights(node, machine):
            return None
        w, problem = node.inputs[1].op.evaluate(), Problem.of(node)
        matrix = Matrix.of(build.constant(w.reshape(-1, w.shape[-1])))
        if not matrix or _has_better_kernel(matrix, machine):
            return None
        packing, stored = replace(matrix, block=(1, w.shape[-2])).packed(strips, machine.lanes)
        return PackedProduct(node.type, problem, packing)(padded_input(node), *stored)

    return rewrite(graph, [product, lookup, convolution])


def precision(graph: Graph, usual: str) -> str:
    """The report's word for how a lowered graph multiplies, such as `int8` or `bf16+int8`."""
    rounds = any(isinstance(x.op, Int8Rows) for part in graph.nested() for x in part.nodes)
    return f"{usual}+int8".removeprefix("f32+") if rounds else usual


def _is_product(node: Node) -> bool:
    """A matrix product, or a convolution that is one."""
    if isinstance(node.op, Conv):
        window = node.op.window
        if node.op.groups > 1 or window.is_padded or {*window.size, *window.strides} != {1}:
            return False
    return isinstance(node.op, Conv | MatMul) and node.dtype == FLOAT32 and node.type.size != 0


def _waits_for_weights(node: Node, machine: Machine) -> bool:
    """Whether `node` is a convolution that reads each weight from memory for only a few pixels.

    With more, unpacking costs more than it saves, and other kernels skip zeros or multiply less.
    """
    if not isinstance(node.op, Conv) or node.op.groups > 1 or node.dtype != FLOAT32:
        return False
    (x, w), window = node.inputs, node.op.window
    if machine.holds_weights or not isinstance(w.op, Constant) or x.shape[-1] % _TAP_UNIT != 0:
        return False
    # Where a tap sees nothing but padding, the kernel that skips zeros never reads its weights.
    pads = zip(window.before + window.after, x.shape[1:-1] * 2, strict=True)
    has_few = node.type.size != 0 and dims.at_most(dims.product(node.shape[:-1]), FEW_ROWS)
    return has_few and all(dims.at_most(pad + 1, count) for pad, count in pads)


def _address(w: Node) -> int | None:
    """Where the levels or floats lie, which is the same for all views of them."""
    stored = base_of(w)
    op = (stored.inputs[0] if isinstance(stored.op, BlockDequantize) else stored).op
    return int(op.value.ctypes.data) if isinstance(op, Constant) else None


def _has_better_kernel(matrix: Matrix, machine: Machine) -> bool:
    """Floats that are pruned, or that the user lets a processor multiply as bfloat16."""
    if matrix.halves is None:
        return False
    sparsity = machine.sparsity
    may_skip = sparsity.is_on and (sparsity.block or matrix.density <= pruning.MAX_DENSITY)
    return bool(may_skip) or machine.precision != "f32"
