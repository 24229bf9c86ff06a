"""Simulators of a build's RTL, made by Verilator: through the cache, or by the build's Makefile.

`rtl/files.f` lists the RTL by names relative to `rtl/`. Memory images lie there too and are read
when the simulator starts, so designs that differ only in their weights share a simulator.
"""

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from netkiln.runtime import cache, progress, toolchain
from netkiln.runtime.folder import read_file, write
from netkiln.runtime.templates import render, source

HINT = (
    "Simulating RTL needs Verilator 5: `apt install verilator`, `dnf install verilator`, "
    "`brew install verilator` or `conda install -c conda-forge verilator`."
)
_TOOLS_HINT = "Verilator needs make and a C++ compiler: `apt install make g++`."
_STRICT = "sim/strict.cpp"
_HEADERS = ("rtl/*.svh", "rtl/*.vh", "sim/*.svh", "sim/*.h")
_FLAGS = (
    *("--cc", "--exe", "--prefix", "Vtop", "--Mdir", "obj", "-o", "simulator"),
    *("-F", "rtl/files.f", "-Irtl", "-Isim", "-Wno-fatal", "-O3", "--x-assign", "fast"),
    *("-CFLAGS", "-DVL_USER_WARN"),
    # Each C++ file costs a second for its headers, and a long function far more than its pieces.
    *("--output-split", "150000", "--output-split-cfuncs", "2000"),
)


@dataclass(frozen=True)
class Simulator:
    folder: Path
    _entry: cache.Entry

    @property
    def path(self) -> Path:
        return self._entry.path / "simulator"

    def run(self, *arguments: str | os.PathLike[str]) -> str:
        """Run in `rtl/` and return what it printed. A failure is a `BuildError` that quotes it."""
        return toolchain.run_tool([self.path, *arguments], cwd=self.folder / "rtl")


def version() -> str:
    return toolchain.version(_program())


def build(
    folder: Path,
    top: str,
    sources: Sequence[str],
    flags: Sequence[str] = (),
    *,
    trace: bool = False,
    optimize: str = "-O1",
) -> Simulator:
    """The simulator of module `top`, which is the class `Vtop` in C++.

    `sources` are the driver and testbench, relative to `folder`; their headers are in `sim/`.
    `flags` are Verilator's. `trace` allows VCD files, and `optimize` goes to the C++ compiler.
    """
    listed = (f"rtl/{name}" for name in read_file(folder / "rtl/files.f").decode().split())
    headers = (p.relative_to(folder).as_posix() for x in _HEADERS for p in folder.glob(x))
    names = sorted({"rtl/files.f", *listed, *sources, *headers})
    files = {name: read_file(folder / name) for name in names}
    files[_STRICT] = source(__package__, _STRICT).encode()
    arguments = [*_FLAGS, *flags, *["--trace"] * trace, "--top-module", top, *sources, _STRICT]

    def fill(entry: Path) -> None:
        # Verilator's makefiles refuse a path with a space in it, and the cache's may have one.
        with tempfile.TemporaryDirectory(prefix="netkiln-") as name:
            scratch = Path(name)
            write(scratch, files)
            toolchain.run_tool([_program(), *arguments], cwd=scratch)
            _add_runtime(scratch / "obj")
            _make(scratch / "obj", f"OPT_FAST={optimize}")
            shutil.copy(scratch / "obj/simulator", entry)

    texts = (part for file in files.items() for part in file)
    key = cache.key(version(), toolchain.machine(), repr(arguments), optimize, *texts)
    with progress.task("Building the simulator"):
        return Simulator(folder, cache.entry("simulator", key, fill))


def makefile(
    top: str, sources: Sequence[str], check: Sequence[str], flags: Sequence[str] = ()
) -> dict[str, str]:
    """The files with which `make` builds the simulator that `build` would.

    `check` holds the commands of `make check`. In them `$(SIMULATE)` enters `rtl/` and starts the
    simulator, and `obj/` is the place for what they write.
    """
    text = render(
        __package__,
        "sim/Makefile.j2",
        top=top,
        sources=[*sources, _STRICT],
        flags=shlex.join([*_FLAGS, *flags]),
        check=check,
        hint=shlex.quote(HINT),
    )
    return {"Makefile": text, _STRICT: source(__package__, _STRICT)}


def _program() -> str:
    return toolchain.find_tool(os.environ.get("VERILATOR") or "verilator", HINT)


def _make(folder: Path, *arguments: str) -> str:
    command = ["make", "--no-print-directory", "-f", "Vtop.mk", f"-j{toolchain.cores()}"]
    return toolchain.run_tool([*command, *arguments], cwd=folder, hint=_TOOLS_HINT)


def _add_runtime(folder: Path) -> None:
    """Verilator's own library takes longer to compile than a small design, so it is kept."""
    names = re.findall(r"^\s+(verilated\w*) \\$", (folder / "Vtop_classes.mk").read_text(), re.M)
    objects = [f"{name}.o" for name in names]

    def fill(entry: Path) -> None:
        _make(folder, "OPT_GLOBAL=-O1", *objects)
        for name in objects:
            shutil.copy(folder / name, entry)

    commands = _make(folder, "-j1", "--dry-run", *objects).splitlines()
    compiles = (line for line in commands if "verilated" in line)
    kept = cache.entry("verilated", cache.key(version(), toolchain.machine(), *compiles), fill)
    for name in objects:
        shutil.copyfile(kept.path / name, folder / name)
