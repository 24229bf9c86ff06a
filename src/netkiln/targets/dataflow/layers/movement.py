"""The layers that move elements without changing them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import gcd, prod

import numpy as np

from netkiln.hardware.images import hex_words
from netkiln.hardware.parts import Part
from netkiln.ir import Array
from netkiln.ir.dims import ceil_div
from netkiln.targets.dataflow import costs, interconnect
from netkiln.targets.dataflow.interconnect import SlidingWindow
from netkiln.targets.dataflow.layers.base import Fold, Layer
from netkiln.targets.dataflow.streams import Encoding, Stream, clog2, divisors, shape_of
from netkiln.targets.dataflow.units import AccessPattern, Parameter, RingBuffer, Unit


@dataclass(frozen=True, eq=False)
class Pad(Layer):
    """Each padded axis, innermost first, is one pass through a window of a single pixel."""

    before: tuple[int, ...]
    fill: int

    settings = ("pe", "window_style")

    def legal_pe(self) -> Sequence[int]:
        """A beat holds only padding, or none."""
        given = shape_of(self.inputs[0])[-1]
        if given == self.channels:
            return super().legal_pe()
        return divisors(gcd(self.before[-1], given, self.channels))

    def useful_pe(self) -> Sequence[int]:
        legal = self.legal_pe()
        return [pe for pe in super().useful_pe() if pe in legal]

    def units(self, fold: Fold, part: Part) -> list[Unit]:
        given, shape = shape_of(self.inputs[0]), shape_of(self.node)
        stream, units = Stream.of(self.inputs[0], fold.pe, Encoding.of(self.node.range)), []
        axes = [axis for axis in reversed(range(len(shape))) if given[axis] < shape[axis]]
        for name, axis in zip(_names(self, len(axes)), axes, strict=True):
            counts = given[axis], shape[axis], self.before[axis]
            if axis < len(shape) - 1:
                made = replace(stream, pixels=stream.pixels // given[axis] * shape[axis])
                beats, (old, new, before) = prod(shape[axis + 1 : -1]) * stream.pixel_beats, counts
            else:
                made = replace(stream, channels=self.channels)
                beats, (old, new, before) = 1, (count // fold.pe for count in counts)
            sweep = SlidingWindow((1, old), (1, new), before=(0, before), fill=self.fill)
            unit = interconnect.window(
                name, stream, sweep, part, beats=beats, style=fold.window_style
            )
            units.append(replace(unit, gives=made))
            stream = made
        return units


@dataclass(frozen=True)
class Replay:
    """One pass through a window, whose every pixel is `inner` pixels of the stream."""

    inner: int
    sweep: SlidingWindow = field(default_factory=SlidingWindow)
    repeats: int = 1


@dataclass(frozen=True, eq=False)
class Reorder(Layer):
    """Nearest upsampling or a transpose: runs of `depth` elements, read again or out of turn."""

    depth: int
    replays: tuple[Replay, ...]

    settings = ("pe", "window_style")

    @property
    def channels(self) -> int:
        return self.depth

    def cycles(self, fold: Fold) -> int:
        return Stream.of(self.node, fold.pe, channels=self.depth).beats

    def units(self, fold: Fold, part: Part) -> list[Unit]:
        stream, units = Stream.of(self.inputs[0], fold.pe, channels=self.depth), []
        for name, replay in zip(_names(self, len(self.replays)), self.replays, strict=True):
            unit = interconnect.window(
                name,
                stream,
                replay.sweep,
                part,
                beats=replay.inner * stream.pixel_beats,
                repeats=replay.repeats,
                style=fold.window_style,
            )
            stream = replace(stream, pixels=stream.pixels * replay.repeats)
            units.append(replace(unit, gives=stream))
        return units


@dataclass(frozen=True, eq=False)
class Pick(Layer):
    """The positions `picks` along an axis of the input, in that order."""

    axis: int
    picks: Array

    settings = ("pe", "window_style")

    @property
    def channels(self) -> int:
        """Channels that are picked go one by one."""
        shape = shape_of(self.inputs[0])
        return shape[-1] if self.axis < len(shape) - 1 else 1

    def _streams(self, fold: Fold) -> tuple[Stream, ...]:
        ends = *self.inputs, self.node
        coding = Encoding.of(self.inputs[0].range)
        return tuple(Stream.of(x, fold.pe, coding, self.channels) for x in ends)

    def cycles(self, fold: Fold) -> int:
        return max(stream.beats for stream in self._streams(fold))

    def units(self, fold: Fold, part: Part) -> list[Unit]:
        (given, made), picks = self._streams(fold), self.picks
        *outer, items = shape_of(self.inputs[0])[: self.axis + 1]
        beats = given.beats // (prod(outer) * items)
        # After each pick, the first item that one of the later picks needs.
        kept = np.append(np.minimum.accumulate(picks[::-1])[::-1][1:], items)
        bits = clog2(2 * items * beats) + 1

        def pattern() -> AccessPattern:
            steps = np.arange(len(picks) * beats)
            needs = np.full(items * beats, len(steps))
            np.minimum.at(needs, picks[steps // beats] * beats + steps % beats, steps)
            needs = np.minimum.accumulate(needs[::-1])[::-1]
            frees = (np.searchsorted(kept, np.arange(items), "right") + 1) * beats - 1
            return AccessPattern(len(steps), None, (needs,), (frees.repeat(beats),)).repeated(
                prod(outer)
            )

        def images() -> dict[str, str]:
            jumps = (np.diff(picks, append=items + picks[0]) - 1) * beats + 1
            freed = np.diff(kept, prepend=0) * beats
            return {f"{self.name}.mem": hex_words(np.stack([jumps, freed], 1), bits)}

        parameters: dict[str, Parameter] = {"WIDTH": given.width, "BEATS": beats, "ITEMS": items}
        parameters |= {"PICKS": len(picks), "FIRST": int(picks[0]), "FILE": f"{self.name}.mem"}
        _, order = costs.rom(part, 2 * bits, len(picks), "distributed")
        return [
            Unit(
                self.name,
                "nk_pick",
                parameters,
                takes=(given,),
                gives=made,
                latency=1,
                pattern=pattern,
                resources=order
                + costs.logic(part, 4 * bits, 2 * bits)
                + costs.counters(part, beats),
                ring=RingBuffer(fold.window_style, least_depth=2 * beats, power_of_two=True),
                images=images,
            )
        ]


@dataclass(frozen=True, eq=False)
class Slice(Layer):
    """`kept` has the positions that stay along each axis of the input."""

    kept: tuple[range, ...]

    @property
    def channels(self) -> int:
        return shape_of(self.inputs[0])[-1]

    def legal_pe(self) -> Sequence[int]:
        """A beat must be kept or dropped whole, unless it holds all the channels."""
        kept = self.kept[-1]
        if len(kept) == self.channels:
            return super().legal_pe()
        if kept.step > 1:
            return (1,)
        return (*divisors(gcd(kept.start, kept.stop, self.channels)), self.channels)

    def useful_pe(self) -> Sequence[int]:
        return super().useful_pe() if len(self.kept[-1]) == self.channels else self.legal_pe()

    def cycles(self, fold: Fold) -> int:
        return Stream.of(self.inputs[0], fold.pe).beats

    def units(self, fold: Fold, part: Part) -> list[Unit]:
        stream, shape = Stream.of(self.inputs[0], fold.pe), shape_of(self.inputs[0])
        axes = [axis for axis, kept in enumerate(self.kept) if len(kept) < shape[axis]]
        units = []
        for name, axis in zip(_names(self, len(axes)), axes, strict=True):
            kept, pe = self.kept[axis], fold.pe
            if axis < len(shape) - 1:
                made = replace(stream, pixels=stream.pixels // shape[axis] * len(kept))
                beats = prod(shape[axis + 1 : -1]) * stream.pixel_beats
                units.append(_select(name, stream, made, part, kept, shape[axis], beats))
            elif pe == self.channels:
                made = replace(stream, channels=len(kept), lanes=len(kept))
                units.append(_select(name, stream, made, part, range(1), 1, lane=kept.start))
            else:
                made = replace(stream, channels=len(kept))
                kept = range(kept.start // pe, kept.stop // pe, kept.step)
                units.append(_select(name, stream, made, part, kept, stream.pixel_beats))
            stream = made
        return units


def _names(layer: Layer, count: int) -> list[str]:
    """For a chain of units, the last of which has the layer's name."""
    return [*(f"{layer.name}_inner_{i}" for i in range(count - 1)), layer.name]


def _select(
    name: str,
    given: Stream,
    made: Stream,
    part: Part,
    kept: range,
    items: int,
    beats: int = 1,
    lane: int = 0,
) -> Unit:
    def pattern() -> AccessPattern:
        steps = np.arange(items * beats).reshape(items, beats)
        return AccessPattern(steps.size, steps[kept].reshape(-1)).repeated(
            given.beats // steps.size
        )

    parameters: dict[str, Parameter] = {"IN_WIDTH": given.width, "OUT_WIDTH": made.width}
    parameters |= {"OFFSET": lane * given.coding.bits, "BEATS": beats, "ITEMS": items}
    parameters |= {"FIRST": kept[0], "STEP": kept.step, "LAST": kept[-1]}
    used = costs.logic(part, 4, made.width) + costs.counters(part, beats, items, items)
    return Unit(name, "nk_select", parameters, (given,), made, 1, used, pattern)


@dataclass(frozen=True, eq=False)
class Concat(Layer):
    """A pixel is `pieces[i]` channels of each input. They take turns, or go side by side."""

    pieces: tuple[int, ...]

    @property
    def channels(self) -> int:
        return sum(self.pieces)

    def legal_pe(self) -> Sequence[int]:
        return (*divisors(gcd(*self.pieces)), self.channels)

    def useful_pe(self) -> Sequence[int]:
        return self.legal_pe()

    def cycles(self, fold: Fold) -> int:
        return Stream.of(self.node, fold.pe, channels=self.channels).beats

    def units(self, fold: Fold, part: Part) -> list[Unit]:
        coding, count = Encoding.of(self.node.range), len(self.pieces)
        made = Stream.of(self.node, fold.pe, coding, self.channels)
        takes = tuple(Stream(made.pixels, n, min(fold.pe, n), coding) for n in self.pieces)
        parameters: dict[str, Parameter] = {"INPUTS": count, "WIDTH": made.width}
        if fold.pe == self.channels:
            used = costs.logic(part, 3, made.width)
            return [Unit(self.name, "nk_join", parameters, takes, made, 1, used)]
        parameters["BEATS"] = beats = tuple(x.pixel_beats for x in takes)

        def pattern() -> AccessPattern:
            turns = tuple(np.split(np.arange(made.pixel_beats), np.cumsum(beats)[:-1]))
            return AccessPattern(made.pixel_beats, None, turns, turns).repeated(made.pixels)

        used = costs.logic(part, made.width * ceil_div(count, 3) + 3 * count, made.width)
        used += costs.counters(part, *beats)
        return [Unit(self.name, "nk_concat", parameters, takes, made, 1, used, pattern)]
