"""How activations and weights are held in 32-bit words, and which dot product they take."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from netkiln.ir import DType, Node, Range, dims
from netkiln.ir.types import INT32
from netkiln.ops import Constant, Conv
from netkiln.targets.cpu.integer import outliers, winograd
from netkiln.targets.cpu.isa import InstructionSet

#: The members of `nk_dot`.
Kind: TypeAlias = Literal[
    "unsigned_bytes",
    "signed_bytes",
    "signed_matrices",
    "shorts",
    "bits",
    "masked_bits",
    "depthwise",
    "unsigned_pairs",
    "signed_pairs",
]

#: The least burst that `nk_is_narrow` takes for bytes.
_LEAST_BURST = 4
#: Activations with more levels than this many steps apart are never worth a plane a step.
_MAX_PLANES = 3
_UINT8, _INT8, _INT16 = map(np.dtype, ("uint8", "int8", "int16"))
#: The types of activations and weights.
_TYPES: dict[Kind, tuple[DType, DType]] = {
    "unsigned_bytes": (_UINT8, _INT8),
    "signed_bytes": (_INT8, _INT8),
    "signed_matrices": (_INT8, _INT8),
    "shorts": (_INT16, _INT16),
    "bits": (_UINT8, _UINT8),
    "masked_bits": (_UINT8, _UINT8),
    "depthwise": (_UINT8, INT32),
    "unsigned_pairs": (_UINT8, _INT8),
    "signed_pairs": (_INT8, _INT8),
}


@dataclass(frozen=True)
class Planes:
    """Activations as bits: one plane for each step from a level to the next.

    A bit is set if the step lies between the value and `base`, so `base` is all zeros. The
    channels are filled up to whole words, and each word's worth has a word of each plane in turn.
    With `nibbles`, only the low half of each byte is used.
    """

    levels: tuple[int, ...]
    base: int
    nibbles: bool

    @staticmethod
    def of(values: Range, padded: bool, isa: InstructionSet) -> "Planes":
        if padded:
            values |= Range(0, 0)
        levels = range(values.low, values.high + 1, 1 + values.bipolar)
        return Planes(tuple(levels), 0 if padded else values.low, isa.counts_nibbles)

    @property
    def count(self) -> int:
        return len(self.levels) - 1

    @property
    def negative(self) -> int:
        """How many of the first planes lie below `base`, and so count down."""
        return sum(level <= self.base for level in self.levels[1:])

    @property
    def per_byte(self) -> int:
        return 4 if self.nibbles else 8

    @property
    def per_word(self) -> int:
        return 4 * self.per_byte

    @property
    def burst(self) -> int:
        """The counts of this many words fit a byte, which is signed if any go down."""
        most = max(self.negative, self.count - self.negative) * self.per_byte
        return Range.of_type(_INT8 if self.negative else _UINT8).high // most

    def filled(self, channels: int) -> int:
        return channels + -channels % self.per_word

    def words(self, channels: int) -> int:
        return self.filled(channels) // self.per_word * self.count

    def is_tiled_by(self, width: int, channels: int) -> bool:
        """Whether tiles of `width` fill whole bytes, and either whole words or a share of one."""
        nested = width % self.per_word == 0 or self.per_word % width == 0
        return nested and width % 8 == 0 and self.filled(channels) % width == 0


@dataclass(frozen=True)
class Dot:
    """The kernel sees each activation less `base`. `burst` is as in `nk_integer_form`."""

    kind: Kind
    base: int = 0
    burst: int = 0
    planes: Planes | None = None
    winograd_axes: int = 0
    has_outliers: bool = False

    @property
    def activations(self) -> DType:
        return _TYPES[self.kind][0]

    @property
    def weights(self) -> DType:
        return _TYPES[self.kind][1]

    @property
    def is_paired(self) -> bool:
        return self.kind.endswith("pairs")

    @property
    def is_depthwise(self) -> bool:
        return self.kind == "depthwise" or self.is_paired

    @property
    def rows_a_sum(self) -> int:
        """How many rows of results come from each row of sums."""
        return int(winograd.RESULTS**self.winograd_axes)

    @property
    def points(self) -> int:
        """How many products give those."""
        return int(winograd.POINTS**self.winograd_axes)

    @property
    def word_bytes(self) -> int:
        return 8 if self.kind == "signed_matrices" else 4

    @property
    def per_word(self) -> int:
        """How many elements of the weights make a word."""
        return self.word_bytes // self.weights.itemsize

    @property
    def loads(self) -> int:
        """How many words of a panel meet each word of a row: weights, and perhaps their mask."""
        return 2 if self.kind == "masked_bits" else 1

    def spare_registers(self, isa: InstructionSet) -> int:
        """Those that hold neither sums nor weights."""
        if self.is_paired:
            return 5
        if self.planes:
            return 2 + self.planes.nibbles + (self.loads - 1)
        if isa.byte_products == "exact":
            return 1
        return 3 if self.kind.endswith("bytes") and not self.is_narrow(isa) else 2

    def is_crowded(self, isa: InstructionSet) -> bool:
        """Whether the C compiler spills sums unless their loop has a function to itself."""
        needs_more = self.planes.nibbles if self.planes else isa.byte_products == "saturating"
        return not self.is_depthwise and isa.lanes > 1 and (isa.registers <= 16 or needs_more)

    def is_narrow(self, isa: InstructionSet) -> bool:
        """Whether products of bytes are summed in 16 bits."""
        return isa.byte_products == "saturating" and self.burst >= _LEAST_BURST


def is_depthwise(node: Node) -> bool:
    channels = node.op.groups if isinstance(node.op, Conv) else 1
    return channels > 1 and (node.inputs[0].shape[-1], node.shape[-1]) == (channels, channels)


def choose(node: Node, isa: InstructionSet, may_grow: bool) -> Dot | None:
    """The fastest exact dot product for an integer product, if there is one.

    Unless they `may_grow`, weights take two bytes at most, which rules out Winograd's.
    """
    x, w = node.inputs
    values = _values(node)
    if not w.range.within(Range.of_type(_INT16)):
        return None
    batched = not isinstance(node.op, Conv) and dims.product(w.shape[:-2]) != 1
    if batched or not isinstance(w.op, Constant):
        return Dot("shorts") if values.within(Range.of_type(_INT16)) else None
    if is_depthwise(node) and (base := _base(values, _UINT8)) is not None:
        return Dot("depthwise", base)
    if _suits_bits(node, values):
        planes = Planes.of(x.range, _is_padded(node), isa)
        kind: Kind = "bits" if w.op.value.all() else "masked_bits"
        if _pays(planes, kind == "masked_bits", w.op.value.shape[-2], isa):
            return Dot(kind, planes.base, planes.burst, planes)
    kind = "signed_bytes" if isa.signed_bytes else "unsigned_bytes"
    base, axes = _base(values, _TYPES[kind][0]), winograd.best_axes(node) if may_grow else 0
    if base is not None and w.range.within(Range.of_type(_INT8)):
        largest = max(abs(values.low - base), abs(values.high - base))
        burst = Range.of_type(_INT16).high // max(2 * largest * max(-w.range.low, w.range.high), 1)
        if isa.has_byte_matrices and _suits_matrices(node):
            return Dot("signed_matrices", base)
        if burst or isa.byte_products != "saturating":
            return Dot(kind, base, burst)
        if _is_single(node) and not axes and outliers.pays(w.op.value, isa.lanes):
            return Dot(kind, base, 1, has_outliers=True)
    base = _base(values, _INT16)
    return None if base is None else Dot("shorts", base, winograd_axes=axes)


def in_pairs(node: Node, isa: InstructionSet) -> Dot | None:
    """A faster depthwise product, for a kernel that ends in bytes: only those get back in order."""
    kind: Kind = "signed_pairs" if isa.signed_bytes else "unsigned_pairs"
    base = _base(_values(node), _TYPES[kind][0])
    fits = isa.lanes > 1 and node.inputs[1].range.within(Range.of_type(_INT8))
    return Dot(kind, base) if fits and base is not None else None


def _is_padded(node: Node) -> bool:
    return isinstance(node.op, Conv) and node.op.window.is_padded


def _values(node: Node) -> Range:
    values = node.inputs[0].range
    return values | Range(0, 0) if _is_padded(node) else values


def _base(values: Range, dtype: DType) -> int | None:
    """What to take from `values` so that they fit `dtype`."""
    limits = Range.of_type(dtype)
    if values.high - values.low > limits.high - limits.low:
        return None
    return 0 if values.within(limits) else values.low - limits.low


def _is_single(node: Node) -> bool:
    """Whether the weights are one matrix, with no groups or batches."""
    return node.op.groups == 1 if isinstance(node.op, Conv) else node.inputs[1].rank == 2


def _suits_matrices(node: Node) -> bool:
    """They take two rows and eight terms at a time."""
    w = node.inputs[1]
    run = dims.estimate(w.shape[-2], *w.shape[-3:-2] if isinstance(node.op, Conv) else ())
    return dims.estimate(*node.shape[:-1]) > 1 and run > 4


def _suits_bits(node: Node, values: Range) -> bool:
    few = 0 < values.high - values.low <= _MAX_PLANES
    fixed = dims.is_static(node.inputs[0].shape[-1:])
    return _is_single(node) and few and fixed and node.inputs[1].range.within(Range(-1, 1))


def _pays(planes: Planes, masked: bool, channels: int, isa: InstructionSet) -> bool:
    """Whether counting bits is quicker than multiplying bytes, by the instructions for a word."""
    return planes.words(channels) * isa.bit_costs[masked] < channels / 4 * isa.byte_cost
