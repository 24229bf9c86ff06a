"""Choosing the tile of a product, and how many blocks share its depth."""

from dataclasses import dataclass
from itertools import product

from netkiln.ir.dims import ceil_div
from netkiln.targets.cuda.code import PROCESSORS

#: No launch has more blocks than this that leave a share of a tile's sums.
MAX_SHARES = 512
_MAX_SPLITS = 32
_SHARED_BYTES = 64 << 10
_MAX_STAGES = 4

# What a processor does in a cycle, and the cycles that things take.
_MULTIPLY_BYTES = {"nk_f32": 400}
_TENSOR_MULTIPLY_BYTES = 4096
_SHARED_RATE = 128
_CACHE_RATE = 40
_LATENCY = 700
_RESIDENT_BLOCKS = 3


@dataclass(frozen=True)
class Tile:
    """A block's and a warp's part of the result, and the 16-byte chunks of depth in one step."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    chunks: int = 8

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def run(self) -> int:
        """How many neighbouring columns a thread ends with."""
        return min(self.warp_columns // 4, 8)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.chunks * 16

    @property
    def stages(self) -> int:
        return min(_SHARED_BYTES // self.stage_bytes, _MAX_STAGES)

    @property
    def sum_bytes(self) -> int:
        return 4 * self.rows * self.columns

    def steps(self, depth_bytes: int) -> int:
        return ceil_div(depth_bytes, 16 * self.chunks)


TILES = (
    Tile(128, 128, 64, 64, 4),
    Tile(128, 128, 64, 32, 4),
    Tile(128, 64, 64, 32, 4),
    Tile(128, 32, 32, 32, 4),
    Tile(128, 16, 32, 16, 4),
    Tile(64, 64, 32, 32, 4),
    Tile(64, 64, 32, 32),
    Tile(64, 32, 16, 32),
    Tile(32, 32, 16, 16),
    Tile(16, 64, 16, 16),
)


def choose(math: str, batches: int, rows: int, columns: int, depth_bytes: int) -> tuple[Tile, int]:
    """The tile and the number of splits with the fewest estimated cycles."""

    def cycles(choice: tuple[Tile, int]) -> float:
        tile, splits = choice
        blocks = batches * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * splits
        steps = tile.steps(depth_bytes)
        if splits > 1 and (blocks > 2 * PROCESSORS or splits > steps):
            return float("inf")
        load = ceil_div(blocks, PROCESSORS)
        rounds = ceil_div(load, _RESIDENT_BLOCKS)
        step = max(load * _step_cycles(math, tile), rounds * _LATENCY / (tile.stages - 1))
        ends = rounds * 2 * _LATENCY + load * tile.sum_bytes / _CACHE_RATE
        # A thread's share of the fused expression runs in series.
        ends += rounds * 12 * tile.rows * tile.columns / tile.threads
        meeting = (splits > 1) * (3 * _LATENCY + splits * tile.sum_bytes / _CACHE_RATE)
        return step * ceil_div(steps, splits) + ends + meeting

    # Without tensor cores, the registers of a 64 x 64 warp would spill.
    tiles = [x for x in TILES if math not in _MULTIPLY_BYTES or x.warp_columns < 64]
    return min(product(tiles, range(1, _MAX_SPLITS + 1)), key=cycles)


def _step_cycles(math: str, tile: Tile) -> float:
    depth, warps = 16 * tile.chunks, tile.threads // 32
    multiplies = (
        tile.rows * tile.columns * depth / _MULTIPLY_BYTES.get(math, _TENSOR_MULTIPLY_BYTES)
    )
    reads = warps * (tile.warp_rows + tile.warp_columns) * depth / _SHARED_RATE
    reads *= 3 if math in _MULTIPLY_BYTES else 1
    # The three overlap, but never wholly.
    parts = sorted((multiplies, reads, tile.stage_bytes / _CACHE_RATE))
    return parts[-1] + sum(parts[:-1]) / 4
