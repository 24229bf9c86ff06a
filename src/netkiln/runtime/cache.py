"""The build cache: one folder an entry, under `KIND/KEY`.

An entry is filled under a scratch name and renamed into place, so it is whole or absent whatever
happens to the process. Whoever uses an entry holds a shared lock on it, which keeps it from being
removed and which the system drops when the process ends. An entry that has since lost a file, to a
cleaner of old files or a power cut, is made again.
"""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from netkiln.ir.errors import BuildError, OptionError
from netkiln.ir.files import locked

_DEFAULT_LIMIT_MB = 8000
_SCRATCH = "scratch"
_CONTENTS = ".contents"
_TALLY_UNIT = 1 << 16
#: A path may outlive its `Entry` for as long as it takes to open a file in it.
_GRACE_SECONDS = 60


class Entry:
    """A folder of the cache, which stays in place for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            raise FileNotFoundError(path)
        os.utime(descriptor)


@dataclass(frozen=True)
class Usage:
    path: Path
    nbytes: int
    last_used: float


def root() -> Path:
    """`NETKILN_CACHE`, else the user's cache folder. It holds native code, so it is private."""
    chosen = os.environ.get("NETKILN_CACHE") or platformdirs.user_cache_dir("netkiln")
    path = Path(chosen).absolute() / "netkiln-1"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError as error:
        raise _unusable(path, error.strerror) from None
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise _unusable(path, "another user can write to it")
    return path


def limit() -> int:
    """The size in bytes above which entries are evicted."""
    text = os.environ.get("NETKILN_CACHE_MB") or str(_DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise OptionError(f"NETKILN_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) * 10**6


def key(*parts: str | bytes) -> str:
    """A name for an entry that depends on these parts, in this order."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:40]


def entry(kind: str, key: str, fill: Callable[[Path], object]) -> Entry:
    """The entry for `key`. If there is none, one process calls `fill` on an empty folder."""
    top = root()
    path = top / kind / key
    with errors_named():
        if found := _whole(path):
            return found
        from filelock import FileLock

        for folder in (path.parent, top / _SCRATCH):
            folder.mkdir(exist_ok=True)
        # Keys share 256 locks for each kind, so that lock files never need removing.
        with FileLock(top / f"{kind}-{key[:2]}.lock"):
            if found := _whole(path):
                return found
            with suppress(FileNotFoundError):
                _discard(path)
            made = _create(path, fill)
        _account(top, _size(path))
    return made


@contextmanager
def errors_named() -> Iterator[None]:
    """For work on the cache's files."""
    try:
        yield
    except OSError as error:
        raise _unusable(root(), error.strerror) from error


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder for large temporary files. Should the process be killed, `trim` removes it."""
    with errors_named():
        (root() / _SCRATCH).mkdir(exist_ok=True)
        held = Entry(Path(tempfile.mkdtemp(dir=root() / _SCRATCH)))
        try:
            yield held.path
        finally:
            shutil.rmtree(held.path, ignore_errors=True)


def usage() -> list[Usage]:
    """Every entry, and whatever killed processes left behind, least recently used first."""
    found = []
    for path in root().glob("*/*"):
        with suppress(FileNotFoundError):
            found.append(Usage(path, _size(path), path.stat().st_mtime))
    return sorted(found, key=lambda used: used.last_used)


def trim(nbytes: int) -> None:
    """Evict the least recently used entries, but none in use, until `nbytes` remain."""
    found = usage()
    total = sum(used.nbytes for used in found)
    for used in found:
        wanted = total <= nbytes and used.path.parent.name != _SCRATCH
        if not wanted and time.time() - used.last_used > _GRACE_SECONDS and _remove(used.path):
            total -= used.nbytes


def clear() -> int:
    """Remove every entry that is not in use, and return the bytes freed."""
    return sum(used.nbytes for used in usage() if _remove(used.path))


def _whole(path: Path) -> Entry | None:
    with suppress(FileNotFoundError, ValueError):
        found = Entry(path)
        sizes = json.loads((path / _CONTENTS).read_bytes())
        if all((path / name).lstat().st_size == size for name, size in sizes.items()):
            return found
    return None


def _create(path: Path, fill: Callable[[Path], object]) -> Entry:
    with scratch() as folder:
        made = Entry(folder)
        fill(folder)
        files = (file for file in folder.rglob("*") if file.is_file())
        sizes = {str(file.relative_to(folder)): file.lstat().st_size for file in files}
        (folder / _CONTENTS).write_text(json.dumps(sizes))
        made.path = folder.rename(path)
    return made


def _account(top: Path, nbytes: int) -> None:
    """Tally what was added. Measuring the cache is slow, so it waits for enough to be new."""
    with (top / "added").open("ab") as tally:
        tally.write(b"." * (1 + nbytes // _TALLY_UNIT))
        if tally.tell() * _TALLY_UNIT > limit() // 16:
            tally.truncate(0)
            trim(limit())


def _size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def _remove(path: Path) -> bool:
    with suppress(BlockingIOError, FileNotFoundError), locked(path):
        _discard(path)
        return True
    return False


def _discard(path: Path) -> None:
    doomed = path.rename(path.parent.parent / _SCRATCH / os.urandom(8).hex())
    shutil.rmtree(doomed, ignore_errors=True)


def _unusable(path: Path, cause: str | None) -> BuildError:
    return BuildError(
        f"cannot use the cache at {path}: {cause}. NETKILN_CACHE names another folder"
    )
