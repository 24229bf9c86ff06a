"""Choosing a layer's tiling: a formula ranks all that fit, and the best few are scheduled."""

from collections.abc import Iterable, Iterator, Mapping
from heapq import nsmallest
from itertools import product

from netkiln.ir.dims import ceil_div
from netkiln.ir.errors import OptionError
from netkiln.targets.accel import isa, timing
from netkiln.targets.accel.emitter import LOAD_BEATS, SCALES_TOGETHER, Emitter, most_steps
from netkiln.targets.accel.tiles import Tiler, Tiling

_SCHEDULED = 3
#: Longer layers gain too little from a closer look to be worth the time.
_MAX_SCHEDULED_STORES = 2000
#: A beat on the bus costs this share of a cycle even when hidden, since others may want the DRAM.
_BEAT_COST = 0.125
#: So does a beat of weights that stays to the layer's end, where the next layer's could have been.
_HELD_COST = 0.03


def choose(tiler: Tiler, given: Mapping[str, int], tensors: int) -> Tiling:
    """The fastest tiling with the `given` sizes. Tensors fill `tensors` vectors of DRAM."""
    block, output = tiler.config.block, tiler.output
    fixed = dict(given)
    for key, total in (("filters", output.channels), ("channels", tiler.layer.image.channels)):
        if fixed.get(key, block) % block and fixed[key] < total:
            raise OptionError(
                f"the tiling of {tiler.layer.name!r} has {key} = {fixed[key]}, which must be a "
                f"multiple of the core's block of {block}, or all {total}"
            )
    sides = (output.height, output.width, tiler.blocks)
    requested = (fixed.get("rows"), fixed.get("columns"), ceil_div(fixed.get("filters", 0), block))
    rows, columns, blocks = (
        [min(size, side)] if size else _even_parts(side)
        for size, side in zip(requested, sides, strict=True)
    )
    planes = ceil_div(fixed.get("channels", 0), block)
    if fixed.get("channels", 0) >= tiler.layer.image.channels:
        planes = max(tiler.widest(tiler.blocks), 1)
    fitting = list(_fitting(tiler, rows, columns, blocks, planes))
    if not fitting:
        smallest = Tiling(rows[-1], columns[-1], blocks[-1], planes or 1)
        if not given:
            what = f"the core is too small for {tiler.layer.name!r}: even a tile of one pixel"
        else:
            sizes = ", ".join(f"{key} = {value}" for key, value in given.items())
            what = f"the tiling of {tiler.layer.name!r} ({sizes})"
        raise OptionError(f"{what} {tiler.overflow(smallest)}")
    best = nsmallest(_SCHEDULED, fitting, key=lambda tiling: estimate(tiler, tiling))
    if len(best) == 1 or tiler.areas(best[0]).tiles * tiler.blocks > _MAX_SCHEDULED_STORES:
        return best[0]
    return min(best, key=lambda tiling: _scheduled(tiler, tiling, tensors))


def described(tiler: Tiler, tiling: Tiling) -> dict[str, int]:
    """A tiling as the user gives it."""
    block, channels = tiler.config.block, tiler.layer.image.channels
    whole = tiling.planes >= tiler.widest(tiler.blocks)
    return {
        "rows": tiling.rows,
        "columns": tiling.columns,
        "filters": min(tiling.blocks * block, tiler.output.channels),
        "channels": channels if whole else tiling.planes * block,
    }


def _even_parts(length: int) -> list[int]:
    """The sizes, largest first, that cut `length` most evenly into one part, two, and so on."""
    sizes = [length]
    while sizes[-1] > 1:
        parts = ceil_div(length, max(sizes[-1] * 9 // 10, 1))
        sizes.append(ceil_div(length, parts))
    return sizes


def _fitting(
    tiler: Tiler, rows: list[int], columns: list[int], blocks: Iterable[int], planes: int
) -> Iterator[Tiling]:
    """Tilings that fit, but for those far smaller than others with the same groups of filters."""
    room = tiler.config.entries("input")
    shapes = [
        Tiling(height, width, 1, 1)
        for height, width in product(rows, columns)
        if height * width <= max(map(tiler.config.entries, ("acc", "skip")))
    ]
    shapes = [shape for shape in shapes if not tiler.overflow(shape)]
    shapes.sort(key=lambda shape: -shape.rows * shape.columns)
    for count in blocks:
        widest, largest = max(tiler.widest(count), 1), 0
        for shape in shapes:
            if 8 * shape.rows * shape.columns < largest:
                break
            half = max(room // 2 // max(tiler.areas(shape).largest[2], 1), 1)
            parts = {widest, ceil_div(widest, ceil_div(widest, half))}
            for part in [min(planes, widest)] if planes else parts:
                if not tiler.overflow(tiling := shape._replace(blocks=count, planes=part)):
                    largest = max(largest, shape.rows * shape.columns * (part == widest))
                    yield tiling


def estimate(tiler: Tiler, tiling: Tiling) -> float:
    """The cycles of the busiest unit, and those that a full buffer or the ends keep it waiting."""
    config, layer, packed = tiler.config, tiler.layer, tiler.packed
    assert layer.result is not None
    tiles, _, (pixels, sums, read) = tiler.areas(tiling)
    beats, needs, groups = config.beats, tiler.needs(tiling), tiler.groups(tiling.blocks)
    widest, stores = tiler.widest(tiling.blocks), tiles * tiler.blocks
    parts = max(
        ceil_div(widest, tiling.planes), ceil_div(packed.steps, tiler.blocks * most_steps(config))
    )
    per_load = isa.DELAYS["load"] + config.dram_latency

    compute = packed.steps * sums + stores * parts * (isa.DELAYS["gemm"] + 4)
    each = max(layer.pool[0].size * layer.pool[1].size * isa.PHASES, layer.result.size * beats)
    store = tiler.blocks * pixels * each + stores * (isa.DELAYS["store"] + config.dram_latency)

    passes = len(groups)
    planes = sum(len(planes) for _, planes, _ in groups)
    if planes == passes * widest == passes * len(tiler.groups(tiler.blocks)[0][1]):
        passes, planes = (
            (1, widest) if widest * read <= config.entries("input") else (passes, planes)
        )
    inputs = planes * read * beats
    repeats = 1 if max(steps for *_, steps in groups) <= config.entries("weight") else tiles
    weights = packed.steps * (1 if packed.diagonal else config.block) * beats * repeats
    skips = tiler.blocks * pixels * layer.skip.size * beats if layer.skip else 0
    stages = {"scale": layer.scale, "rescale": layer.rescale}
    scales = tiler.blocks * sum(
        1 if tiling.blocks <= config.entries(name) else tiles for name in stages if stages[name]
    )
    loads = passes * tiles * parts + tiler.blocks * parts * repeats + scales / SCALES_TOGETHER
    loads += stores * bool(layer.skip) + (inputs + weights) / LOAD_BEATS
    instructions = loads + stores * (parts + 1)
    moved = inputs + weights + skips + scales * isa.SCALE_BYTES * beats
    moved += int(instructions * isa.INSTRUCTION_BYTES * 8 / config.bus_bits)
    written = tiler.blocks * pixels * layer.result.size * beats
    load = moved + written + (loads + instructions / isa.PAGE) * per_load

    def crowded(name: str) -> float:
        """The share of a tile that has no room until the one before it is gone."""
        return max(2 - config.entries(name) / max(needs[name], 1), 0)

    waits = min(compute, store) * min(crowded("acc") * (tiling.blocks if parts > 1 else stores), 1)
    waits += inputs * crowded("input") * (passes * tiles * parts > 1) + skips * crowded("skip")
    ends = needs["input"] * beats + min(compute, store) / stores
    return max(compute, store, load) + waits + ends + _BEAT_COST * moved + _held(tiler, tiling)


def _scheduled(tiler: Tiler, tiling: Tiling, tensors: int) -> float:
    """The cost of the layer when it runs alone."""
    config, emitter = tiler.config, Emitter(tiler.config, tensors)
    emitter.emit(tiler, tiling)
    moved = sum(timing.traffic(op, config) + isa.INSTRUCTION_BYTES for op in emitter.ops)
    cycles = emitter.schedule().cycles
    return cycles + _BEAT_COST * moved * 8 / config.bus_bits + _held(tiler, tiling)


def _held(tiler: Tiler, tiling: Tiling) -> float:
    """The cost of the weights that the last group keeps for its last tile."""
    config, (*_, steps) = tiler.config, tiler.groups(tiling.blocks)[-1]
    kept = steps if tiler.areas(tiling).tiles > 1 else 0
    return _HELD_COST * min(kept, config.entries("weight")) * config.block * config.beats
