"""Which of a product's weights are zero, and the tables that list the blocks that are not."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netkiln.ir import Array, Node
from netkiln.ops import build
from netkiln.targets.cpu.gemm import denormals
from netkiln.targets.cpu.options import Sparsity
from netkiln.targets.cpu.writer import KernelWriter

#: The filters that a block may have.
BLOCKS = (1, 2, 3, 4, 6, 8, 16)
#: With more of its weights left, a layer is called dense.
MAX_DENSITY = 0.7


@dataclass(frozen=True)
class Pruning:
    """`w` is `[depth, filters]`, and `blocks` are the sizes to try. Without a `density` it is
    dense, and no weight is left out."""

    w: Array
    blocks: tuple[int, ...] = BLOCKS
    density: float | None = None
    forced: bool = False

    @staticmethod
    def of(w: Array, sparsity: Sparsity) -> "Pruning":
        """`w` has its filters last."""
        w = w.reshape(-1, w.shape[-1])
        density = round(np.count_nonzero(w) / w.size, 4)
        if sparsity.block is None:
            is_pruned = sparsity.is_on and density <= MAX_DENSITY
            return Pruning(w, density=density if is_pruned else None)
        if 1 - _blocks(w != 0, *sparsity.block).any(-1).mean() < sparsity.threshold:
            return Pruning(w)
        return Pruning(w, tuple(n for n in BLOCKS if sparsity.block[0] % n == 0), density, True)

    @property
    def scaled(self) -> int | None:
        """The number that the blocks have among a kernel's operands, if they have denormals."""
        return 1 if denormals.need_scaling(self.w) else None

    def kept(self, block: int) -> Array:
        """Which blocks are stored, as `[row of blocks, depth]`."""
        return np.asarray(_blocks((self.w != 0) | (self.density is None), block).any(-1))

    def operands(self, x: Node, block: int, offsets: Array) -> Sequence[Node]:
        """`x` and the members of `nk_sparse`, given where each term lies in the input."""
        kept, order = self.kept(block), np.argsort(offsets, kind="stable")
        rows, terms = np.nonzero(kept[:, order])
        narrowest = np.uint16 if offsets.max() < 1 << 16 else np.int32
        tables = (
            # One more block than is used, so that a layer of nothing but zeros has a table too.
            build.constant(np.pad(_blocks(self.w, block)[rows, order[terms]], [(0, 1), (0, 0)])),
            build.constant(np.append(offsets[order[terms]], offsets[order]), narrowest),
            build.constant(np.cumsum([0, *kept.sum(1), len(offsets)]), np.int32),
        )
        return denormals.with_scaled([x, *tables], self.scaled)


def dense_weights(tables: Sequence[Array]) -> Array:
    """The weights that `Pruning.operands` lists, as `[depth by rising offset, filters]`."""
    values, offsets, starts, *_ = tables
    kept, every = np.split(offsets, [starts[-2]])
    rows = np.repeat(np.arange(len(starts) - 2), np.diff(starts[:-1]))
    w = np.zeros((len(every), len(starts) - 2, values.shape[1]), values.dtype)
    w[np.searchsorted(every, kept), rows] = values[:-1]
    return w.reshape(len(every), -1)


def declare_sparse(out: KernelWriter, tables: Sequence[Node]) -> None:
    """As the variable `w`."""
    addresses = (out.frame.address(table, (0,) * table.rank) for table in tables)
    out.declare("const nk_sparse *", "w", f"&(nk_sparse){{{out.listed(addresses)}}}")


def _blocks(w: Array, filters: int, depth: int = 1) -> Array:
    """`[depth, filters]` weights as `[block row, depth, weights of a block]`, padded with zeros."""
    w = np.pad(w, [(0, -len(w) % depth), (0, -w.shape[1] % filters)])
    w = w.reshape(len(w) // depth, depth, -1, filters).transpose(2, 0, 1, 3)
    return w.reshape(*w.shape[:2], -1)
