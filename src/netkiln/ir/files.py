"""Paths that a user gives, and writing to them whole or not at all."""

import fcntl
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from netkiln.ir.errors import BuildError, OptionError

_STAGING = ".netkiln-"


def as_path(given: object, kind: str = "folder") -> Path:
    if not isinstance(given, str | PathLike):
        raise OptionError(f"expected the path of a {kind}, not {given!r}")
    if "\0" in str(path := Path(given)):
        raise OptionError(f"the path {str(path)!r} holds a null byte")
    return path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A stand-in for `path`. It, and any file written beside it, moves into place at the end."""
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must stay one.
            yield path
            return
        with staging(path.parent) as (new, _):
            yield new / path.name
            for file in new.iterdir():
                shutil.move(file, (path.parent / file.name).resolve())
    except OSError as error:
        raise BuildError(f"cannot write {path}: {error.strerror}") from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BuildError(f"cannot make the folder {path}: {error.strerror}") from None


@contextmanager
def staging(parent: Path) -> Iterator[tuple[Path, Path]]:
    """Two folders hidden in `parent`: one for what is written, and one for what that replaces.

    They are locked while in use, so those of a killed process can be told apart and cleared.
    """
    for stale in parent.glob(f"{_STAGING}*"):
        with suppress(OSError), locked(stale):
            _clear(stale)
    scratch = Path(tempfile.mkdtemp(prefix=_STAGING, dir=parent))
    with ExitStack() as stack:
        with suppress(OSError):  # Some network file systems have no such locks.
            stack.enter_context(locked(scratch, wait=True))
        try:
            (new := scratch / "new").mkdir()
            (replaced := scratch / "replaced").mkdir()
            yield new, replaced
        finally:
            _clear(scratch)


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Hold the only lock on `folder`. Raises `OSError` if it is in use, or has been moved."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(folder)
        yield
    finally:
        os.close(descriptor)


def _clear(scratch: Path) -> None:
    """Remove a staging folder, but put back whatever was moved aside and got no successor."""
    if {"new"} <= {part.name for part in scratch.iterdir()} <= {"new", "replaced"}:
        for aside in scratch.glob("replaced/*"):
            if (scratch / "new" / aside.name).exists():
                aside.rename(scratch.parent / aside.name)
        shutil.rmtree(scratch / "replaced", ignore_errors=True)
        shutil.rmtree(scratch, ignore_errors=True)


def from_json(path: str | PathLike[str]) -> Any:
    """What a user's JSON file holds. A key that it gives two values is a `ValueError`."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise ValueError(f"it gives {key!r} twice")
        return found

    return json.loads(Path(path).read_bytes(), object_pairs_hook=unambiguous)


def to_json(value: Any) -> str:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    return json.dumps(_finite(value), allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
