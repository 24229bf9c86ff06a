"""`netkiln cache`."""

from typing import Annotated, Literal

import typer

from netkiln.cli.flags import Json
from netkiln.report.terminal import show, show_json, size
from netkiln.runtime import cache


def command(
    action: Annotated[
        Literal["show", "clear"], typer.Argument(help="`clear` keeps only what is in use now.")
    ] = "show",
    json: Json = False,
) -> None:
    freed = cache.clear() if action == "clear" else 0
    path, entries, limit = cache.root(), cache.usage(), cache.limit()
    used = sum(entry.nbytes for entry in entries)
    if json:
        sizes = {"bytes": used, "limit_bytes": limit, "freed_bytes": freed}
        show_json({"path": str(path), "entries": len(entries), **sizes})
        return
    if action == "clear":
        show(f"Freed {size(freed)}.")
    show(f"{path}: {len(entries)} entries, {size(used)} of at most {size(limit)}.")
