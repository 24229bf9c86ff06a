"""Planting faults in one build, and asking each check about those that change its answers."""

import multiprocessing
import os
import signal
import subprocess
import time
import zlib
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple
from unittest import mock

import numpy as np

import netkiln
from netkiln.api.program import verify_build
from netkiln.driver.executable import Executable, cached
from netkiln.driver.job import Job
from netkiln.frontends.pins import Pins
from netkiln.runtime import folder
from netkiln.verification import units

CHECKS = ("make check", "verify FOLDER", "verify MODEL")
#: A fault may make a loop endless. A step has hung after this many times as long as the sound one.
PATIENCE = 5
#: Some kinds of fault find no place in a build, or seldom change its answers.
TRIES_A_MUTANT = 8


class Mutant(NamedTuple):
    """A fault that changes answers, and the `CHECKS` that it passes all the same."""

    description: str
    missed_by: list[str]


def _differ(ours, sound):
    """Whether an element is off by more than the contract allows."""
    if ours.shape != sound.shape or sound.dtype.kind != "f":
        return not np.array_equal(ours, sound)
    typical = np.median(abs(sound[sound != 0]))
    return not np.allclose(ours, sound, rtol=1e-4, atol=1e-4 * typical)


def _holds(test, seconds):
    """Whether `test` gives True in a process of its own, and does not raise, crash or hang."""

    def child():
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os._exit(0 if test() else 1)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(seconds)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    return process.exitcode == 0


class Bench:
    """A sound build in `place`, which must pass every check."""

    def __init__(self, subject, place):
        self.subject, self.place, self.model = subject, place, subject.model()
        self.job = Job.of(self.model, subject.target, Pins(), subject.options)
        program = netkiln.compile(self.model, subject.target, **subject.options)
        program.save(place)
        self.files, self.feeds = folder.read(place), [*subject.data(program.inputs)]
        self.answers = [program.run_many(feed) for feed in self.feeds]
        steps = (self._make_check, self._verify_folder, self._verify_model)
        self.checks, start = dict(zip(CHECKS, steps, strict=True)), time.monotonic()
        failing = [name for name, check in self.checks.items() if not _holds(check, None)]
        assert not failing and self._answers_alike(), f"the sound {subject} fails {failing}"
        self.seconds = PATIENCE * (time.monotonic() - start + 1)
        self.programs = self._programs()

    def mutants(self, kind, count, seed=0):
        """Up to `count` faults of one kind that compile and change answers."""
        rng = np.random.default_rng([seed, zlib.crc32(f"{self.subject}{kind.__name__}".encode())])
        faults = (kind(self.job, self.files, rng) for _ in range(count * TRIES_A_MUTANT))
        return islice(filter(None, map(self._try, filter(None, faults))), count)

    def _try(self, fault):
        with self._planted(fault.files):
            is_code = all(path.endswith(("c", "h", "cu")) for path in fault.files)
            if is_code and self._programs() in (None, self.programs):
                return None
            if _holds(self._answers_alike, self.seconds):
                return None
            missed_by = [name for name, check in self.checks.items() if _holds(check, self.seconds)]
        return Mutant(fault.description, missed_by)

    @contextmanager
    def _planted(self, files):
        folder.write(self.place, files)
        try:
            yield
        finally:
            folder.write(self.place, {path: self.files[path] for path in files})

    def _programs(self):
        """The object code that `make` gives, or None if it fails. Dead code leaves it as it is."""
        if subprocess.run(["make", "-C", self.place], capture_output=True).returncode:
            return None
        return [path.read_bytes() for path in sorted(self.place.glob("**/obj/nk_*.o"))]

    def _answers_alike(self):
        program = netkiln.load(self.place)
        runs = zip(map(program.run_many, self.feeds), self.answers, strict=True)
        return not any(_differ(ours[name], y) for ours, sound in runs for name, y in sound.items())

    def _make_check(self):
        made = subprocess.run(["make", "-C", self.place, "check"], capture_output=True)
        return made.returncode == 0

    def _verify_folder(self):
        return verify_build(netkiln.load(self.place)).ok

    def _verify_model(self):
        """As if the compiler had made this very build. Units would be built anew, and sound."""
        sound, spoilt = Job.build, Executable(cached(folder.read(self.place)))

        def build(job, stages):
            return spoilt if job.graph.digest == self.job.graph.digest else sound(job, stages)

        with (
            mock.patch.object(Job, "build", build),
            mock.patch.object(units, "rows", lambda *_: []),
        ):
            return netkiln.verify(self.model, self.subject.target, **self.subject.options).ok
