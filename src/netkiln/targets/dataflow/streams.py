"""How a tensor travels: in C order, a few channels of one pixel in each beat."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import isqrt, prod

from netkiln.ir import Node, Range, dims
from netkiln.ir.dims import ceil_div


def clog2(count: int) -> int:
    return (count - 1).bit_length()


@cache
def divisors(count: int) -> tuple[int, ...]:
    small = [n for n in range(1, isqrt(count) + 1) if count % n == 0]
    return tuple(sorted({*small, *(count // n for n in small)}))


@cache
def useful_lanes(channels: int) -> tuple[int, ...]:
    """For each number of beats that a pixel can take, the fewest lanes that give it."""
    few = range(1, isqrt(channels) + 2)
    lanes = (ceil_div(channels, beats) for n in few for beats in (n, ceil_div(channels, n)))
    return tuple(sorted(set(lanes)))


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(dims.static(node.shape))


@dataclass(frozen=True)
class Encoding:
    """Two's complement if `signed`, except that a signed single bit is bipolar."""

    bits: int
    signed: bool

    @staticmethod
    def of(values: Range) -> Encoding:
        return Encoding(1, True) if values.bipolar else Encoding.plain(values)

    @staticmethod
    def plain(values: Range) -> Encoding:
        """A coding that is never bipolar, for a unit that does arithmetic on the codes."""
        return Encoding(max(Range(values.low, values.high).bits, 1 + values.signed), values.signed)

    @property
    def bipolar(self) -> bool:
        return self.bits == 1 and self.signed

    @property
    def has_sign_bit(self) -> bool:
        return self.signed and not self.bipolar

    def code(self, value: int) -> int:
        return int(value > 0) if self.bipolar else value

    def __str__(self) -> str:
        return "bipolar" if self.bipolar else f"{'int' if self.signed else 'uint'}{self.bits}"


@dataclass(frozen=True)
class Stream:
    """A frame of `pixels` x `channels` elements.

    A pixel starts with a beat of its own. Where `lanes` does not divide the channels, its last
    beat has spare lanes that hold anything.
    """

    pixels: int
    channels: int
    lanes: int
    coding: Encoding

    @staticmethod
    def of(node: Node, lanes: int, coding: Encoding | None = None, channels: int = 0) -> Stream:
        """By default the channels are the last axis, and the coding is the tightest."""
        shape = shape_of(node) or (1,)
        channels = channels or shape[-1]
        return Stream(prod(shape) // channels, channels, lanes, coding or Encoding.of(node.range))

    @property
    def size(self) -> int:
        return self.pixels * self.channels

    @property
    def pixel_beats(self) -> int:
        return ceil_div(self.channels, self.lanes)

    @property
    def beats(self) -> int:
        return self.pixels * self.pixel_beats

    @property
    def spare(self) -> int:
        return -self.channels % self.lanes

    @property
    def width(self) -> int:
        return self.lanes * self.coding.bits

    def __str__(self) -> str:
        return f"{self.beats:,} x {self.lanes} {self.coding}"
