"""The points of an exploration as a table, and as a page that plots them and needs no network."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from netkiln.report import pages
from netkiln.report.build_page import frame_rate


def table(found: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Headings, with `>` before those of numbers, and a row for each point."""
    kinds = _kinds(found)
    headings = [">point", "design", ">cycles", ">frames/s", *(f">{k.upper()}" for k in kinds)]
    rows = [
        [
            str(number),
            point["label"],
            f"{point['cycles']:,}",
            f"{point['frames_per_second']:,.{int(point['frames_per_second'] < 100)}f}",
            *(f"{point['resources'][kind]:,}" for kind in kinds),
            f"{point['share']:.0%}",
            "does not fit" if point["share"] > 1 else "" if point["efficient"] else "dominated",
        ]
        for number, point in enumerate(found["points"], 1)
    ]
    return [*headings, f">of {found['part']}", ""], rows


def host_limit(found: Mapping[str, Any]) -> str:
    if not (seconds := found["host_seconds"]):
        return ""
    limit = f"The host's share holds the whole model to roughly {frame_rate(seconds)}."
    return f"{limit} These figures are for the hardware alone."


def page(found: Mapping[str, Any], command: str) -> str:
    """`command` is the one that builds a point."""
    headings, rows = table(found)
    styles = ["number" if x.startswith(">") else "" for x in headings]
    rates = _Axis([point["frames_per_second"] for point in found["points"]], 250, -230)
    points, plots = [], []
    for point, row in zip(found["points"], rows, strict=True):
        style = "bad" if point["share"] > 1 else "efficient" if point["efficient"] else "dominated"
        mark = {"style": style, "y": rates.at(point["frames_per_second"]), "rate": row[3]}
        cells = zip(row, styles, strict=True)
        points.append(point | mark | {"cells": cells, "row_style": style if row[-1] else ""})
    for kind in _kinds(found):
        used, limit = [point["resources"][kind] for point in points], found["available"][kind]
        near = bool(limit) and limit <= 4 * max(used)
        axis = _Axis(used + [limit] * near, 56, 300)
        plots.append((kind.upper(), axis, near and axis.at(limit), zip(used, points, strict=True)))
    titles = zip((x.lstrip(">") for x in headings), styles, strict=True)
    values = {**found, "headings": titles, "points": points, "rates": rates, "plots": plots}
    return pages.render("tradeoffs.html.j2", **values, command=command, note=host_limit(found))


def _kinds(found: Mapping[str, Any]) -> list[str]:
    return [k for k in found["available"] if any(p["resources"][k] for p in found["points"])]


class _Axis:
    """A logarithmic axis between round numbers. A zero lies at its start."""

    def __init__(self, values: Sequence[float], start: int, length: int) -> None:
        low, high = min(n for n in values if n), max(values)
        low /= 1 if all(values) else 4
        decades = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
        steps = (1, 2, 5) if high / low < 50 else (1,)
        marks = [step * 10.0**decade for decade in decades for step in steps]
        first, last = max(n for n in marks if n <= low), min(n for n in marks if n > high)
        self._ends, self._start, self._length = (first, last), start, length
        self.ticks = {self.at(n): _short(n) for n in marks if first <= n <= last}
        if not all(values):
            self.ticks[start] = "0"

    def at(self, value: float) -> float:
        """The pixel at which `value` lies."""
        first, last = self._ends
        share = math.log(max(value, first) / first) / math.log(last / first)
        return round(self._start + self._length * share, 1)


def _short(n: float) -> str:
    return f"{n / 1e6:g}M" if n >= 1e6 else f"{n / 1e3:g}k" if n >= 1e3 else f"{n:g}"
