"""How packed weights lie in memory. `c/kernels/packed.h` describes the strips, blocks and lines."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np

from netkiln.codegen import c
from netkiln.ir import Array, Dim, DType
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32
from netkiln.ops.quantized import BitFields
from netkiln.targets.cpu.writer import KernelWriter

HEADER = "kernels/packed.h"
UINT8 = np.dtype(np.uint8)


@dataclass(frozen=True)
class Packing:
    """The members of `nk_packing`. The strips are `[strip, panel, block, byte]`."""

    strips: int
    lanes: int
    bits: int
    block: int
    halves: DType | None = None
    scales: DType | None = None
    zeros: DType | None = None
    zero: float = 0
    entries: int = 0
    group: int = 1

    @property
    def columns(self) -> int:
        return self.strips * self.lanes

    @property
    def name(self) -> str:
        if self.halves is not None:
            return self.halves.name
        return f"{self.bits}-bit" + " palette" * bool(self.entries)

    def declare(self, out: KernelWriter) -> str:
        """Writes it as a constant of the kernel's, and gives its name."""
        members = {
            name: f"NK_{x.name.upper()}" if isinstance(x, np.dtype) else x
            for name, x in asdict(self).items()
            if x is not None
        }
        members["zero"] = self.zero and c.literal(self.zero, FLOAT32)
        values = out.struct("", **members).removeprefix("()")
        out.helpers.line(f"static const nk_packing packing_NK_KERNEL = {values};\n\n")
        return "packing_NK_KERNEL"

    def panel(self, out: KernelWriter, number: Dim, block: Dim = 0) -> str:
        """The `nk_panel` of a kernel whose second operand is the strips, and last the palettes."""
        frame, (_, strips, *others) = out.frame, out.frame.anchor.inputs
        members = {"strips": frame.address(strips, (0, number, block, 0))}
        members["pitch"] = out.text(frame.places[strips].strides[0])
        if self.entries:
            members["palettes"] = frame.address(others[-1], (0, 0))
            members["column"] = out.text(number * self.columns)
        return out.struct("nk_panel", **members)

    def allocate(self, depth: int, columns: int) -> Array:
        size = sum(count * unit.itemsize for count, unit in self._parts()) * self.lanes
        shape = (self.strips, ceil_div(columns, self.columns), ceil_div(depth, self.block), size)
        return np.zeros(shape, UINT8)

    def fill(self, strips: Array, *parts: Array) -> None:
        """Fills some panels from the scales and zero points that are present, and the levels.

        Each part has a row for each column, and the levels of a row are packed into bytes.
        """
        for view, part in zip(self._views(strips), parts, strict=True):
            panels, _, _, blocks, count = view.shape
            rows = np.zeros((panels * self.columns, blocks * count), view.dtype)
            own = rows.view(part.dtype)
            own[: len(part), : part.shape[1]] = part[:, : own.shape[1]]
            view[...] = rows.reshape(view.shape)

    def unpack(self, strips: Array, palettes: Array | None = None) -> Array:
        """The weights as `[column, term]`, with the padding."""
        *parts, levels = (
            np.ascontiguousarray(view).reshape(strips.shape[1] * self.columns, strips.shape[2], -1)
            for view in self._views(strips)
        )
        if self.halves is not None:
            return levels.astype(FLOAT32).reshape(len(levels), -1)
        values = BitFields(self.bits, 2, self.block).unpack(levels.view(UINT8))
        if palettes is not None:
            values = palettes[np.arange(len(values))[:, None, None] // self.group, values]
        zeros = self.zero if self.zeros is None else parts.pop().astype(FLOAT32)
        scales = 1 if self.scales is None else parts.pop().astype(FLOAT32)
        return np.asarray((values.astype(FLOAT32) - zeros) * scales).reshape(len(levels), -1)

    def _parts(self) -> list[tuple[int, DType]]:
        """What a block holds for each column: how many of which type."""
        unit = np.dtype(np.uint32) if self.halves is None else self.halves
        heads = [(1, kind) for kind in (self.scales, self.zeros) if kind is not None]
        return [*heads, (self.block * self.bits // 8 // unit.itemsize, unit)]

    def _views(self, strips: Array) -> Iterator[Array]:
        """Each of those parts, as `[panel, strip, lane, block, count]`."""
        start = 0
        for count, unit in self._parts():
            end = start + count * unit.itemsize * self.lanes
            part = strips[..., start:end].view(unit)
            yield part.reshape(*part.shape[:3], count, self.lanes).transpose(1, 0, 4, 2, 3)
            start = end
