"""FPGAs, and the resources that they offer and designs take."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from math import inf
from typing import Literal

from netkiln.ir.errors import OptionError


@dataclass(frozen=True)
class Resources:
    """A block RAM of 18 Kibit, which is the only kind that an ECP5 has, counts as half."""

    lut: float = 0
    ff: float = 0
    bram36: float = 0
    uram: float = 0
    dsp: float = 0

    def __add__(self, other: Resources) -> Resources:
        return Resources(
            self.lut + other.lut,
            self.ff + other.ff,
            self.bram36 + other.bram36,
            self.uram + other.uram,
            self.dsp + other.dsp,
        )

    def __sub__(self, other: Resources) -> Resources:
        return self + other * -1

    def __mul__(self, factor: float) -> Resources:
        return Resources(*(count * factor for count in vars(self).values()))

    def shares(self, budget: Resources) -> dict[str, float]:
        """How much of each of `budget`'s resources these take; 1 is all of it."""
        have, used = vars(budget), vars(self).items()
        return {k: n / have[k] if have[k] > 0 else inf if n else 0.0 for k, n in used}

    def fits(self, budget: Resources) -> bool:
        return max(self.shares(budget).values()) <= 1

    def excess(self, budget: Resources) -> str:
        """What does not fit, as in `312 DSP of 220`; empty if all does."""
        used, have = self.as_dict(), budget.as_dict()
        over = (kind for kind, share in self.shares(budget).items() if share > 1)
        return ", ".join(f"{used[kind]:,} {kind.upper()} of {have[kind]:,}" for kind in over)

    def as_dict(self) -> dict[str, float]:
        """For a report: whole numbers, and halves of block RAMs."""
        whole: dict[str, float] = {kind: round(count) for kind, count in vars(self).items()}
        halves = round(2 * self.bram36)
        return whole | {"bram36": halves / 2 if halves % 2 else halves // 2}

    def __str__(self) -> str:
        return ", ".join(f"{n:,} {kind.upper()}" for kind, n in self.as_dict().items() if n)


@dataclass(frozen=True)
class Part:
    """`family` is Yosys's name for it. `device` is the full name, as on a common board."""

    name: str
    family: Literal["xc7", "xcup", "ecp5"]
    resources: Resources
    device: str

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def lut_inputs(self) -> int:
        return 4 if self.family == "ecp5" else 6

    @property
    def multiplier(self) -> tuple[int, int]:
        """The widths of the signed operands of one DSP block."""
        return {"xc7": (25, 18), "xcup": (27, 18), "ecp5": (18, 18)}[self.family]

    @property
    def is_zynq(self) -> bool:
        return self.name.startswith(("xc7z", "xczu", "xck"))


_TABLE = (
    Part("xc7z010", "xc7", Resources(17_600, 35_200, 60, 0, 80), "xc7z010clg400-1"),
    Part("xc7z020", "xc7", Resources(53_200, 106_400, 140, 0, 220), "xc7z020clg400-1"),
    Part("xc7z045", "xc7", Resources(218_600, 437_200, 545, 0, 900), "xc7z045ffg900-2"),
    Part("xc7a35t", "xc7", Resources(20_800, 41_600, 50, 0, 90), "xc7a35tcsg324-1"),
    Part("xc7a100t", "xc7", Resources(63_400, 126_800, 135, 0, 240), "xc7a100tcsg324-1"),
    Part("xczu3eg", "xcup", Resources(70_560, 141_120, 216, 0, 360), "xczu3eg-sbva484-1-e"),
    Part("xck26", "xcup", Resources(117_120, 234_240, 144, 64, 1248), "xck26-sfvc784-2LV-c"),
    Part("xczu7ev", "xcup", Resources(230_400, 460_800, 312, 96, 1728), "xczu7ev-ffvc1156-2-e"),
    Part("xczu9eg", "xcup", Resources(274_080, 548_160, 912, 0, 2520), "xczu9eg-ffvb1156-2-e"),
    Part("xczu28dr", "xcup", Resources(425_280, 850_560, 1080, 80, 4272), "xczu28dr-ffvg1517-2-e"),
    Part(
        "xcu250", "xcup", Resources(1_728_000, 3_456_000, 2688, 1280, 12288), "xcu250-figd2104-2L-e"
    ),
    Part("ecp5-25f", "ecp5", Resources(24_288, 24_288, 28, 0, 28), "LFE5U-25F-8BG381C"),
    Part("ecp5-45f", "ecp5", Resources(43_848, 43_848, 54, 0, 72), "LFE5U-45F-8BG381C"),
    Part("ecp5-85f", "ecp5", Resources(83_640, 83_640, 104, 0, 156), "LFE5U-85F-8BG381C"),
)
PARTS = {part.name: part for part in _TABLE}
DEFAULT = "xczu3eg"


def find(name: object) -> Part:
    """The part called `name`, in any letter case. A full name sets its package and speed grade."""
    text = name.lower() if isinstance(name, str) else ""
    if part := PARTS.get("ecp5-85f" if text == "ecp5" else text):
        return part
    if ecp5 := re.fullmatch(r"lfe5u(?:m|m5g)?-([248]5f)(-[678][a-z0-9]*)?", text):
        part = PARTS[f"ecp5-{ecp5[1]}"]
        return replace(part, name=text, device=text.upper()) if ecp5[2] else part
    for part in _TABLE:
        if part.family != "ecp5" and re.fullmatch(f"{part.name}-?[a-z]+[0-9]+-[a-z0-9-]+", text):
            return replace(part, name=text, device=str(name))
    raise OptionError(f"there is no part {name!r}; the parts: {', '.join(PARTS)}")


def smallest_holding(used: Resources, family: str) -> Part | None:
    """The smallest part that has room for `used`, of this family or else an UltraScale+."""
    fitting = (x for x in _TABLE if x.family in (family, "xcup") and used.fits(x.resources))
    return min(fitting, key=lambda part: (part.family != family, part.resources.lut), default=None)
