"""Which intermediates `precision="f16"` stores in float16. Arithmetic on them stays float32."""

from dataclasses import replace

import numpy as np

from netkiln.codegen.fusion import Kernel, Schedule, fuse
from netkiln.codegen.places import Buffer, Place
from netkiln.ir import Graph, base_of
from netkiln.ir.types import FLOAT32
from netkiln.ops import Conv, Pool
from netkiln.ops.control import Control
from netkiln.targets.cuda.kernels.product import Product


def fuse_in_halves(graph: Graph) -> Schedule:
    """Halves what products read, and the images that convolutions and pools write.

    Others keep their range: masked attention scores and sums of squares would overflow.
    """
    schedule = fuse(graph)
    chosen: list[Place | None] = []
    # Bodies address a tensor by its own type.
    kept = {place.buffer for places in schedule.results.values() for place in places}
    for kernel in schedule.kernels:
        anchor = kernel.anchor
        if isinstance((anchor or kernel.root).op, Control):
            kept |= {schedule.places[x].buffer for x in (anchor or kernel.root).inputs}
        if anchor and isinstance(anchor.op, Product) and anchor.op.math.left != FLOAT32:
            chosen += (schedule.places.get(y) for x in anchor.inputs for y in (x, base_of(x)))
        if anchor and _slides(kernel):
            chosen.append(kernel.place)
    halved = {
        place.buffer: Buffer("arena", place.buffer.nbytes // 2)
        for place in chosen
        if place and place.buffer.space == "arena" and place.dtype == FLOAT32
        if place.buffer not in kept
    }

    def moved(place: Place) -> Place:
        if place.buffer not in halved:
            return place
        return replace(place, buffer=halved[place.buffer], dtype=np.dtype(np.float16))

    return Schedule(
        [replace(kernel, place=moved(kernel.place)) for kernel in schedule.kernels],
        {node: moved(place) for node, place in schedule.places.items()},
        schedule.results,
    )


def _slides(kernel: Kernel) -> bool:
    match kernel.anchor and kernel.anchor.op:
        case Product(window=window):
            return window is not None
        case Conv() | Pool("min" | "max"):
            return True
    return False
