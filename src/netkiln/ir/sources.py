"""The two operators that graphs themselves know: inputs and constants."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from netkiln.ir.arrays import release
from netkiln.ir.node import Node, Op
from netkiln.ir.types import Array, Range, TensorType, is_integer


@dataclass(frozen=True)
class Input(Op):
    name: str
    type: TensorType

    def infer(self, *inputs: Node) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """Holds a read-only view of `value`. Constants with the same bits are equal.

    Whoever turns to a spilled constant is done with the one before, whose memory is given back.
    """

    value: Array

    def __post_init__(self) -> None:
        view = np.asarray(self.value).view()
        view.flags.writeable = False
        object.__setattr__(self, "value", view)

    def move_to(self, same: Array) -> None:
        """Lets go of its memory for a read-only array with the same bits and strides."""
        object.__setattr__(self, "value", same)

    @cached_property
    def digest(self) -> bytes:
        # Hashing in memory order spares a transposed weight its copy.
        order = np.argsort([-abs(stride) for stride in self.value.strides], kind="stable")
        data = np.ascontiguousarray(self.value.transpose(order)).reshape(-1).view(np.uint8)
        digest = hashlib.sha256(f"{self.value.dtype.name}{self.value.shape}{order}".encode())
        digest.update(data.data)
        release(self.value)
        return digest.digest()

    @cached_property
    def _sample(self) -> bytes:
        """A few elements tell most constants apart, so few are ever read whole."""
        release(self.value)
        return self.value.flat[:: self.value.size // 16 + 1].tobytes()

    def __hash__(self) -> int:
        return hash((self.value.shape, self._sample))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Constant) and self.digest == other.digest)

    def infer(self, *inputs: Node) -> TensorType:
        release(self.value)
        values = Range.of_values(self.value) if is_integer(self.value.dtype) else None
        return TensorType(self.value.dtype, self.value.shape, values)

    def evaluate(self, *inputs: Array) -> Array:
        release(self.value)
        return self.value

    def __repr__(self) -> str:
        return f"Constant({self.value.tolist() if self.value.size <= 8 else '...'})"
