"""Integer matrix products and convolutions, with what follows them in a quantised network."""

from collections.abc import Mapping

from netkiln.runtime.templates import source
from netkiln.targets.cpu.integer.lowering import lower

__all__ = ["lower", "with_headers"]

_HEADERS = ("nk_integer.h", "nk_ints.h")


def with_headers(files: Mapping[str, str]) -> dict[str, str]:
    """`files`, and the integer kernels' headers if they include those."""
    used = any(f'#include "{_HEADERS[0]}"' in text for text in files.values())
    return {**files, **{x: source("netkiln.targets.cpu", f"c/{x}") for x in _HEADERS if used}}
