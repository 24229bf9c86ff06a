"""Core ML files: the specification, the package around it, and the weights beside it."""

import json
import struct
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from netkiln.frontends.files import check_nesting, read_model
from netkiln.ir import Array
from netkiln.ir.errors import ModelError, UnsupportedError

#: One of the protobuf messages that Apple's `.proto` files define.
Message: TypeAlias = Any

_BLOB_RECORD = struct.Struct("<IIQQ")
_BLOB_MARKER = 0xDEADBEEF


@dataclass(frozen=True)
class Weights:
    """The folder that holds an ML Program's weight files, if it is known."""

    folder: Path | None

    def blob(self, name: str, offset: int) -> Array:
        """The bytes whose record lies at `offset` of the file that the program calls `name`."""
        relative = name.removeprefix("@model_path/").removeprefix("weights/")
        if self.folder is None:
            raise ModelError(
                f"the weights are in {name}, which a bare specification does not have: "
                "give the .mlpackage's path, or the MLModel"
            )
        if Path(relative).is_absolute() or ".." in Path(relative).parts:
            raise ModelError(f"the weights are in {name!r}, which is outside the package")
        path = self.folder / relative
        try:
            with path.open("rb") as file:
                if file.read(23) == b"version https://git-lfs":
                    raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull`")
                end = file.seek(0, 2)
                if offset + _BLOB_RECORD.size <= end:
                    file.seek(offset)
                    marker, _, length, start = _BLOB_RECORD.unpack(file.read(_BLOB_RECORD.size))
                    if marker == _BLOB_MARKER and start + length <= end:
                        file.seek(start)
                        return np.fromfile(file, np.uint8, length)
        except FileNotFoundError:
            raise ModelError(f"the package's weights are missing: there is no {path}") from None
        except OSError as error:
            raise ModelError(f"cannot read the weights in {path}: {error.strerror}") from None
        raise ModelError(f"the weights in {path} are truncated or damaged")


def load(path: Path) -> tuple[Message, Weights]:
    """A `.mlmodel` file or a `.mlpackage` folder."""
    if path.suffix.lower() == ".mlmodelc":
        raise UnsupportedError(
            f"{path} is a compiled .mlmodelc folder, whose format only Apple's systems know; "
            "give the .mlmodel or .mlpackage that it was compiled from"
        )
    file = _root_model(path) if path.is_dir() else path
    try:
        spec = _model_class().FromString(read_model(file))
    except DecodeError as error:
        check_nesting(file, error)
        raise ModelError(f"{file} is truncated, damaged or not a Core ML model") from None
    if spec.WhichOneof("Type") is None:
        raise ModelError(f"{file} holds no model: it is truncated, or not a Core ML model")
    return spec, Weights(file.parent / "weights")


def unwrap(model: Any) -> tuple[Message, Weights]:
    """A specification, or coremltools' `MLModel`."""
    if not hasattr(model, "get_spec"):
        return model, Weights(None)
    return model.get_spec(), Weights(Path(model.weights_dir) if model.weights_dir else None)


def copy(model: Any) -> dict[str, bytes | Path]:
    """The files of a copy of a model on disk or in memory. `load` opens the first."""
    root: bytes | Path
    if isinstance(model, str | PathLike):
        root = _root_model(path) if (path := Path(model)).is_dir() else path
        folder = root.parent / "weights" if path.is_dir() else None
    else:
        spec, weights = unwrap(model)
        root, folder = spec.SerializeToString(deterministic=True), weights.folder
    blobs = sorted(folder.glob("*.bin")) if folder else []
    return {"model.mlmodel": root, **{f"weights/{file.name}": file for file in blobs}}


def enum_name(message: Message, field: str) -> str:
    value, names = getattr(message, field), message.DESCRIPTOR.fields_by_name[field].enum_type
    if value not in names.values_by_number:
        raise ModelError(f"there is no {field} {value}")
    return str(names.values_by_number[value].name)


def unpack(data: Array, bits: int, count: int, first: str) -> Array:
    """`count` unsigned values of `bits` each, packed with the "big" or "little" bit `first`."""
    if not 1 <= bits <= 8 or len(data) * 8 < count * bits:
        raise ModelError(f"{len(data)} bytes cannot hold {count} weights of {bits} bits")
    if bits == 8:
        return data[:count]
    order: Any = first
    digits = np.unpackbits(data, count=count * bits, bitorder=order).reshape(count, bits)
    values: Array = np.packbits(digits, axis=1, bitorder=order)[:, 0]
    return values >> (8 - bits) if first == "big" else values


def _root_model(package: Path) -> Path:
    manifest = package / "Manifest.json"
    try:
        fields = json.loads(manifest.read_bytes())
        relative = Path(fields["itemInfoEntries"][fields["rootModelIdentifier"]]["path"])
    except OSError:
        raise ModelError(f"{package} is not a Core ML package: it has no Manifest.json") from None
    except (ValueError, KeyError, TypeError):
        raise ModelError(f"{manifest} is damaged: it does not say where the model is") from None
    if relative.is_absolute() or ".." in relative.parts:
        raise ModelError(f"{manifest} puts the model outside the package")
    return package / "Data" / relative


@cache
def _model_class() -> Any:
    """Importing coremltools takes seconds and prints warnings, so its generated protobuf modules
    are loaded alone, as a package of another name."""
    found = find_spec("coremltools")
    if found is None or not found.submodule_search_locations:
        raise UnsupportedError("reading Core ML needs coremltools: pip install 'netkiln[coreml]'")
    alias = ModuleSpec("_netkiln_coreml_proto", None, is_package=True)
    alias.submodule_search_locations = [str(Path(found.submodule_search_locations[0], "proto"))]
    sys.modules[alias.name] = module_from_spec(alias)
    return import_module(f"{alias.name}.Model_pb2").Model
