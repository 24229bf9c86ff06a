"""The names by which release 0.1.0 pickled a program that is built for each value it sees."""

from typing import Any


class Recipe:
    """Holds a `model`, its `pins`, and `compile`: `compiler._compile` with the options bound."""


def _deferred(recipe: Any, target: str) -> Any:
    return recipe.compile(recipe.model, recipe.pins)
