"""Paths that a user gives, and writing to them whole or not at all."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from netkiln.ir.errors import OptionError


def as_path(given: object, kind: str = "folder") -> Path:
    if not isinstance(given, str | PathLike):
        raise OptionError(f"expected the path of a {kind}, not {given!r}")
    if "\0" in str(path := Path(given)):
        raise OptionError(f"the path {str(path)!r} holds a null byte")
    return path


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """A stand-in for `path`. It, and any file written beside it, moves into place at the end."""
    if path.exists() and not path.is_file():  # A pipe or a device must stay one.
        yield path
        return
    with tempfile.TemporaryDirectory(prefix=".netkiln-", dir=path.parent) as scratch:
        yield Path(scratch, path.name)
        for file in Path(scratch).iterdir():
            shutil.move(file, (path.parent / file.name).resolve())


def to_json(value: Any) -> str:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    return json.dumps(_finite(value), allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
