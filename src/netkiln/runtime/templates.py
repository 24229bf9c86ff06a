"""Source files that ship inside the package, rendered or verbatim."""

from functools import cache
from importlib import resources
from typing import Any

import jinja2


@cache
def source(package: str, name: str) -> str:
    """The text of the file at the relative path `name` in `package`."""
    return resources.files(package).joinpath(name).read_text(encoding="utf-8")


def render(package: str, name: str, /, **values: Any) -> str:
    """The Jinja template at the relative path `name` in `package`. It escapes nothing.

    It names a template of another package as `package:name`.
    """
    return _environment(package).get_template(name).render(values)


@cache
def _environment(package: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: source(*[package, *name.split(":")][-2:])),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
