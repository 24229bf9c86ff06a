"""The SystemVerilog modules that a design needs: its target's own, and those in `rtl/` here."""

import re

from netkiln.runtime.templates import source

_INSTANCE = re.compile(r"^ *(nk_\w+) (?:#|\w+ \()", re.M)


def bits(width: int) -> str:
    """The range in the declaration of a signal."""
    return f"[{width - 1}:0]"


def files(package: str, top: dict[str, str]) -> dict[str, str]:
    """A build's `rtl/`: the files `top`, every module under them, and `files.f` to list them."""
    modules = dict(top)
    pending = _INSTANCE.findall("".join(top.values()))
    while pending:
        if (name := f"{pending.pop()}.sv") not in modules:
            try:
                modules[name] = source(package, f"rtl/{name}")
            except FileNotFoundError:
                modules[name] = source(__package__, f"rtl/{name}")
            pending += _INSTANCE.findall(modules[name])
    modules["files.f"] = "".join(f"{name}\n" for name in [*top, *sorted(modules.keys() - top)])
    return {f"rtl/{name}": text for name, text in modules.items()}
