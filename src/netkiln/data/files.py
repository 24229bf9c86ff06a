"""Arrays in files: a model's inputs and outputs."""

import csv
import io
import json
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.data import coercion, tables
from netkiln.ir import Array, TensorType
from netkiln.ir.errors import InputError, OptionError
from netkiln.ir.features import PLAIN, Features
from netkiln.ir.files import atomic_write, from_json, to_json
from netkiln.ir.types import ValueType, is_float
from netkiln.runtime.containers import item_name, sequence_name

TABLES = (".csv", ".tsv")
LABEL_KEYS = ("y", "Y", "y_test", "labels", "label", "targets", "target", "arr_1")
_SOURCES = (".npy", ".npz", ".pb", ".json", *TABLES)
_DESTINATIONS = (".npy", ".npz", ".json", ".csv", ".png", ".jpg", ".jpeg")
_DAMAGE = (
    *(ValueError, EOFError, MemoryError, RecursionError, OverflowError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error, csv.Error),
)


def read_feed(
    arguments: Sequence[str], inputs: Mapping[str, TensorType], features: Features = PLAIN
) -> dict[str, Array]:
    """The feed for one call."""
    feed = read_files(arguments, inputs, features)
    return {
        name: coercion.as_sample(x, inputs[name]) if name in inputs else x
        for name, x in feed.items()
    }


def read_files(
    arguments: Sequence[str], inputs: Mapping[str, TensorType], features: Features
) -> dict[str, Array]:
    """What `FILE` and `NAME=FILE` arguments hold for each input: one sample or many.

    A file's arrays go to the inputs of the same names. A picture, or an array that has no such
    name and is alone but for its labels, goes to the next input that nothing else feeds.
    """

    def is_input(name: str) -> bool:
        """An item of a sequence is one too, and so is a weight that may be replaced."""
        return name in inputs or name in features.overridable or sequence_name(name) in inputs

    named: list[tuple[str, Path, Array | None]] = []
    unnamed: list[tuple[Path, Array | None]] = []
    for argument in arguments:
        name, path = split(argument, inputs)
        is_picture = path.suffix.lower() in coercion.PICTURE_SUFFIXES
        arrays: Mapping[str, Array | None] = (
            {"": None} if is_picture else read_inputs(path, inputs, features)
        )
        if name:
            named.append((name, path, arrays[key_for(name, path, arrays)]))
        elif matching := [(key, path, array) for key, array in arrays.items() if is_input(key)]:
            named += matching
        elif (key := _lone_key(arrays)) is not None:
            unnamed.append((path, arrays[key]))
        else:
            held = f"{path} holds {listed(arrays)}"
            raise InputError(f"{held}, but the model's inputs are {listed(inputs)}")
    taken = {key for name, _, _ in named for key in (name, sequence_name(name))}
    free = [name for name in inputs if name not in taken]
    if len(unnamed) > len(free):
        raise InputError(f"there are more input files than the model's inputs: {listed(inputs)}")
    feed: dict[str, Array] = {}
    for name, path, array in named + [(k, *rest) for k, rest in zip(free, unnamed, strict=False)]:
        if name in feed:
            raise InputError(f"input {name!r} is given twice")
        if not is_input(name):
            raise InputError(f"the model has no input {name!r}; its inputs: {listed(inputs)}")
        if name not in inputs:
            if array is None:
                raise InputError(f"{path} is a picture, but {name!r} takes an array")
        elif isinstance(wanted := inputs[name], ValueType) and "sequence" in wanted.containers:
            items = f"{item_name(name, 0)!r}, {item_name(name, 1)!r} and so on"
            raise InputError(f"input {name!r} is a sequence, so {path} must hold {items}")
        elif array is None:
            array = coercion.picture(path, name, inputs[name], features)
        elif path.suffix.lower() in TABLES:
            array = coercion.rows(array, inputs[name])
        elif path.suffix.lower() == ".json" or inputs[name].dtype == np.uint8:
            array = coercion.retyped(array, inputs[name])
        feed[name] = array
    return feed


def key_for(name: str, path: Path, keys: Collection[str]) -> str:
    """Which of a file's arrays `NAME=FILE` means."""
    if (key := name if name in keys else _lone_key(keys)) is None:
        raise InputError(f"{path} has no array {name!r}; its arrays: {listed(keys)}")
    return key


def _lone_key(keys: Collection[str]) -> str | None:
    left = [key for key in keys if len(keys) == 1 or key not in LABEL_KEYS]
    return left[0] if len(left) == 1 else None


def read_inputs(
    path: Path, inputs: Mapping[str, TensorType], features: Features
) -> dict[str, Array]:
    """The arrays in a file that is meant for a model's inputs."""
    weights = features.overridable if path.suffix.lower() == ".json" else ()
    texts = features.vocabularies.keys() & inputs.keys()
    return read_arrays(path, [*inputs, *weights], coercion.feature_count(inputs), texts)


def read_arrays(
    path: Path, names: Collection[str], features: int = 0, texts: Collection[str] = ()
) -> dict[str, Array]:
    """The arrays in a file, by name. `names` and `features` are as for `tables.read`.

    Those of `names` that are among `texts` hold strings.
    """
    if path.suffix.lower() not in _SOURCES:
        raise InputError(f"cannot read {path}: inputs come from {', '.join(_SOURCES)} and pictures")
    with reading(path):
        if path.stat().st_size == 0:
            raise InputError(f"{path} is empty")
        match path.suffix.lower():
            case ".npy":
                with path.open("rb") as file:
                    return {"": np.lib.format.read_array(file)}
            case ".npz":
                return _read_npz(path)
            case ".pb":
                return _read_pb(path)
            case ".json":
                return _read_json(path, names, texts)
            case _ if texts:
                return tables.read_named(path, names, texts)
            case _:
                return tables.read(path, names, features)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the ways in which reading a file fails into a message that names it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except _DAMAGE as error:
        raise InputError(f"{path} is not a readable {path.suffix} file: {error}") from None


def as_lists(outputs: Mapping[str, Array], features: Features = PLAIN) -> dict[str, Any]:
    """Outputs for JSON. A classifier's probabilities are keyed by label, if the labels differ."""
    lists = {name: _portable(array).tolist() for name, array in outputs.items()}
    if (found := features.classifier) and found.probabilities in lists:
        scores = outputs[found.probabilities]
        if scores.ndim == 1 and len(scores) == len(set(found.labels)) and scores.dtype.kind == "f":
            lists[found.probabilities] = dict(zip(found.labels, scores.tolist(), strict=True))
    return lists


def holds_many(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".json", ".csv")


def check_destination(path: Path, names: Collection[str]) -> None:
    if path.suffix.lower() not in _DESTINATIONS:
        raise OptionError(f"cannot write {path}: outputs go to {', '.join(_DESTINATIONS)}")
    if not holds_many(path) and len(names) != 1:
        raise OptionError(f"{path} holds one array, but the outputs are {listed(names)}; use .npz")


def write_outputs(
    path: Path, outputs: Mapping[str, Array], features: Features, rows: int | None
) -> None:
    """`rows` is the number of samples that the outputs' first axis holds, if it holds samples."""
    with atomic_write(path) as file:
        match path.suffix.lower():
            case ".npy":
                file.write_bytes(_npy(*outputs.values()))
            case ".npz":
                # `np.savez` takes names as keywords, and so refuses an output called "file".
                with file.open("wb") as stream, zipfile.ZipFile(stream, "w") as archive:
                    for name, array in outputs.items():
                        archive.writestr(f"{name}.npy", _npy(array))
            case ".json":
                file.write_text(to_json(as_lists(outputs, features)) + "\n")
            case ".csv":
                stacked = all(y.shape[:1] == (rows,) for y in outputs.values())
                columns = {k: _portable(y if stacked else y[None]) for k, y in outputs.items()}
                file.write_bytes(tables.write(columns))
            case _:
                _write_picture(file, outputs, features)


def split(argument: str, names: Collection[str]) -> tuple[str, Path]:
    """Both an input's name and a path may hold `=`."""
    for name in names:
        if argument.startswith(f"{name}="):
            return name, Path(argument[len(name) + 1 :])
    name, _, path = argument.partition("=")
    return (name, Path(path)) if path and not Path(argument).exists() else ("", Path(argument))


def _read_npz(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
            for name in archive.namelist()
        }


def _read_pb(path: Path) -> dict[str, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        return {tensor.name: onnx.numpy_helper.to_array(tensor, str(path.parent))}
    except (DecodeError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise ValueError(error) from None


def _read_json(path: Path, names: Collection[str], texts: Collection[str]) -> dict[str, Array]:
    """Nested lists, or an object that holds them by input name."""
    found = from_json(path)
    named = found if isinstance(found, dict) else {"": found}
    named = {k: x for k, x in named.items() if k in names or sequence_name(k) in names} or named
    arrays = {}
    for name, value in named.items():
        cells = np.array(value, object)
        if any(isinstance(cell, list) for cell in cells.flat):
            raise ValueError("its lists differ in length")
        words = [isinstance(cell, str) for cell in cells.flat]
        if name in texts or (texts and name not in names and all(words)):
            for cell in cells.ravel()[np.logical_not(words)]:
                raise ValueError(f"it holds {json.dumps(cell)[:40]} where a string should be")
            arrays[name] = cells.astype(str)
            continue
        for cell in cells.flat:
            if not isinstance(cell, int | float) and cell not in ("nan", "inf", "-inf"):
                raise ValueError(f"it holds {json.dumps(cell)[:40]} where a number should be")
        whole = all(isinstance(cell, int) for cell in cells.flat)
        arrays[name] = cells.astype(np.int64 if whole else np.float64)
    return arrays


def _write_picture(path: Path, outputs: Mapping[str, Array], features: Features) -> None:
    from netkiln.runtime.pictures import image_of

    [(name, planes)] = outputs.items()
    if name not in features.pictures or planes.ndim != 3:
        raise OptionError(
            f"output {name!r} is not one picture, so it cannot be {path.name}; use .npy"
        )
    image_of(planes, features.pictures[name].colors).save(path)


def _npy(array: Array) -> bytes:
    np.save(file := io.BytesIO(), _portable(array))
    return file.getvalue()


def _portable(array: Array) -> Array:
    """NumPy's files cannot name bfloat16, int4 and their kin, so those are widened."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if is_float(array.dtype) else np.int8)


def listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
