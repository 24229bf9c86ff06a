"""A plan becomes a folder that builds with `make`, and that Python can open."""

import hashlib
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from netkiln.codegen import interface
from netkiln.ir import Graph
from netkiln.ir.conditions import Condition
from netkiln.ir.errors import BuildError
from netkiln.runtime import toolchain
from netkiln.runtime.build import Runner
from netkiln.runtime.native import NativeRunner
from netkiln.runtime.templates import render, source
from netkiln.targets.cpu.isa import InstructionSet, selector

_PACKAGE = "netkiln.targets.cpu"
_LIBRARY = "nk_library.c"
_LIBRARY_HEAD = """\
/* The small files of the library that Python loads, joined so that they cost one compiler run. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
"""
_INCLUDE = re.compile(r'^#(?:include|define \w+) "([\w./]+\.h)"$', re.MULTILINE)


def export(
    graph: Graph,
    plan: Mapping[str, str],
    weights: bytes,
    *,
    isa: InstructionSet,
    threads: int,
    statuses: Sequence[str | Condition],
    kernels: int,
    workspace: int | None = None,
    name: str | None = None,
) -> tuple[dict[str, str | bytes], dict[str, Any]]:
    """The files and recipe of a build. `plan` defines what `nk_model.h` asks of it.

    `workspace` is the plan's, where that is fixed: it becomes a constant in the header.
    """
    model = interface.Interface(graph, statuses, taken=plan, name=name, checks_cpu=True)
    pool = ["threads.c"] * (threads > 1)
    units = [path for path in plan if path.endswith(".c")]
    files = model.files(weights, threads, workspace) | dict(plan)
    files |= {"nk_isa.h": selector(isa.lanes)} | {
        path: source(_PACKAGE, f"c/{path}") for path in pool
    }
    files |= _headers(files)
    files["Makefile"] = render(
        _PACKAGE,
        "c/Makefile.j2",
        name=model.name,
        flags=shlex.join([*isa.flags, "-fPIC", *["-pthread"] * (threads > 1)]),
        headers=[path for path in files if path.endswith(".h")],
        sources=[*units, *pool, *interface.SOURCES],
    )
    smallest, *others = sorted(units, key=lambda path: len(plan[path]))
    joined = ["nk_model.c", "nk_python.c", *pool, smallest]
    files[_LIBRARY] = _LIBRARY_HEAD + "".join(f'#include "{path}"\n' for path in joined)
    library = {"sources": [_LIBRARY, *others], "joined": joined, "flags": list(isa.flags)}
    return files, model.recipe(weights, kernels) | library | {"threads": threads}


def _headers(files: Mapping[str, str | bytes]) -> dict[str, str]:
    """Those of this package's headers that `files` include, directly or not."""
    found, waiting = {}, [(path, text) for path, text in files.items() if isinstance(text, str)]
    for path, text in waiting:
        for name in _INCLUDE.findall(text):
            header = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
            if header not in found and name not in files and header not in files:
                found[header] = source(_PACKAGE, f"c/{header}")
                waiting.append((header, found[header]))
    return found


def open(folder: Path, recipe: Mapping[str, Any], flags: Sequence[str]) -> Runner:
    """Compile the build in `folder` with `flags`, or find it in the cache, and load it."""
    try:
        # The cache does not see C files that another includes, so they enter its key as a flag.
        joined = hashlib.sha256(b"".join((folder / x).read_bytes() for x in recipe["joined"]))
        extra = ["-fvisibility=hidden", f"-DNK_JOINED={joined.hexdigest()}"]
        library = toolchain.shared_library(folder, recipe["sources"], [*flags, *extra])
    except FileNotFoundError as error:
        raise BuildError(f"the build in {folder} is incomplete: {error.filename} is gone") from None
    return NativeRunner(library, folder, recipe)
