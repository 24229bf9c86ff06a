"""A plan becomes a folder that builds with `make` or CMake, and that Python can open."""

import shlex

from netkiln.codegen import interface
from netkiln.ir import Graph
from netkiln.runtime.build import Build
from netkiln.runtime.templates import source
from netkiln.targets.cuda.code import render
from netkiln.targets.cuda.kernels.tiles import MAX_SHARES
from netkiln.targets.cuda.options import FAMILIES, Options
from netkiln.targets.cuda.plan import CONTROL_BYTES, STATUSES, Plan

#: Some shapes leave variables of a template unused, and sums that must wrap are unsigned (68).
_FLAGS = ("-O3", "-std=c++17", "-fmad=false", "-diag-suppress=68,177,550")
_VERBATIM = ("nk_device.cu", "nk_kernels.cuh", "nk_product.cuh", "nk_ptx.cuh", "nk_runtime.cu")


def build(graph: Graph, options: Options) -> Build:
    """`graph` has been lowered."""
    plan = Plan(graph, options.precision)
    own = plan.files()
    model = interface.Interface(
        graph, plan.statuses, taken=("cuda.h", "cuda_runtime.h"), name=options.name
    )
    statuses = {name: i for i, name in enumerate(STATUSES, model.first_plan_status)}
    files = model.files(plan.weights, workspace=plan.workspace) | own
    files |= {name: source(__package__, f"cuda/{name}") for name in _VERBATIM}
    files["nk_runtime.h"] = render(
        "nk_runtime.h.j2",
        name=model.name,
        weight_bytes=len(plan.weights),
        max_shares=MAX_SHARES,
        control_bytes=CONTROL_BYTES,
        checks=plan.checks,
        replayable=plan.replayable,
        statuses=statuses,
    )
    files[f"{model.name}_cuda.h"] = render(
        "public.h.j2",
        name=model.name,
        statuses=statuses,
        waits=plan.checks or not plan.replayable,
    )
    project = {
        "name": model.name,
        "arch": options.arch,
        "families": FAMILIES,
        "sources": [*own, "nk_runtime.cu", *interface.SOURCES],
    }
    files["Makefile"] = render(
        "Makefile.j2",
        flags=shlex.join([*_FLAGS, "-Xcompiler", "-fPIC"]),
        headers=[path for path in files if path.endswith((".h", ".cuh"))],
        **project,
    )
    files["CMakeLists.txt"] = render(
        "CMakeLists.txt.j2",
        flags=_FLAGS,
        public_headers=[f"{model.name}.h", f"{model.name}_cuda.h"],
        **project,
    )
    library = {
        "sources": [*own, "nk_runtime.cu", "nk_model.c", "nk_python.c"],
        "flags": [*_FLAGS, "-DNK_PYTHON"],
        "arch": options.arch,
        "gpu_statuses": [*statuses.values()],
    }
    report = {
        "arch": options.arch,
        "precision": options.precision,
        "workspace_bytes": plan.workspace,
        "weight_bytes": len(plan.weights),
        "layers": plan.layers(),
    }
    return Build(files, model.recipe(plan.weights, len(plan.steps)) | library, report)
