"""Calling a cuda build, with arrays on the host or on a GPU."""

import weakref
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import cffi
import numpy as np

from netkiln.ir import Array, feeds
from netkiln.ir.errors import DeviceError, Error
from netkiln.runtime.build import CALLERS_STREAM, InPlaceFeed
from netkiln.runtime.native import NativeRunner
from netkiln.targets.cuda import nvcc
from netkiln.targets.cuda.arrays import Borrowed, DeviceArray
from netkiln.targets.cuda.device import DEFAULT_STREAM, Devices
from netkiln.targets.cuda.options import PRESENT
from netkiln.targets.cuda.pool import Pool

# Version 1 of the interface in nk_runtime.cu. Saved builds carry it, so it never changes.
_ffi: Any = cffi.FFI()
_ffi.cdef("""
    void nk_cuda_v1_use_stream(uintptr_t stream);
    const char *nk_cuda_v1_error(void);
    int nk_cuda_v1_release(uintptr_t weights);
""")
_ADDRESS_BYTES = _ffi.sizeof("uintptr_t")


class CudaRunner:
    """Builds the library at the first call."""

    def __init__(self, folder: Path, recipe: Mapping[str, Any]) -> None:
        self._folder, self._recipe = folder, recipe

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return self._library.run(feed)

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return self._library.run_many(feed)

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        return self._library.profile(feed)

    @cached_property
    def _library(self) -> "_Library":
        return _Library(self._folder, self._recipe)


class _Library(NativeRunner):
    def __init__(self, folder: Path, recipe: Mapping[str, Any]) -> None:
        self._devices = Devices.of(folder)
        self._pool = Pool(self._devices)
        present = self._devices.architectures()
        machines = [f"-gencode=arch=compute_{x},code=sm_{x}" for x in present]
        machines = machines if recipe["arch"] in PRESENT else [f"-arch={recipe['arch']}"]
        path = nvcc.shared_library(folder, recipe["sources"], [*recipe["flags"], *machines])
        super().__init__(path, folder, recipe)
        #: The kernels rely on a range narrower than the type's, which only the host checks.
        self._narrow = {name for name, _, any_value in self._ready if not any_value}
        # The CUDA runtime inside it does not survive being unloaded.
        self._cuda = _ffi.dlopen(str(path), _ffi.RTLD_NODELETE)
        weakref.finalize(self, _release, self._cuda, self._weights).atexit = False

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        feeds.check_names(self._inputs, feed)
        if not isinstance(feed, InPlaceFeed):
            return self._run_anywhere(feed, {})
        # Caches move to the GPU once, and stay there. The outputs follow the caller's own inputs.
        gpus = {name: gpu for name, x in feed.items() if (gpu := feeds.gpu_of(x)) is not None}
        device, stream = min(gpus.values(), default=None), CALLERS_STREAM.get() or DEFAULT_STREAM
        caches = {x: feed[x] for x in feed.in_place.values()}
        for name in caches.keys() - gpus.keys():
            caches[name] = DeviceArray.of(self._pool, device, caches[name], stream)
        outputs = self._run_anywhere(feed | caches, feed.in_place)
        if gpus.keys() <= set(feed.state):
            own = (name for name in outputs if name not in feed.state.values())
            outputs |= {name: np.asarray(outputs[name]) for name in own}
        return outputs

    def _run_anywhere(self, feed: Mapping[str, Any], in_place: Mapping[str, str]) -> dict[str, Any]:
        gpus = {name: gpu for name, x in feed.items() if (gpu := feeds.gpu_of(x)) is not None}
        given = CALLERS_STREAM.get()
        stream = given or DEFAULT_STREAM
        self._cuda.nk_cuda_v1_use_stream(0 if given is None else stream)
        try:
            if not gpus:
                return super().run(feed)
            device = min(gpus.values())
            with self._devices.entered(device):
                inputs = [self._borrow(x, feed[x], x in gpus, stream) for x in self._inputs]
                placed = {y: feed[x] for y, x in in_place.items()}
                return self._run_on(device, stream, inputs, placed, waits=given is None)
        finally:
            self._cuda.nk_cuda_v1_use_stream(0)

    def _run_on(
        self,
        device: int,
        stream: int,
        inputs: list[Borrowed],
        placed: dict[str, DeviceArray],
        waits: bool,
    ) -> dict[str, Any]:
        layout = self._layout(tuple(x.shape for x in inputs))
        outputs = {
            name: placed.get(name) or DeviceArray(self._pool, device, shape, dtype, stream)
            for name, shape, dtype in layout.outputs
            if name in placed or not self._measures
        }
        addresses = [x.address for x in inputs] + [y.address for y in outputs.values()]
        cells = _ffi.new("uintptr_t[]", addresses)
        first = int(_ffi.cast("uintptr_t", cells))
        handles = [*range(first, first + _ffi.sizeof(cells), _ADDRESS_BYTES)]
        if self._measures:
            known = dict(zip(outputs, handles[len(inputs) :], strict=True))
            return self._call(handles[: len(inputs)], layout, None, known) | outputs
        slot = self._slot()
        if slot.layout is not layout:
            slot.fit(layout)
        status = self._run(slot.request, handles)
        self._slots.append(slot)
        if status:
            raise self._failure(status)
        for y in () if waits else outputs.values():
            y.ready_after(stream)
        return outputs

    def _borrow(self, name: str, value: Any, on_gpu: bool, stream: int) -> Borrowed:
        wanted = self._inputs[name]
        if on_gpu:
            x = Borrowed.of(name, value, wanted.dtype, stream)
            if name not in self._narrow:
                return x
            value = self._devices.download(x.address, x.shape, wanted.dtype, stream)
        array = feeds.convert(name, value, wanted)
        return Borrowed(array.ctypes.data, array.shape, array)

    def _failure(self, status: int, more: str = "") -> Error:
        if status not in self._recipe["gpu_statuses"]:
            return super()._failure(status, more)
        cause = _ffi.string(self._cuda.nk_cuda_v1_error()).decode(errors="replace")
        return DeviceError(f"{self._recipe['statuses'][status]}{more}: {cause}")


def _release(library: Any, weights: Array) -> None:
    library.nk_cuda_v1_release(weights.ctypes.data)
