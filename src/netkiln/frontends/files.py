"""What can be wrong with a model's file, whatever its format."""

from collections.abc import Callable
from pathlib import Path

from netkiln.ir.errors import LimitError, ModelError

#: What an operator's function raises for operands of a kind or a number that it cannot have.
MALFORMED = (ValueError, LookupError, ArithmeticError, TypeError, AttributeError)


def read_model(path: Path, read: Callable[[Path], bytes] = Path.read_bytes) -> bytes:
    try:
        data = read(path)
    except IsADirectoryError:
        kinds = "a model file or an .mlpackage; `netkiln.load` opens a build"
        raise ModelError(f"{path} is a directory, not {kinds}") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    return checked(data, path)


def checked(data: bytes, path: Path | str) -> bytes:
    if not data:
        raise ModelError(f"{path} is empty")
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if data.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        remedy = "if PyTorch's, give the path of a .pt2 file from torch.export.save"
        raise ModelError(f"{path} is an archive: unpack it or, {remedy}")
    return data


def check_nesting(path: Path | str, error: Exception) -> None:
    """Tell a file that protobuf finds too deep from one that is damaged."""
    if "MaxDepth" in str(error):
        raise LimitError(f"the subgraphs of {path} lie deeper than protobuf's limit, about 30")
