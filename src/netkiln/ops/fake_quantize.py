"""The operator that post-training quantisation inserts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from netkiln.ir import Node, Range, TensorType
from netkiln.ir.types import FLOAT32
from netkiln.ops import build
from netkiln.ops.composites import Composite
from netkiln.ops.quantized import Quantize

LEVELS = Range(0, 255)


@dataclass(frozen=True)
class FakeQuantize(Composite):
    """A float32 tensor at the nearest of its levels: ONNX's Q/DQ pair."""

    scale: float
    zero_point: int

    @staticmethod
    def covering(low: float, high: float) -> FakeQuantize:
        """Zero is always a level, because padding and ReLU need it exactly."""
        low, high = min(low, 0), max(high, 0)
        scale = float(np.float32((high - low) / LEVELS.high))
        scale = scale if scale >= np.finfo(FLOAT32).smallest_normal else 1.0
        return FakeQuantize(scale, min(round(-low / scale), LEVELS.high))

    @property
    def limits(self) -> tuple[float, float]:
        return -self.zero_point * self.scale, (LEVELS.high - self.zero_point) * self.scale

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[0].type

    def expand(self, *inputs: Node) -> Node:
        levels = Quantize(LEVELS, zero_point=self.zero_point)(build.div(inputs[0], self.scale))
        values = build.cast(levels, FLOAT32)
        values = build.sub(values, self.zero_point) if self.zero_point else values
        return build.mul(values, self.scale)
