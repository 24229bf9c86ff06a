"""The report's picture of a model: a box for each run of nodes that one layer computes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from netkiln.report import graph_layout
from netkiln.report.graph_layout import BOX_HEIGHT, BOX_WIDTH

Step = Mapping[str, Any]

MAX_DRAWN = 4000
_DEEPEST = 0.65


@dataclass(eq=False)
class Box:
    """`layer` numbers the costliest row named after it, or else that does some of its work."""

    steps: list[Step]
    layer: int | None
    on_host: bool
    reads: list["Box"] = field(default_factory=list)

    @property
    def is_end(self) -> bool:
        return self.steps[0]["kind"] in ("input", "output")


def picture(
    outline: Mapping[str, Any], report: Mapping[str, Any], costs: Sequence[float]
) -> tuple[list[dict[str, Any]], graph_layout.Drawing] | None:
    """None if there is too much to draw."""
    boxes = _boxes(outline, report, costs)
    if len(boxes) > MAX_DRAWN:
        return None
    number = {box: i for i, box in enumerate(boxes)}
    drawing = graph_layout.draw([sorted({number[x] for x in box.reads}) for box in boxes])
    most = max(costs, default=0) or 1
    return [_look(box, costs, most) for box in boxes], drawing


def _look(box: Box, costs: Sequence[float], most: float) -> dict[str, Any]:
    """A box's texts, cut to fit, and the attributes of its SVG elements."""
    group = {"class": "end" if box.is_end else "host" if box.on_host else ""}
    shape = {"width": BOX_WIDTH, "height": BOX_HEIGHT, "rx": BOX_HEIGHT // 2 if box.is_end else 5}
    rectangles: list[Mapping[str, object]] = [shape]
    if box.layer is not None:
        group["href"] = f"#layer-{box.layer}"
        heat = round(_DEEPEST * costs[box.layer] / most, 2)
        rectangles.append({**shape, "class": "heat", "opacity": heat})
    name = box.steps[0]["name"]
    caption = box.steps[0]["type"] if box.is_end else ", ".join(x["kind"] for x in box.steps)
    return {
        "steps": box.steps,
        "group": group,
        "rectangles": rectangles,
        "middle": BOX_WIDTH // 2,
        "name": name if len(name) <= 27 else f"{name[:13]}…{name[-13:]}",
        "caption": caption if len(caption) <= 31 else f"{caption[:30]}…",
    }


def _boxes(
    outline: Mapping[str, Any], report: Mapping[str, Any], costs: Sequence[float]
) -> list[Box]:
    cheapest_first = sorted(range(len(costs)), key=costs.__getitem__)
    layers = {name: i for i in cheapest_first for name in report["layers"][i]["sources"]}
    layers |= {report["layers"][i]["name"]: i for i in cheapest_first}
    hosted, weighted = set(report.get("host_nodes", ())), {w["name"] for w in outline["weights"]}
    readers = Counter(i for step in outline["steps"] for i in step["reads"])
    homes: list[Box] = []
    for step in outline["steps"]:
        layer = layers.get(step["name"])
        box = Box([step], layer, step["name"] in hosted, [homes[i] for i in step["reads"]])
        alone = [homes[i] for i in step["reads"] if readers[i] == 1]
        joinable = (x for x in alone if _continues(x, box, len(alone) == len(box.reads) == 1))
        if box.is_end:
            box.layer, box.on_host = None, False
        elif step["name"] not in weighted and (home := next(joinable, None)):
            home.steps.append(step)
            home.reads += (x for x in box.reads if x is not home)
            box = home
        homes.append(box)
    return list(dict.fromkeys(reversed(homes)))[::-1]


def _continues(first: Box, second: Box, in_line: bool) -> bool:
    """A node that no layer names was folded away, and goes with the one before it."""
    if first.is_end or first.on_host != second.on_host:
        return False
    return in_line if second.layer is None else first.layer == second.layer
