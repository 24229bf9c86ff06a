"""`report.html`: a build on one page, which needs no network and runs no script."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from netkiln.driver import outline, profiling, targets
from netkiln.driver.executable import Executable
from netkiln.hardware import parts
from netkiln.ir import Array
from netkiln.report import graph_layout, graph_view, pages
from netkiln.report.terminal import duration, size
from netkiln.runtime import folder

PATH = folder.PAGE

#: These have columns of their own, or belong to the cost.
_OWN_COLUMNS = ("name", "kind", "sources", "output", "cycles", "flops")
_SETTINGS = ("isa", "threads", "arch", "precision", "part", "clock_mhz")
_COSTLIEST = 5
_PROFILE_SECONDS = 0.05


@dataclass(frozen=True)
class Costs:
    """What each layer costs, in the best measure that there is."""

    measure: str
    values: Sequence[float]
    texts: Sequence[str]

    @staticmethod
    def of(layers: Sequence[Mapping[str, Any]], seconds: Sequence[float] = ()) -> "Costs":
        if seconds:
            return Costs("time", seconds, list(map(duration, seconds)))
        key = "cycles" if any("cycles" in row for row in layers) else "flops"
        counts = [row.get(key) or 0 for row in layers]
        return Costs(key.replace("flops", "operations"), counts, [f"{n:,}" for n in counts])

    @property
    def costliest(self) -> list[int]:
        order = sorted(range(len(self.values)), key=lambda i: -self.values[i])
        return [i for i in order[:_COSTLIEST] if self.values[i]]


def page(
    built: Executable, checks: Sequence[Any] = (), feed: Mapping[str, Array] | None = None
) -> str:
    """`checks` are the rows of a verification. With a `feed`, a software build is timed on it.

    A build from before outlines has none, and its page has no graph and no weights.
    """
    report, path = built.report, built.entry.path / outline.PATH
    model = json.loads(path.read_bytes()) if path.exists() else None
    layers, seconds = report["layers"], []
    if feed is not None and built.manifest.target not in targets.HARDWARE:
        seconds = profiling.layer_seconds(built.runner.profile, feed, _PROFILE_SECONDS)
    costs = Costs.of(layers, seconds)
    columns = dict.fromkeys(key for row in layers for key in row if key not in _OWN_COLUMNS)
    return pages.render(
        "report.html.j2",
        report=report,
        signature=folder.signature(built.manifest.inputs, built.manifest.outputs),
        checks=checks,
        seconds=seconds,
        feed=feed,
        settings={key: cell(report[key]) for key in _SETTINGS if report.get(key) is not None},
        figures=figures(report, seconds),
        costs=costs,
        total=sum(costs.values) or 1,
        most=max(costs.values, default=0) or 1,
        columns=list(columns),
        usage=usage(report),
        weights=model["weights"] if model else [],
        picture=model and graph_view.picture(model, report, costs.values),
        box=(graph_layout.BOX_WIDTH, graph_layout.BOX_HEIGHT),
        cell=cell,
        heading=heading,
    )


def figures(report: Mapping[str, Any], seconds: Sequence[float] = ()) -> list[tuple[str, ...]]:
    """The headline figures: what each is, its value, and a remark."""
    found: list[tuple[str, ...]] = []
    if seconds:
        found.append(("Time", duration(sum(seconds)), "in the kernels, as measured"))
    predicted, measured = report.get("predicted", {}), report.get("measured", {})
    counted, hertz = predicted | measured, report["clock_mhz"] * 1e6 if predicted else 0

    def origin(key: str) -> str:
        return f"in simulation; {predicted[key]:,} predicted" if key in measured else "predicted"

    if key := next((k for k in ("interval_cycles", "cycles") if counted.get(k)), None):
        core, host = counted[key] / hertz, report.get("host_seconds", 0)
        if host:
            remark = f"the whole model, with roughly {duration(host)} a frame on a desktop host"
            found.append(("Throughput", frame_rate(core + host), remark))
        title = "Hardware alone" if host or report.get("host_nodes") else "Throughput"
        found.append((title, frame_rate(core), f"{counted[key]:,} cycles a frame, {origin(key)}"))
    if cycles := counted.get("latency_cycles"):
        remark = f"{cycles:,} cycles, {origin('latency_cycles')}"
        title = "Hardware latency" if report.get("host_seconds") else "Latency"
        found.append((title, duration(cycles / hertz), remark))
    if moved := counted.get("dram_bytes"):
        found.append(("DRAM traffic", size(moved), "for each frame"))
    if "weight_bytes" in report:
        workspace = report.get("workspace_bytes")
        rest = "that grows with the open sizes" if workspace is None else f"of {size(workspace)}"
        found.append(("Weights", size(report["weight_bytes"]), f"with a workspace {rest}"))
    return found


def frame_rate(seconds: float) -> str:
    return f"{1 / seconds:,.{int(seconds > 0.01)}f} frames/s"


def usage(report: Mapping[str, Any]) -> list[tuple[str, float, float, float]]:
    """For each kind of resource: its name, how much is used and is there, and the share."""
    if "resources" not in report:
        return []
    offered = parts.find(report["part"]).resources
    shares, there = parts.Resources(**report["resources"]).shares(offered), offered.as_dict()
    used = report["resources"].items()
    return [(kind.upper(), n, there[kind], shares[kind]) for kind, n in used if n or there[kind]]


def heading(key: str) -> str:
    return key.replace("_", " ").capitalize().replace("Dram", "DRAM")


def cell(value: Any) -> str:
    """Any value of a report, in a few words."""
    match value:
        case dict():
            return ", ".join(f"{key}={cell(x)}" for key, x in value.items() if x)
        case list():
            return ", ".join(map(cell, value))
        case bool() | None:
            return "yes" if value else ""
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return str(value)
