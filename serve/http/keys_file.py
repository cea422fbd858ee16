"""The format of `PACELINE_KEYS_FILE`.

In a damaged file a key may stand anywhere, so an error gives a place and never quotes the text.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from drafting.errors import PacelineError
from serve.config.text_file import read_text
from serve.config.validation import fold_key
from serve.config.yaml_file import OversizeError, require_bounds

_MAX_MIB = 1
_MAX_VALUES = 200_000  # more than that many MiB hold without aliases
_MAX_NAME = 64
_KEY = re.compile(r"[!-~]{16,512}")
_LIMIT = "max_concurrent_requests"
_FORM = "write `NAME: KEY` on a line for each tenant"


@dataclass(frozen=True)
class Tenant:
    name: str
    keys: tuple[str, ...] = field(repr=False)
    max_concurrent_requests: int | None = None


class _DamageError(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"{_place(node.start_mark)}: {problem}")


def _place(mark: yaml.Mark) -> str:
    return f"line {mark.line + 1}, column {mark.column + 1}"


def read_keys_text(path: Path) -> str:
    return read_text(path, _MAX_MIB)


def parse_tenants(text: str, path: Path, reserved: Collection[str] = ()) -> list[Tenant]:
    """`reserved` are the server's own keys, which no tenant may have."""
    try:
        # Nodes have places, and keep `no` and `007` as text. JSON may be indented with tabs.
        root = yaml.compose(text.expandtabs(2).replace("\xa0", " "), yaml.BaseLoader)
        require_bounds([root] if root else [], _MAX_VALUES)
    except OversizeError as error:
        raise PacelineError(f"{path}, {_place(error.mark)}: {error}") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise PacelineError(
            f"{path}{f', {_place(mark)}' if mark else ''}: this is not YAML or JSON, or is "
            "unfinished; check the indentation, quotes and brackets"
        ) from None
    if root is None:
        raise PacelineError(f"{path} is empty; {_FORM}, or `{{}}` for none")
    try:
        return list(_tenants(root, dict.fromkeys(reserved, "the server's environment")))
    except _DamageError as damage:
        raise PacelineError(f"{path}, {damage}") from None


def _tenants(root: yaml.Node, taken: dict[str, str]) -> Iterator[Tenant]:
    if not isinstance(root, yaml.MappingNode):
        raise _DamageError(root, f"this is no mapping of names to keys; {_FORM}")
    lines: dict[str, int] = {}
    for title, entry in root.value:
        name = unicodedata.normalize("NFC", _text(title))
        if not (0 < len(name) <= _MAX_NAME and name.isprintable()):
            raise _DamageError(title, f"use a name of 1 to {_MAX_NAME} printable characters")
        if fold_key(name) in ("key", "keys", _LIMIT):
            raise _DamageError(title, "this is a field, not a name; indent it under its tenant")
        if line := lines.get(name.casefold()):
            raise _DamageError(title, f"line {line} has this name too; list its keys in one place")
        lines[name.casefold()] = title.start_mark.line + 1
        fields = _fields(entry)
        if "keys" not in fields:
            raise _DamageError(title, "this tenant has no key; add `key: KEY` under it")
        yield Tenant(name, tuple(_keys(fields["keys"], taken)), _limit(fields.get(_LIMIT)))


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _DamageError(node, "this is a list or a mapping; give one value, in quotes")
    return str(node.value).strip()


def _fields(entry: yaml.Node) -> dict[str, yaml.Node]:
    if not isinstance(entry, yaml.MappingNode):
        return {"keys": entry}
    fields = {}
    for title, value in entry.value:
        name = "keys" if (folded := fold_key(_text(title))) == "key" else folded
        if name not in ("keys", _LIMIT):
            raise _DamageError(title, f"there is no such field; choose from key, keys, {_LIMIT}")
        if name in fields:
            raise _DamageError(title, f"this tenant has its {name} already; keep one")
        fields[name] = value
    return fields


def _keys(given: yaml.Node, taken: dict[str, str]) -> Iterator[str]:
    for node in given.value if isinstance(given, yaml.SequenceNode) else [given]:
        if not _KEY.fullmatch(key := _text(node)):
            raise _DamageError(
                node,
                "a key has 16 to 512 ASCII characters and no space; "
                "`openssl rand -hex 24` makes one",
            )
        if key in taken:
            raise _DamageError(node, f"{taken[key]} has this key too; use each key once")
        taken[key] = f"line {node.start_mark.line + 1}"
        yield key


def _limit(node: yaml.Node | None) -> int | None:
    if node is None or (text := _text(node)).lower() in ("null", "~"):
        return None
    if not (whole := re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", text)):
        raise _DamageError(node, f"{_LIMIT} is a whole number from 1; leave it out for no limit")
    return int(whole[1])
