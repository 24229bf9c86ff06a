"""Tensor types: element type, shape and, for integers, the range of values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from netkiln.ir import dims
from netkiln.ir.dims import Dim, Shape

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or (dtype.kind == "V" and "int" in dtype.name)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def is_half(dtype: DType) -> bool:
    """Float16 or bfloat16."""
    return is_float(dtype) and dtype.itemsize == 2


@dataclass(frozen=True)
class Range:
    """The integers from `low` to `high`; if `bipolar`, only -1 and +1."""

    low: int
    high: int
    bipolar: bool = False

    @staticmethod
    def of_type(dtype: DType) -> Range:
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        return Range(int(limits.min), int(limits.max))

    @staticmethod
    def of_values(values: Array) -> Range:
        if values.size == 0:
            return Range(0, 0)
        low, high = int(values.min()), int(values.max())
        return Range(low, high, (low, high) == (-1, 1) and bool(values.all()))

    @property
    def signed(self) -> bool:
        return self.low < 0

    @property
    def bits(self) -> int:
        """The least width that holds every value, in two's complement if signed."""
        if self.bipolar:
            return 1
        if self.signed:
            return 1 + max((-self.low - 1).bit_length(), max(self.high, 0).bit_length())
        return max(self.high.bit_length(), 1)

    def within(self, other: Range) -> bool:
        return other.low <= self.low and self.high <= other.high

    def __or__(self, other: Range) -> Range:
        bipolar = self.bipolar and other.bipolar
        return Range(min(self.low, other.low), max(self.high, other.high), bipolar)

    def __str__(self) -> str:
        return "±1" if self.bipolar else f"{self.low}..{self.high}"


@dataclass(frozen=True, init=False)
class TensorType:
    """`range` is None unless `dtype` is an integer. A range that overflows wraps to all of it."""

    dtype: DType
    shape: Shape
    range: Range | None

    def __init__(self, dtype: Any, shape: Shape, range: Range | None = None) -> None:
        dtype = np.dtype(dtype)
        whole = Range.of_type(dtype) if is_integer(dtype) else None
        fits = whole is not None and range is not None and range.within(whole)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "range", range if fits else whole)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Shape) -> TensorType:
        return TensorType(self.dtype, shape, self.range)

    def __repr__(self) -> str:
        narrowed = self.range is not None and self.range != Range.of_type(self.dtype)
        return f"{self.dtype.name}{list(self.shape)}" + (f"{{{self.range}}}" if narrowed else "")


@dataclass(frozen=True, init=False)
class ValueType(TensorType):
    """A model's input or output that is not one tensor of a known rank.

    `containers` are "optional" and "sequence", outermost first. The rest describes its tensors.
    """

    containers: tuple[str, ...]
    has_rank: bool

    def __init__(self, dtype: Any, shape: Shape | None, containers: tuple[str, ...] = ()) -> None:
        super().__init__(dtype, shape or ())
        object.__setattr__(self, "containers", containers)
        object.__setattr__(self, "has_rank", shape is not None)

    def __repr__(self) -> str:
        tensor = self.dtype.name + (str(list(self.shape)) if self.has_rank else "[...]")
        return " of ".join([*self.containers, tensor])
