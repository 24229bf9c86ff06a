"""A page as a list of its elements, by Python's own parser."""

from dataclasses import dataclass, field
from html.parser import HTMLParser


@dataclass
class Element:
    tag: str
    attributes: dict
    inside: list = field(default_factory=list)
    text: str = ""

    def all(self, tag):
        return [element for element in self.inside if element.tag == tag]

    def by_id(self, name):
        return next(x for x in self.inside if x.attributes.get("id") == name)

    def rows(self):
        """The texts of the cells of each row of data."""
        cells = ([" ".join(x.text.split()) for x in row.all("td")] for row in self.all("tr"))
        return list(filter(None, cells))


def parse(text):
    parser = _Parser()
    parser.feed(text)
    (page,) = parser.open
    return page


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, dict(attributes))
        for outer in self.open:
            outer.inside.append(element)
        self.open += [element] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag
        self.handle_data(" ")

    def handle_data(self, text):
        for outer in self.open:
            outer.text += text
