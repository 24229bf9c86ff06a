"""Running each unit of a hardware build alone, on the reference's tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

from netkiln import reference
from netkiln.driver import hardware_build, targets
from netkiln.driver.partition import Partition
from netkiln.ir import Array
from netkiln.verification import tolerances
from netkiln.verification.results import Difference, Row


def rows(parts: Partition, name: str, options: Any, feed: Mapping[str, Array]) -> Iterator[Row]:
    """A row for each unit that the target can run alone, on its values and its cycles."""
    target = targets.find(name)
    if not hasattr(target, "run_units"):
        return
    settings, tensors = iter(hardware_build.core_options(parts, name, options)), dict(feed)
    for segment in parts.segments:
        graph = segment.graph
        values = dict(reference.trace(graph, {key: tensors[key] for key in graph.inputs}))
        tensors |= {key: values[node] for key, node in graph.outputs.items()}
        for unit in () if segment.on_host else target.run_units(graph, next(settings), values):
            found = tolerances.compare(unit.value, values[unit.node], 0)
            if found.ok and abs(unit.measured_cycles - unit.predicted_cycles) > unit.slack:
                counts = f"{unit.measured_cycles:,} cycles, but {unit.predicted_cycles:,}"
                found = tolerances.Distance(0.0, False, f"takes {counts} were predicted")
            stage, node = f"unit {unit.name}", unit.node
            wrong = Difference(stage, node.name or unit.name, node.label, found.error, found.detail)
            yield Row(stage, found.error, None if found.ok else wrong)
