"""A build for several instruction sets: a plan for each of those levels, and C that picks one."""

from collections.abc import Mapping, Sequence

from netkiln.runtime.templates import render
from netkiln.targets.cpu.isa import InstructionSet, chooser, selector

SOURCE = "nk_dispatch.c"


def renamed(path: str, isa: InstructionSet) -> str:
    return f"nk_{isa.name}_{path.removeprefix('nk_')}"


def level_plan(plan: Mapping[str, str], isa: InstructionSet) -> dict[str, str]:
    """The files of a plan, so that they can lie beside the other levels'."""
    head = f'#include "nk_{isa.name}.h"\n'
    return {renamed(path, isa): head + text for path, text in plan.items()}


def files(levels: Sequence[InstructionSet], name: str) -> dict[str, str]:
    """What stands between the interface of the model `name` and its levels, best first."""
    headers = {
        f"nk_{x.name}.h": render(
            __package__, "c/level.h.j2", name=name, level=x.name, selector=selector(x.lanes)
        )
        for x in levels
    }
    picker = render(__package__, "c/dispatch.c.j2", levels=[x.name for x in levels])
    return headers | {"nk_isa.h": chooser(levels), SOURCE: picker}
