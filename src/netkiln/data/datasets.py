"""Sets of samples, given a batch at a time: a `.npz`, a table, or a folder of pictures a class."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from netkiln.data import coercion, files, tables
from netkiln.ir import Array, DType, TensorType
from netkiln.ir.errors import InputError
from netkiln.ir.features import Features
from netkiln.ir.feeds import match_shapes

_Inputs: TypeAlias = Mapping[str, TensorType]
_Feeds: TypeAlias = Callable[[int], Iterator[dict[str, Array]]]

_SAMPLE_KEYS = ("x", "X", "x_test", "images", "data", "inputs", "arr_0")


@dataclass(frozen=True)
class LabelledSet:
    """`classes` holds each sample's class, as an index into the model's scores.

    `class_count` is how many classes the model must have, if the set numbers them by position.
    """

    feeds: _Feeds
    classes: Array
    class_count: int | None = None

    def __len__(self) -> int:
        return len(self.classes)


def labelled(path: Path, inputs: _Inputs, features: Features) -> LabelledSet:
    with files.reading(path):
        if path.is_dir():
            return _folder(path, inputs, features)
        if path.suffix.lower() in files.TABLES:
            return _table(path, inputs, features)
        if path.suffix.lower() != ".npz":
            raise InputError(f"{path} is not a .npz or .csv file, or a folder of pictures by class")
        return _archive(path, inputs, features)


def samples(path: Path, inputs: _Inputs, features: Features) -> dict[str, Array]:
    """Every sample in a file of arrays or a folder of pictures, as one feed for `run_many`."""
    with files.reading(path):
        if path.is_dir():
            return stacked(_pictures(path), inputs, features)
        if path.suffix.lower() == ".npz":
            arrays = files.read_arrays(path, inputs)
            feed = {
                k: arrays[key] for k, key in _keys(path, list(arrays), inputs, features).items()
            }
        else:
            feed = files.read_files([str(path)], inputs, features)
    return {name: _stack(name, x, inputs[name], features) for name, x in feed.items()}


def picture_files(arguments: Sequence[str], inputs: _Inputs) -> list[Path]:
    """The samples, if `arguments` are a folder, or more pictures than the model has inputs."""
    paths = list(map(Path, arguments))
    if len(paths) == 1 and paths[0].is_dir():
        with files.reading(paths[0]):
            return _pictures(paths[0])
    pictures = all(path.suffix.lower() in coercion.PICTURE_SUFFIXES for path in paths)
    return paths if pictures and len(paths) > len(inputs) else []


def stacked(files: Sequence[Path], inputs: _Inputs, features: Features) -> dict[str, Array]:
    """Pictures as one feed for `run_many`."""
    feed, *others = _picture_feeds(files, inputs, features)(len(files))
    if others:
        odd = files[len(next(iter(feed.values())))]
        raise InputError(f"{files[0]} and {odd} differ in size; pin the input's shape with --shape")
    return feed


def _stack(name: str, array: Array, wanted: TensorType, features: Features) -> Array:
    if (stack := coercion.as_samples(array, wanted)) is None:
        match_shapes({name: wanted}, {name: array.shape[1:]})
        raise InputError(f"input {name!r} needs a leading axis of samples")
    is_pixels = name in features.pictures or wanted.dtype == np.uint8
    return coercion.retyped(stack, wanted) if is_pixels else stack


def _keys(path: Path, held: Sequence[str], inputs: _Inputs, features: Features) -> dict[str, str]:
    """For each input, the array that feeds it."""
    required = [name for name in inputs if name not in features.defaults]
    if all(name in held for name in required):
        return {name: name for name in inputs if name in held}
    others = [key for key in held if key not in files.LABEL_KEYS]
    found = [key for key in _SAMPLE_KEYS if key in held][:1] or others
    if len(required) == len(found) == 1:
        return {required[0]: found[0]}
    wanted = files.listed(required) + " or 'x'" * (len(required) == 1)
    raise InputError(f"{path} holds {files.listed(held)}, but the samples must be called {wanted}")


def _table(path: Path, inputs: _Inputs, features: Features) -> LabelledSet:
    columns = files.read_inputs(path, inputs, features)
    if tables.LABEL not in columns or tables.LABEL in inputs:
        raise InputError(f"{path} has no labels; head their column {tables.LABEL!r}")
    keys = _keys(path, list(columns), inputs, features)
    feed = {
        name: _stack(name, coercion.rows(columns[key], inputs[name]), inputs[name], features)
        for name, key in keys.items()
    }
    classes, count = _classes(path, columns[tables.LABEL], features)

    def feeds(size: int) -> Iterator[dict[str, Array]]:
        for start in range(0, len(classes), size):
            yield {name: x[start : start + size] for name, x in feed.items()}

    return LabelledSet(feeds, classes, count)


def _archive(path: Path, inputs: _Inputs, features: Features) -> LabelledSet:
    with zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        keys = _keys(path, list(members), inputs, features)
        spare = [key for key in members if key not in keys.values()]
        if not (found := [key for key in files.LABEL_KEYS if key in spare]):
            raise InputError(f"{path} holds {files.listed(members)}, but no labels; call them 'y'")
        labels = np.lib.format.read_array(archive.open(members[found[0]]))
        classes, count = _classes(path, labels, features)
        for key in keys.values():
            shape, _, _ = _header(archive.open(members[key]))
            if shape[:1] != classes.shape:
                raise InputError(f"{path} has {len(classes)} labels, but {key!r} is {list(shape)}")

    def feeds(size: int) -> Iterator[dict[str, Array]]:
        with files.reading(path), zipfile.ZipFile(path) as archive:
            streams = (_slices(archive.open(members[key]), size) for key in keys.values())
            for arrays in zip(*streams, strict=True):
                yield {
                    k: _stack(k, x, inputs[k], features) for k, x in zip(keys, arrays, strict=True)
                }

    return LabelledSet(feeds, classes, count)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    npy = np.lib.format
    first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)


def _slices(file: IO[bytes], size: int) -> Iterator[Array]:
    """A `.npy` stream, `size` samples at a time. Fortran order can only be read whole."""
    (count, *sample), fortran, dtype = _header(file)
    whole = (
        np.frombuffer(file.read(), dtype).reshape((count, *sample), order="F") if fortran else None
    )
    for start in range(0, count, size):
        shape = (min(size, count - start), *sample)
        if whole is None:
            yield np.frombuffer(file.read(prod(shape) * dtype.itemsize), dtype).reshape(shape)
        else:
            yield whole[start : start + size]


def _classes(path: Path, labels: Array, features: Features) -> tuple[Array, int | None]:
    """Labels may be class numbers, a classifier's own, or one-hot rows, whose width is given."""
    if labels.ndim == 0 or labels.size == 0:
        raise InputError(f"{path} holds no samples")
    rows = labels.reshape(len(labels), -1)
    if rows.shape[1] > 1 and rows.dtype.kind in "biuf" and ((rows != 0).sum(1) == 1).all():
        return np.asarray(rows.argmax(1)), rows.shape[1]
    own = features.classifier.labels if features.classifier else ()
    if rows.shape[1] == 1 and rows.dtype.kind in "US" and own:
        return _indices(path, rows[:, 0].astype(str).tolist(), own), None
    if rows.shape[1] > 1 or rows.dtype.kind not in "biuf" or (rows % 1 != 0).any():
        kind = f"{labels.dtype.name}{list(labels.shape)}"
        raise InputError(f"the labels in {path} must be class numbers or one-hot rows, not {kind}")
    numbers = rows[:, 0].astype(np.int64)
    names = list(map(str, numbers))
    if own and (isinstance(own[0], int) or set(names) <= set(own)):
        return _indices(path, names, own), None
    return numbers, None


def _indices(path: Path, names: Sequence[str], labels: Sequence[str | int]) -> Array:
    """A label such as "tabby, tabby cat" also goes by each of its parts."""
    index = {part: i for i, label in enumerate(labels) for part in str(label).split(", ")}
    index |= {str(label): i for i, label in enumerate(labels)}
    if unknown := [name for name in names if name not in index]:
        raise InputError(f"{path} has the class {unknown[0]!r}, which is not a label of the model")
    return np.array([index[name] for name in names], np.int64)


def _folder(path: Path, inputs: _Inputs, features: Features) -> LabelledSet:
    """Folders are named by the model's labels or by class numbers, or else count alphabetically."""
    files = _pictures(path)
    if loose := [file for file in files if file.parent == path]:
        raise InputError(
            f"{loose[0]} has no class: put each class's pictures in a folder of its own"
        )
    names = [file.relative_to(path).parts[0] for file in files]
    feeds = _picture_feeds(files, inputs, features)
    if features.classifier:
        return LabelledSet(feeds, _indices(path, names, features.classifier.labels))
    if all(name.isdecimal() for name in names):
        return LabelledSet(feeds, np.array(list(map(int, names))))
    folders = sorted(x.name for x in path.iterdir() if x.is_dir() and _is_visible(x.name))
    return LabelledSet(feeds, np.searchsorted(folders, names), len(folders))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _pictures(path: Path) -> list[Path]:
    found = [*path.glob("*"), *(x for part in path.iterdir() for x in part.rglob("*"))]
    visible = (x for x in found if all(map(_is_visible, x.relative_to(path).parts)))
    if not (files := sorted(x for x in visible if x.suffix.lower() in coercion.PICTURE_SUFFIXES)):
        raise InputError(f"{path} holds no pictures")
    return files


def _picture_feeds(paths: Sequence[Path], inputs: _Inputs, features: Features) -> _Feeds:
    required = [name for name in inputs if name not in features.defaults]
    if len(required) != 1:
        raise InputError(f"pictures feed one input, but the model has {files.listed(required)}")
    [name] = required

    def feeds(size: int) -> Iterator[dict[str, Array]]:
        """A batch ends early where a model with open sizes meets a picture of another size."""
        batch: list[Array] = []
        for file in paths:
            planes = coercion.picture(file, name, inputs[name], features)
            if batch and (len(batch) == size or planes.shape != batch[0].shape):
                yield {name: np.stack(batch)}
                batch = []
            batch.append(planes)
        yield {name: np.stack(batch)}

    return feeds
