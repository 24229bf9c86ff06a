"""What the readers of both formats share while they build one graph."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from netkiln.frontends import context
from netkiln.frontends.coreml.files import Weights
from netkiln.frontends.files import MALFORMED
from netkiln.ir import Node, Source
from netkiln.ir.errors import ModelError, UnsupportedError


class Context(context.Context):
    def __init__(
        self, inputs: Mapping[str, Node], pinned: Mapping[str, int], name: str, weights: Weights
    ) -> None:
        super().__init__(inputs, pinned)
        self.name, self.weights = name, weights
        self.labels: tuple[str, ...] | tuple[int, ...] = ()
        #: Whether any weight was stored in fewer than 32 bits.
        self.rounded = False
        #: How many rounds of loops have been unrolled.
        self.rounds = 0

    @contextmanager
    def reading(self, source: Source) -> Iterator[None]:
        """The nodes made meanwhile, and any error, belong to `source`."""
        outer, self.source = self.source, source
        try:
            with at(source):
                yield
        finally:
            self.source = outer

    def refuse(self, unknown: Iterable[tuple[str, Source]]) -> None:
        """One error for everything in `unknown`: what is not supported, and where it is."""
        places: dict[str, list[Source]] = {}
        for what, source in unknown:
            places.setdefault(what, []).append(source)
        lines = [
            f"  {what}, at {first}" + f" and {len(others)} more" * bool(others)
            for what, (first, *others) in sorted(places.items())
        ]
        if lines:
            heading = f"{self.name} uses operators that netkiln does not support:"
            raise UnsupportedError("\n".join([heading, *lines, context.UNSUPPORTED_ADVICE]))


@contextmanager
def at(place: object) -> Iterator[None]:
    """Says where in the model an error arose."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        error.args = (f"{place}: {error}",)
        raise
    except MALFORMED as error:
        raise ModelError(f"{place}: its operands are malformed ({error})") from error
