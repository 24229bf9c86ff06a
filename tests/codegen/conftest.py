import ctypes

import pytest

from netkiln.codegen import c
from netkiln.runtime import toolchain

FLAGS = ["-fwrapv", "-fno-trapping-math", "-fno-math-errno", "-ffp-contract=fast"]


@pytest.fixture
def compiled(tmp_path):
    """Loads C text, which may use the maths header, as a library."""

    def load(text, *flags):
        for name, content in (c.MATH_HEADER | {"test.c": f'#include "nk_math.h"\n{text}'}).items():
            (tmp_path / name).write_text(content)
        return ctypes.CDLL(toolchain.shared_library(tmp_path, ["test.c"], [*FLAGS, *flags]))

    return load
