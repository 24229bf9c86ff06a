"""A neural-network inference compiler: a trained model in, fast verified code out."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Error",
    "Graph",
    "InferenceSession",
    "Network",
    "Program",
    "State",
    "backend",
    "compile",
    "load",
    "quantize",
    "read",
    "verify",
]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from netkiln import backend
    from netkiln.api.compiler import compile, quantize
    from netkiln.api.program import Program, load
    from netkiln.frontends import read
    from netkiln.frontends.network import Network
    from netkiln.interop.session import InferenceSession
    from netkiln.ir import Graph
    from netkiln.ir.errors import Error
    from netkiln.runtime.state import State
    from netkiln.verification.stages import verify
else:
    # Names load on first use, so that `netkiln --help` and `load` do not wait for the rest.
    _HOMES = {
        "Error": "ir.errors",
        "Graph": "ir",
        "InferenceSession": "interop.session",
        "Network": "frontends.network",
        "Program": "api.program",
        "State": "runtime.state",
        "compile": "api.compiler",
        "load": "api.program",
        "quantize": "api.compiler",
        "read": "frontends",
        "verify": "verification.stages",
    }

    def __getattr__(name):
        if name == "backend":
            return import_module("netkiln.backend")
        if name not in _HOMES:
            raise AttributeError(f"module 'netkiln' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"netkiln.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
