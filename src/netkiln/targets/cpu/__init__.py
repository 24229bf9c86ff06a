"""The cpu target: standalone C, vectorised and threaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from netkiln.codegen import c
from netkiln.ir import Graph, Node
from netkiln.ops.control import within_bodies
from netkiln.runtime.build import Build, Runner
from netkiln.runtime.toolchain import cpu_features
from netkiln.targets.cpu import export, isa, lowering
from netkiln.targets.cpu.machine import Machine
from netkiln.targets.cpu.options import Options
from netkiln.targets.cpu.plan import Plan

__all__ = ["Options", "compile", "lower", "open", "supports"]


def supports(node: Node) -> str | None:
    return c.lacks(x.dtype for x in (node, *node.inputs))


def lower(graph: Graph, options: Options) -> Graph:
    machine = Machine.of(options, graph)
    return within_bodies(graph, lambda part: lowering.lower(part, machine))


def compile(graph: Graph, options: Options) -> Build:
    chosen, lowered = Machine.of(options, graph), lower(graph, options)
    plan = Plan(lowered, chosen)
    workspace = None if plan.arena.slots else plan.arena.fixed
    files, recipe = export.export(
        lowered,
        plan.files(),
        plan.weights,
        isa=chosen.isa,
        threads=chosen.threads,
        statuses=plan.statuses,
        kernels=len(plan.steps),
        workspace=workspace,
        name=options.name,
    )
    report = {
        "isa": chosen.isa.name,
        "threads": chosen.threads,
        "precision": chosen.precision,
        "workspace_bytes": workspace,
        "weight_bytes": len(plan.weights),
        "layers": plan.layers(),
    }
    recipe["sample_threads"] = chosen.threads if plan.is_serial else 1
    return Build(files, recipe | {"features": sorted(chosen.isa.features)}, report)


def open(folder: Path, recipe: Mapping[str, Any]) -> Runner:
    """The sources suit every processor: one without the build's features uses its own."""
    at_home = set(recipe["features"]) <= cpu_features()
    return export.open(folder, recipe, recipe["flags"] if at_home else isa.find("native").flags)
