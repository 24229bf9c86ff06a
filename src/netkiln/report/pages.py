"""Web pages. Whatever a template prints is text: never markup, and with no control characters."""

from functools import cache
from typing import Any

import jinja2

from netkiln.report.terminal import printable


def render(name: str, /, **values: Any) -> str:
    return _environment().get_template(name).render(values)


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "html"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
