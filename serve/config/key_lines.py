"""The line of each key in a config, and the keys that are given twice."""

import yaml

from drafting.errors import Fault
from serve.config.schema_faults import dotted
from serve.config.validation import fold_key
from serve.config.yaml_file import Place

_MERGE = "tag:yaml.org,2002:merge"


def key_lines(root: yaml.Node | None, place: Place) -> tuple[dict[str, int], list[Fault]]:
    """By dotted path. Of a repeated key, YAML would silently keep the last."""
    lines: dict[str, int] = {}
    faults: list[Fault] = []

    def visit(node: yaml.Node | None, path: str) -> None:
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                lines[dotted(path, index)] = place.line(item.start_mark)
                visit(item, dotted(path, index))
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            # Merges come first, since the mapping's own keys override them.
            for key, value in sorted(node.value, key=lambda pair: pair[0].tag != _MERGE):
                name, line = str(key.value), place.line(key.start_mark)
                inner = dotted(path, fold_key(name) if "args" in path.split(".") else name)
                if name in seen:
                    faults.append(Fault(inner, "is given twice; keep one", line=line))
                seen.add(name)
                lines[inner] = line
                if key.tag != _MERGE:
                    visit(value, inner)
                    continue
                for merged in (
                    value.value[::-1] if isinstance(value, yaml.SequenceNode) else [value]
                ):
                    visit(merged, path)

    visit(root, "")
    return lines, faults
