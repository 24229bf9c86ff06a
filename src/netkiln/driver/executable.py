"""A build in the cache, opened so that it can be called."""

from collections.abc import Callable, Mapping
from typing import Any

from netkiln.driver import targets
from netkiln.driver.hardware_runner import HardwareRunner
from netkiln.driver.partition import Partition
from netkiln.ir import Graph
from netkiln.runtime import cache, folder
from netkiln.runtime.build import Runner


class Executable:
    """A build that was just compiled knows its `graph` and, for hardware, its `parts`."""

    def __init__(
        self,
        entry: cache.Entry,
        graph: Graph | None = None,
        parts: Callable[[], Partition] | None = None,
    ) -> None:
        self.entry, self.graph, self.parts = entry, graph, parts
        self.manifest = folder.Manifest.read(entry.path)
        self.report: dict[str, Any] = folder.read_report(entry.path)
        self.runner: Runner = (
            HardwareRunner(entry.path, self.manifest, self.report)
            if self.manifest.target in targets.HARDWARE
            else targets.find(self.manifest.target).open(entry.path, self.manifest.recipe)
        )


def cached(files: Mapping[str, bytes]) -> cache.Entry:
    """A build runs from a copy in the cache, which nothing changes or removes under it."""
    key = cache.key(*(part for file in sorted(files.items()) for part in file))
    return cache.entry("loaded", key, lambda scratch: folder.write(scratch, files))
