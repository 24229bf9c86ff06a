"""Running compilers and other tools, and what this machine offers them."""

import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cache as memoize
from pathlib import Path
from typing import TypeAlias

from netkiln.ir.dims import ceil_div
from netkiln.ir.errors import BuildError
from netkiln.runtime import cache, progress

Command: TypeAlias = Sequence[str | os.PathLike[str]]

COMPILER_HINT = "Install gcc or clang (`apt install gcc`), or set CC to a C compiler."
_LINES_SHOWN = 40
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    """How many cores this process may run on, or as many as its container's quota keeps busy."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *_quotas(_GROUPS, _OWN_GROUPS)])


@memoize
def _quotas(root: Path, listing: Path) -> list[int]:
    """The CPU quotas, in whole cores, of this process's control groups and of those above them."""
    found = []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (own := Path(path.lstrip("/")), *own.parents):
            # A group with no quota has no such files, or says "max" or -1.
            with suppress(OSError, ValueError):
                texts = ((root / controllers / group / name).read_text() for name in names)
                quota, period = map(int, " ".join(texts).split())
                found += [ceil_div(quota, period)] * (quota > 0)
    return found


@memoize
def cpu_features() -> frozenset[str]:
    """The CPU's features as Linux names them, such as `avx2`, `avx512f` and `asimd`."""
    if sys.platform == "darwin":
        if platform.machine() == "arm64":
            return frozenset({"fp", "asimd", "asimddp"})
        names = ["machdep.cpu.features", "machdep.cpu.leaf7_features"]
        return frozenset(run_tool(["/usr/sbin/sysctl", "-n", *names]).lower().split())
    with Path("/proc/cpuinfo").open() as lines:
        listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset(listed.partition(":")[2].split())


def machine() -> str:
    """Everything about this machine that native code may depend on."""
    return " ".join([sys.platform, platform.machine(), *sorted(cpu_features())])


def find_tool(name: str | os.PathLike[str], hint: str = "") -> str:
    """The path of a program. `hint` tells the user how to get it, should it be missing."""
    path = shutil.which(os.fspath(name))
    if path is None:
        raise BuildError(f"cannot find the program {os.fspath(name)!r}. {hint}".rstrip())
    return str(Path(path).absolute())


def run_tool(
    command: Command, *, cwd: Path | None = None, hint: str = "", timeout: float | None = None
) -> str:
    """Run a program and return what it printed, on both streams. See `run_tools`."""
    return run_tools([command], cwd=cwd, hint=hint, timeout=timeout)[0]


def run_tools(
    commands: Iterable[Command],
    *,
    cwd: Path | None = None,
    hint: str = "",
    timeout: float | None = None,
) -> list[str]:
    """Run programs, one on each core, and return what each printed.

    Raises `BuildError` if one is missing or fails, or if together they outlast `timeout` seconds.
    Then, and on Ctrl-C, the rest are killed along with their own children.
    """
    waiting = list(enumerate(commands))
    printed = [""] * len(waiting)
    running: dict[int, _Job] = {}
    start = time.monotonic()
    with ExitStack() as cleanup:
        while waiting or running:
            while waiting and len(running) < cores():
                index, command = waiting.pop(0)
                running[index] = _Job(command, cwd, hint, cleanup)
            elapsed = time.monotonic() - start
            time.sleep(min(0.0005 + elapsed / 100, 0.02))
            for index, job in list(running.items()):
                if job.process.poll() is not None:
                    printed[index] = running.pop(index).result()
                elif timeout is not None and elapsed > timeout:
                    raise BuildError(f"{job.name} did not finish within {timeout:g} s")
    return printed


class _Job:
    """A started program, with a process group and a folder for temporary files of its own."""

    def __init__(self, command: Command, cwd: Path | None, hint: str, cleanup: ExitStack) -> None:
        program = find_tool(command[0], hint)
        self.name = Path(program).name
        self.log = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        scratch = tempfile.TemporaryDirectory(prefix="netkiln-", ignore_cleanup_errors=True)
        try:
            self.process = subprocess.Popen(
                [program, *command[1:]],
                cwd=cwd,
                env=os.environ | {"TMPDIR": cleanup.enter_context(scratch)},
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        except OSError as error:
            raise BuildError(f"cannot run {program}: {error.strerror}. {hint}".rstrip()) from None
        cleanup.callback(self.kill)

    def kill(self) -> None:
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def result(self) -> str:
        with self.log:
            self.log.seek(0)
            text = self.log.read().decode(errors="replace")
        if status := self.process.returncode:
            lines = text.splitlines()
            if len(lines) > _LINES_SHOWN:
                lines[_LINES_SHOWN // 2 : -_LINES_SHOWN // 2] = ["..."]
            how = f"exit status {status}" if status > 0 else signal.strsignal(-status)
            raise BuildError("\n".join([f"{self.name} failed ({how})", *lines]))
        return text


def c_compiler() -> list[str]:
    """The command that compiles C: `CC`, which may hold arguments, else `cc`."""
    try:
        name, *arguments = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise BuildError(f"CC is not a command: {error}") from None
    return [find_tool(name, f"netkiln needs a C compiler. {COMPILER_HINT}"), *arguments]


@memoize
def version(*command: str) -> str:
    """What a tool says to `--version`."""
    return run_tool([*command, "--version"]).strip()


def shared_library(folder: Path, sources: Sequence[str], flags: Sequence[str]) -> Path:
    """Compile C files into a library, or find it in the cache.

    `sources` are relative to `folder`, which is also the include path. Only they and the folder's
    headers count towards the key, so the code must not embed any other file.
    """
    compiler = c_compiler()
    common = [*compiler, *flags, "-fPIC", "-pthread", "-pipe"]
    return link(common, folder, sources, ["-lm"], [version(*compiler), machine()])


def link(
    command: Sequence[str],
    folder: Path,
    sources: Sequence[str],
    libraries: Sequence[str],
    facts: Sequence[str],
) -> Path:
    """`shared_library` by any compiler `command`. `facts` are all else that the result rests on."""
    common, found = [*command, "-I."], (*folder.rglob("*.h"), *folder.rglob("*.cuh"))
    headers = sorted(path.relative_to(folder).as_posix() for path in found)
    texts = (part for name in (*sources, *headers) for part in (name, (folder / name).read_bytes()))
    key = cache.key(repr(common), *facts, *texts)

    def fill(scratch: Path) -> None:
        objects = [scratch / f"{i}.o" for i in range(len(sources))] if len(sources) > 1 else []
        pairs = zip(sources, objects, strict=False)
        longest_first = sorted(pairs, key=lambda pair: -(folder / pair[0]).stat().st_size)
        joining = [*common, "-shared", *(objects or sources), "-o", scratch / "library.so"]
        with progress.task("Compiling"):
            run_tools(([*common, "-c", name, "-o", out] for name, out in longest_first), cwd=folder)
            run_tool([*joining, *libraries], cwd=folder)
        for path in objects:
            path.unlink()

    return cache.entry("library", key, fill).path / "library.so"
