"""Calling a compiled library, knowing only its folder and recipe.

No lock here outlives a call, so a child forked at any moment can go on calling.
"""

import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, TypeAlias

import cffi
import numpy as np

from netkiln.ir import Array, Dim, DType, Range, TensorType, dims, feeds
from netkiln.ir.errors import BuildError, Error, InputError, SizeError
from netkiln.ir.sizes import CAPACITY
from netkiln.runtime.build import InPlaceFeed

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

# Version 1 of the interface in nk_python.c. Saved builds carry it, so it never changes.
_ffi: Any = cffi.FFI()
_ffi.cdef("""
    typedef struct {
        char *weights; int64_t *sizes; char *workspace; double *seconds; int64_t *output_dims;
    } request;
    int nk_v1_prepare(int64_t *sizes, int64_t *input_dims, int64_t *output_dims, size_t *workspace);
    int nk_v1_run(request *, uintptr_t *handles);
    int nk_v1_run_many(request *, uintptr_t *handles, int64_t *strides, int64_t *next, int64_t end);
""")

# NumPy's binary interface puts an array's data pointer right after the object's header. Its
# address, a handle, costs far less to find than the pointer itself.
_DATA = object.__basicsize__
_CONTIGUOUS_AND_ALIGNED = 0x101

_HUGE_PAGE = 2 << 20
_LAYOUTS_KEPT = 1024
_FIRST_CAPACITY = 64
_SECONDS_BETWEEN_SIGNALS = 0.05
_SECONDS_WORTH_THREADS = 0.0005


@dataclass(frozen=True, slots=True)
class _Layout:
    """What follows from the shapes of the inputs."""

    inputs: Shapes
    sizes: Any
    outputs: tuple[tuple[str, tuple[int, ...], DType], ...]
    workspace: int


class _Slot:
    """What one call at a time needs: a request, and the memory that it points to."""

    __slots__ = ("layout", "request", "workspace")

    def __init__(self, weights: Array) -> None:
        self.request = _ffi.new("request *", {"weights": _address(weights)})
        self.workspace = aligned(0)
        self.layout: _Layout | None = None

    def fit(self, layout: _Layout) -> None:
        if layout.workspace > self.workspace.size:
            self.layout, self.workspace = None, aligned(0)  # Never hold both at once.
            self.workspace = aligned(layout.workspace)
        self.request.workspace, self.request.sizes = _address(self.workspace), layout.sizes
        self.layout = layout


class NativeRunner:
    """The `Runner` of a library with the interface of `codegen.interface`."""

    def __init__(self, library: Path, folder: Path, recipe: Mapping[str, Any]) -> None:
        if recipe["abi"] != 1:
            raise BuildError(f"the build in {folder} needs a newer netkiln")
        self._recipe = recipe
        self._weights = _read(folder / recipe["weights"]["file"], recipe["weights"]["bytes"])
        try:
            self._library = _ffi.dlopen(str(library))
        except OSError as error:
            raise BuildError(str(error)) from None
        weakref.finalize(self, _ffi.dlclose, self._library).atexit = False
        self._run = self._library.nk_v1_run
        sizes = {x["name"]: dims.of(dims.Symbol(x["name"], x["low"])) for x in recipe["sizes"]}
        self._inputs = {x["name"]: _input_type(x, sizes) for x in recipe["inputs"]}
        # An array of the right type goes in as it is, unless its values need checking.
        self._ready = [
            (name, x.dtype, x == TensorType(x.dtype, x.shape)) for name, x in self._inputs.items()
        ]
        self._input_axes, self._output_axes = _axes(recipe["inputs"]), _axes(recipe["outputs"])
        self._names = [y["name"] for y in recipe["outputs"]]
        self._dtypes = [np.dtype(y["dtype"]) for y in recipe["outputs"]]
        self._layouts: dict[Shapes, _Layout] = {}
        self._slots: list[_Slot] = []
        #: A model that is too small to share its kernels among threads shares its samples.
        self._sample_threads: int = recipe.get("sample_threads", 1)
        self._capacity = _FIRST_CAPACITY
        self._measures = bool(recipe.get("trims")) or "capacity_status" in recipe

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        # A tiny model spends most of its call here, so this path calls as little as it can.
        arrays, handles = [], []
        shapes: Shapes = ()
        if type(feed) is dict and len(feed) == len(self._ready):
            for name, dtype, any_value in self._ready:
                x = feed.get(name)
                if not (type(x) is np.ndarray and x.dtype == dtype and any_value):
                    break
                if ~x.flags.num & _CONTIGUOUS_AND_ALIGNED:
                    break
                arrays.append(x)  # Another thread could drop it from the feed.
                handles.append(id(x) + _DATA)
                shapes += (x.shape,)
            else:
                return self._call(handles, self._layouts.get(shapes) or self._layout(shapes))
        return self._run_converted(feed)

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        self._run_converted(feed, seconds := _ffi.new("double[]", self._recipe["kernels"]))
        return list(seconds)

    def _run_converted(self, feed: Mapping[str, Any], seconds: Any = None) -> dict[str, Array]:
        arrays = feeds.convert_all(self._inputs, feed)
        pairs = feed.in_place if isinstance(feed, InPlaceFeed) else {}
        layout = self._layout(tuple(x.shape for x in arrays.values()))
        placed = {y: id(arrays[x]) + _DATA for y, x in pairs.items()}
        outputs = self._call(_handles([*arrays.values()]), layout, seconds, placed)
        return outputs | {y: arrays[x] for y, x in pairs.items()}

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        feed = feeds.convert_all(self._inputs, feed)
        arrays, count = list(feed.values()), feeds.count_samples(feed)
        if self._measures and count:
            return feeds.run_each(self.run, feed)
        layout = self._layout(tuple(x.shape[1:] for x in arrays))
        outputs = {name: _empty((count, *shape), dtype) for name, shape, dtype in layout.outputs}
        arrays += outputs.values()
        strides = _ffi.new("int64_t[]", [x.nbytes // max(count, 1) for x in arrays])
        run = partial(self._run_samples, layout, _handles(arrays), strides)
        first, step, threads = 0, 1, 1
        with ThreadPoolExecutor(self._sample_threads) as pool:
            while first < count:  # In steps, between which Ctrl-C is heard.
                start, end = time.monotonic(), min(first + step, count)
                cuts = [first + (end - first) * i // threads for i in range(threads + 1)]
                list((pool.map if threads > 1 else map)(run, cuts, cuts[1:]))
                first, seconds = end, time.monotonic() - start
                step *= 4 if seconds < _SECONDS_BETWEEN_SIGNALS else 1
                threads = self._sample_threads if seconds > _SECONDS_WORTH_THREADS else threads
        return outputs

    def _run_samples(
        self, layout: _Layout, handles: list[int], strides: Any, first: int, end: int
    ) -> None:
        slot, reached = self._slot(), _ffi.new("int64_t *", first)
        slot.fit(layout)
        status = self._library.nk_v1_run_many(slot.request, handles, strides, reached, end)
        self._slots.append(slot)
        if status:
            raise self._failure(status, f", in sample {reached[0]}")

    def _call(
        self,
        handles: list[int],
        layout: _Layout,
        seconds: Any = None,
        placed: Mapping[str, int] = {},
    ) -> dict[str, Array]:
        """The outputs that are `placed` have handles already, and are not returned."""
        if self._measures:
            return self._call_measuring(handles, layout, seconds, placed)
        outputs = {}
        for name, shape, dtype in layout.outputs:
            if name in placed:
                handles.append(placed[name])
                continue
            outputs[name] = y = _empty(shape, dtype)
            handles.append(id(y) + _DATA)
        slot = self._slot()  # If anything below raises, the slot is simply dropped.
        if slot.layout is not layout:
            slot.fit(layout)
        if seconds is None:
            status = self._run(slot.request, handles)
        else:
            slot.request.seconds = seconds
            status = self._run(slot.request, handles)
            slot.request.seconds = _ffi.NULL
        self._slots.append(slot)
        if status:
            raise self._failure(status)
        return outputs

    def _call_measuring(
        self, handles: list[int], layout: _Layout, seconds: Any, placed: Mapping[str, int]
    ) -> dict[str, Array]:
        """Outputs get the most room that they can need, and the capacity grows until it will do."""
        slot = self._slot()
        slot.request.output_dims = actual = _dims_for(self._output_axes)
        slot.request.seconds = _ffi.NULL if seconds is None else seconds
        while True:
            made = (y for y in layout.outputs if y[0] not in placed)
            rooms = {name: _empty((math.prod(shape),), dtype) for name, shape, dtype in made}
            results = [placed.get(name) or id(rooms[name]) + _DATA for name, _, _ in layout.outputs]
            slot.fit(layout)
            status = self._run(slot.request, handles + results)
            if status != self._recipe.get("capacity_status"):
                break
            self._capacity = 2 * layout.sizes[len(layout.sizes) - 1]
            self._layouts.clear()
            layout = self._layout(layout.inputs)
        self._slots.append(slot)
        if status:
            raise self._failure(status)
        shapes = dict(zip(self._names, _split(actual, self._output_axes), strict=True))
        return {k: y[: math.prod(shapes[k])].reshape(shapes[k]).copy() for k, y in rooms.items()}

    def _failure(self, status: int, more: str = "") -> Error:
        text = self._recipe["statuses"][status] + more
        if status not in self._recipe.get("size_statuses", ()):
            return InputError(text)
        error = SizeError(text)
        error.is_measured = status in self._recipe.get("measured_statuses", ())
        return error

    def _slot(self) -> _Slot:
        try:
            return self._slots.pop()
        except IndexError:
            return _Slot(self._weights)

    def _layout(self, shapes: Shapes) -> _Layout:
        if layout := self._layouts.get(shapes):
            return layout
        recipe, named = self._recipe, dict(zip(self._inputs, shapes, strict=True))
        values = feeds.match_shapes(self._inputs, named)
        given = values | {CAPACITY.name: self._capacity}
        sizes = _ffi.new("int64_t[]", [given[size["name"]] for size in recipe["sizes"]])
        inputs, outputs = _dims_for(self._input_axes), _dims_for(self._output_axes)
        workspace = _ffi.new("size_t *")
        if status := self._library.nk_v1_prepare(sizes, inputs, outputs, workspace):
            raise self._failure(status, f", but {feeds.describe_sizes(values)}")
        # Only the library knows a dimension that is an expression over the sizes.
        if (wanted := _split(inputs, self._input_axes)) != shapes:
            exact = zip(self._inputs.items(), wanted, strict=True)
            feeds.match_shapes({name: x.with_shape(shape) for (name, x), shape in exact}, named)
        made = _split(outputs, self._output_axes)
        results = tuple(zip(self._names, made, self._dtypes, strict=True))
        if len(self._layouts) >= _LAYOUTS_KEPT:
            self._layouts.clear()
        self._layouts[shapes] = layout = _Layout(shapes, sizes, results, workspace[0])
        return layout


def _input_type(entry: Mapping[str, Any], sizes: Mapping[str, Dim]) -> TensorType:
    def dimension(d: int | str | None) -> Dim:
        if d is None:
            return dims.of(dims.Call("max", 0, dims.size("?")))
        return d if isinstance(d, int) else sizes[d]

    values = Range(*entry["range"]) if entry["range"] else None
    return TensorType(entry["dtype"], tuple(map(dimension, entry["shape"])), values)


def _axes(entries: Sequence[Mapping[str, Any]]) -> list[slice]:
    """Where each tensor's dimensions lie among those of all."""
    ends = accumulate((len(x["shape"]) for x in entries), initial=0)
    return [slice(*pair) for pair in pairwise(ends)]


def _dims_for(axes: Sequence[slice]) -> Any:
    return _ffi.new("int64_t[]", axes[-1].stop if axes else 0)


def _split(flat: Any, axes: Sequence[slice]) -> Shapes:
    return tuple(map(tuple(flat).__getitem__, axes))


def _handles(arrays: Sequence[Array]) -> list[int]:
    return [id(x) + _DATA for x in arrays]


def _address(array: Array) -> Any:
    return _ffi.cast("char *", array.ctypes.data)


def _empty(shape: tuple[int, ...], dtype: Any, make: Callable[..., Array] = np.empty) -> Array:
    try:
        return make(shape, dtype)
    except MemoryError:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        raise InputError(f"there is not enough memory: the call needs {size:,} bytes") from None


def aligned(size: int, make: Callable[..., Array] = np.empty) -> Array:
    """Bytes that start a cache line or, if many, a huge page: NumPy asks for those from 4 MiB."""
    unit = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else 64
    block = _empty((dims.ceil_div(size, unit) * unit + unit,), np.uint8, make)
    return block[-block.ctypes.data % unit :][:size]


def _read(path: Path, size: int) -> Array:
    data = aligned(size)
    try:
        with path.open("rb") as file:
            whole = file.readinto(data.data) == size and not file.read(1)
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}") from None
    if not whole:
        raise BuildError(f"{path} is damaged: it should hold {size:,} bytes")
    return data
