"""Putting mutated files through netkiln, in a child process that has limits on time and memory."""

import multiprocessing
import resource
import signal
import tempfile
import traceback
from pathlib import Path

import netkiln
from netkiln import ops, passes
from netkiln.driver import targets
from netkiln.ir import dims
from tests.fuzz.mutations import mutated
from tests.fuzz.originals import originals

GOOD = ("result", "refused")
_SECONDS, _MEMORY = 10, 4 << 30
_MOST_ELEMENTS = 100_000


def attempt(seed, target, models=None):
    """One of `GOOD`, or the traceback of an exception that is not netkiln's own."""
    models = models or originals()
    suffix, original = models[seed % len(models)]
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"mutant{suffix}")
        path.write_bytes(mutated(original, seed))
        try:
            use(path, target)
        except netkiln.Error:
            return "refused"
        except Exception:
            return traceback.format_exc(-4)
    return "result"


def use(path, target):
    """With the reference, C is written too, but not compiled."""
    graph = netkiln.read(path)
    if target == "reference":
        cpu = targets.find("cpu")
        cpu.compile(passes.optimize(graph), cpu.Options())
    program = netkiln.compile(graph, target)
    if _is_quick(graph):
        program.save(path.with_name("build"))  # This runs it too, but for a GPU or hardware.


def _is_quick(graph):
    """A valid model may well ask for hours of work."""
    for node in (node for part in graph.nested() for node in part.nodes):
        loop = node.op if isinstance(node.op, ops.Loop) else None
        if dims.estimate(*node.shape) > _MOST_ELEMENTS or (
            loop and dims.estimate(loop.trips) > 999
        ):
            return False
    return True


def outcomes(seeds, target="reference", models=None):
    """Each seed with what came of it. A crash or a hang ends only the child."""
    waiting, models = list(seeds), models or originals()
    while waiting:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        arguments = (waiting, target, models, theirs)
        child = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
        child.start()
        theirs.close()
        try:
            while waiting:
                found = ours.recv()
                yield waiting.pop(0), found
        except EOFError:
            child.join()
            hung = child.exitcode == -signal.SIGPROF
            yield waiting.pop(0), "a hang" if hung else f"a crash ({child.exitcode})"
        finally:
            child.kill()
            child.join()


def _work(seeds, target, models, pipe):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + _MEMORY,) * 2)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)
        pipe.send(attempt(seed, target, models))
