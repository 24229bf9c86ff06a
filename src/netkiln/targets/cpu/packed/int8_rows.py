"""Rounding a product's rows to int8, with a scale for each short run of terms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from netkiln.codegen import indices
from netkiln.codegen.fusion import Access
from netkiln.codegen.scalar import Frame
from netkiln.ir import Array, Node, TensorType, dims
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32
from netkiln.targets.cpu.kernel import Code, CpuOp
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.packed.layout import HEADER, UINT8
from netkiln.targets.cpu.writer import KernelWriter

#: A run whose values are all smaller has no scale that float32 can invert and multiply safely.
_LEAST = 2.0**-100


@dataclass(frozen=True)
class Int8Rows(CpuOp):
    """Runs of `length` terms as `nk_round_row` makes them, for weights of `bits`."""

    length: int
    bits: int

    @staticmethod
    def of(x: Node, length: int, bits: int) -> Int8Rows:
        shape = (*x.shape[:-1], ceil_div(x.shape[-1], length) * (length + 8))
        return Int8Rows(TensorType(UINT8, shape), length, bits)

    @property
    def takes_epilogue(self) -> bool:
        return False

    def access(self, operand: int) -> Access:
        return "rows"

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % self.length)])
        runs = x.reshape(-1, self.length)
        largest = np.abs(runs).max(1, keepdims=True)
        is_usual = (largest >= _LEAST) & (largest < np.inf)
        levels = np.where(is_usual, np.rint(runs * (127 / largest)), 0)
        scales = np.where(is_usual | (largest == 0), largest / 127, np.nan)
        offsets = -levels.sum(1, keepdims=True).astype(np.int32) << self.bits - 1
        parts = (levels[:, self._order].astype(np.int8), scales.astype(FLOAT32), offsets)
        result = np.hstack([np.ascontiguousarray(part).view(UINT8) for part in parts])
        return result.reshape(dims.static(self.result.shape))

    def values(self, rows: Array) -> Array:
        """What its result stands for. A run that it could not round is NaN."""
        runs = rows.reshape(-1, self.length + 8)
        levels = runs.view(np.int8)[:, np.argsort(self._order)]
        values = levels * runs.view(FLOAT32)[:, -2:-1]
        depth = rows.shape[-1] // runs.shape[1] * self.length
        return np.asarray(values.reshape(*rows.shape[:-1], depth))

    @property
    def _order(self) -> Array:
        return np.arange(self.length).reshape(-1, 4, 8 // self.bits).swapaxes(1, 2).ravel()

    def code(self, frame: Frame, machine: Machine) -> Code:
        (x,), out = frame.anchor.inputs, KernelWriter(frame)
        rows = dims.product(x.shape[:-1])
        start = (*indices.unflatten(indices.variable("row", rows), x.shape[:-1]), 0)
        with out.loop("row", "end", "begin"):
            runs = out.text("&", *frame.element(frame.kernel.place, start))
            row = frame.address(x, start)
            out.do("nk_round_row", self.length, self.bits, row, x.shape[-1], runs)
        return out.code("round to int8", rows, x.type.size, HEADER)
