"""Finding nvcc and a driver to go with it, and building shared libraries with it."""

import ctypes
import os
import re
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from netkiln.ir.errors import DeviceError
from netkiln.runtime import toolchain

HINT = (
    "The cuda target needs NVIDIA's compiler: install the CUDA toolkit or netkiln's `cuda` extra, "
    "or set NVCC to its path."
)
_DRIVER = "libcuda.so.1"
_SETTINGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")


def find() -> str:
    """`NVCC`, else the one on the PATH, else that of `CUDA_HOME`, the usual place or the wheels."""
    homes = [os.environ.get("CUDA_HOME", "/usr/local/cuda")]
    homes += map(str, Path(sysconfig.get_path("purelib"), "nvidia").glob("cu[0-9]*"))
    nearby = shutil.which("nvcc") or shutil.which("nvcc", path=":".join(f"{x}/bin" for x in homes))
    return toolchain.find_tool(os.environ.get("NVCC") or nearby or "nvcc", HINT)


def driver() -> str:
    """The CUDA release that the driver supports. It runs code from any nvcc of that major one."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        raise DeviceError(f"cannot load {_DRIVER}. Install NVIDIA's driver.") from None
    major, minor = number.value // 1000, number.value % 1000 // 10
    release = re.search(r"release (\d+)\.\d+", toolchain.version(find()))
    if release and int(release[1]) > major:
        raise DeviceError(
            f"the driver supports CUDA {major}.{minor}, which is too old for nvcc's {release[0]}. "
            f"Update the driver, or set NVCC to the compiler of a CUDA {major} toolkit."
        )
    return f"supports CUDA {major}.{minor}"


def shared_library(folder: Path, sources: Sequence[str], flags: Sequence[str]) -> Path:
    """Compile CUDA and C files into a library, or find it in the cache. The CUDA runtime is linked
    in, so it needs only the driver."""
    nvcc = find()
    command = [nvcc, *flags, "-Xcompiler", "-fPIC,-fvisibility=hidden"]
    # The wheels keep the runtime in lib, where nvcc does not look.
    libraries = [f"-L{Path(nvcc).resolve().parent.parent / 'lib'}"]
    facts = [toolchain.version(nvcc), *(os.environ.get(name, "") for name in _SETTINGS)]
    return toolchain.link(command, folder, sources, libraries, facts)
