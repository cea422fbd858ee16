"""Reads YAML within bounds, since aliases and merges can make a small file enormous."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from drafting.errors import PacelineError

MAX_VALUES = 50_000
_MAX_DEPTH = 100
_CHARACTERS_A_VALUE = 100  # longer text counts as several
_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_MAX_DIGITS = 1000  # `1:1:1:…` is a number in base 60, and takes quadratic time


class OversizeError(Exception):
    """Its message quotes none of the text, which may hold secrets."""

    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(problem)
        self.mark = node.start_mark


@dataclass(frozen=True)
class Document:
    node: yaml.Node
    """As it was written, with its repeated keys and its merges."""
    value: Any


@dataclass(frozen=True)
class Place:
    """Where some YAML lies. It may be a value within the file's own."""

    path: Path | str
    first_line: int = 1
    keeps_lines: bool = True
    """Text in quotes does not, so all of it counts as its first line."""

    def line(self, mark: yaml.Mark) -> int:
        return self.first_line + mark.line * self.keeps_lines


def read_documents(text: str, place: Place, max_values: int = MAX_VALUES) -> list[Document]:
    """All but the empty ones."""
    try:
        nodes = list(yaml.compose_all(text, yaml.SafeLoader))
        require_bounds(nodes, max_values)
        documents = list(map(Document, nodes, yaml.safe_load_all(text)))
    except yaml.MarkedYAMLError as error:
        line = f", line {place.line(error.problem_mark)}" if error.problem_mark else ""
        cure = "check the indentation (spaces, not tabs) and the quotes"
        cure += ", and replace its no-break spaces" * ("\xa0" in text)
        raise PacelineError(f"{place.path}{line}: {error.problem}; {cure}") from None
    except OversizeError as error:
        raise PacelineError(
            f"{place.path} is not usable YAML: at line {place.line(error.mark)}, {error}"
        ) from None
    except RecursionError:
        raise PacelineError(f"{place.path} is not usable YAML: it is nested too deeply") from None
    except (yaml.YAMLError, ValueError, OverflowError, LookupError, AttributeError) as error:
        # The last two come from a tag that its value does not fit, as in `!!bool 7`.
        cause = str(error).partition("\n")[0]
        raise PacelineError(f"{place.path} is not usable YAML: {cause}") from None
    return [document for document in documents if document.value is not None]


def require_bounds(roots: list[yaml.Node], max_values: int) -> None:
    """Measure what the nodes would expand to, visiting each only once."""
    measured: dict[yaml.Node, tuple[int, int] | None] = {}
    too_many = f"it expands to more than {max_values} values; use fewer aliases (*) and merges (<<)"

    def measure(node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            if node.tag in _NUMBERS and len(node.value) > _MAX_DIGITS:
                raise OversizeError(node, "a number is too long; put it in quotes")
            return len(node.value) // _CHARACTERS_A_VALUE, 0
        if node in measured:
            if known := measured[node]:
                return known
            raise OversizeError(node, "a value contains itself; remove that alias (*)")
        measured[node] = None
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        inner = [measure(child) for child in children]
        values = len(node.value) + sum(count for count, _ in inner)
        depth = 1 + max((depth for _, depth in inner), default=0)
        if values > max_values:
            raise OversizeError(node, too_many)
        if depth > _MAX_DEPTH:
            raise OversizeError(node, f"it is nested more than {_MAX_DEPTH} deep; flatten it")
        measured[node] = values, depth
        return values, depth

    total = 0
    for root in roots:
        if (total := total + measure(root)[0]) > max_values:
            raise OversizeError(root, too_many)


def child(node: yaml.Node, key: str) -> yaml.Node | None:
    """The node under a key of a mapping."""
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return next((value for name, value in reversed(pairs) if name.value == key), None)
