"""Progress bars for long work. Nothing is drawn outside `shown`, or unless stderr is a terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from netkiln.runtime.progress_bars import Bars

_T = TypeVar("_T")
_bars: ContextVar[Bars | None] = ContextVar("bars", default=None)


@contextmanager
def shown() -> Iterator[None]:
    """Draw this thread's tasks meanwhile."""
    if not sys.stderr.isatty():
        yield
        return
    from netkiln.runtime.progress_bars import Bars

    token = _bars.set(bars := Bars())
    try:
        yield
    finally:
        bars.stop()
        _bars.reset(token)


@contextmanager
def task(
    doing: str, total: int | None = None, done: Callable[[], int] = lambda: 0
) -> Iterator[None]:
    """Work that gets a bar if it lasts. Another thread calls `done` for how much of `total` is."""
    bars = _bars.get()
    if bars is None:
        yield
        return
    if not bars.tasks:
        bars.start()
    own = bars.add_task(doing, total=total, done=done)
    try:
        yield
    finally:
        bars.remove_task(own)
        if not bars.tasks:
            bars.stop()


def over(items: Collection[_T], doing: str) -> Iterator[_T]:
    """`items`, as a task that counts them."""
    count = 0
    with task(doing, len(items), lambda: count):
        for item in items:
            yield item
            count += 1
