"""How the tasks of `progress` look on a terminal."""

from collections.abc import Iterable
from contextlib import suppress

from rich import progress
from rich.console import Console, RenderableType

_QUIET_SECONDS = 0.5


class Bars(progress.Progress):
    """A line for each task that has lasted a moment. It is wiped when the task ends."""

    def __init__(self) -> None:
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(24),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=5,
        )

    def start(self) -> None:
        self.live.start()

    def stop(self) -> None:
        self.live.stop()

    def get_renderables(self) -> Iterable[RenderableType]:
        lasting = [task for task in self.tasks if (task.elapsed or 0) > _QUIET_SECONDS]
        for task in lasting:
            with suppress(FileNotFoundError):  # A tool has yet to write the file that tells.
                task.completed = task.fields["done"]()
        yield self.make_tasks_table(lasting)
