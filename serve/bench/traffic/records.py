"""Streams the records of a file: JSON Lines, JSON, a table, or lines of text."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import ijson

from drafting.errors import PacelineError
from serve.bench.traffic.lines import COMPRESSED, MAX_RECORD_MIB, lines, opened, too_long

_JSON_LINES, _TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
SUFFIXES = (*_JSON_LINES, ".json", *_TABLES, ".txt")
_LISTS = ("data", "requests", "prompts", "questions", "records", "items", "examples", "instances")
"""Keys under which one JSON object may hold all the records."""
_PIECE = 1 << 16
_TITLE_ROWS = 10
_MAX_DEPTH = 200  # ijson's memory grows with its square


@dataclass(frozen=True)
class Record:
    place: str
    """Its file and line, for messages."""
    value: Any
    size: int


def plain_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def read_records(path: Path, name: str, is_prompt: Callable[[str], bool]) -> Iterator[Record]:
    """A table's header is the row with a cell that `is_prompt`."""
    suffix = plain_name(Path(name)).suffix.lower()
    with opened(path, name) as text:
        head = text.read(_PIECE).lstrip("\ufeff")
    with opened(path, name) as text:
        if suffix in (*_JSON_LINES, ".json") or re.match(r'\s*(\[\s*)?\{\s*"', head):
            prefix = _json_prefix(head, suffix, is_prompt)
            yield from _json_lines(text, name) if prefix is None else _json(text, name, prefix)
        elif header := _header(head, suffix, is_prompt):
            yield from _table(text, name, *header)
        elif suffix in _TABLES and head.strip() and next(lines(text, name)):
            raise PacelineError(
                f"{name} has no column of prompts or of lengths; its first line is "
                f"{head.strip().splitlines()[0][:80]!r}. Head one `prompt`, or pass --prompt-key"
            )
        else:
            for number, line in enumerate(lines(text, name), 1):
                if line.strip():
                    yield Record(f"{name}, line {number}", line.strip(), len(line))


def _json_prefix(head: str, suffix: str, is_prompt: Callable[[str], bool]) -> str | None:
    """Where the records lie, in ijson's terms. None if each is a line."""
    head = head.lstrip()
    if head.startswith("["):
        is_a_chat = suffix in _JSON_LINES and re.match(r'\[ *\{ *"(role|content)"', head)
        return None if is_a_chat else "item"
    if suffix not in _JSON_LINES and (key := _list_of_records(head, is_prompt)):
        return f"{key}.item"
    first = head.partition("\n")[0].rstrip()
    is_spread = first == "{" or (suffix == ".json" and first.endswith((",", "[", "{")))
    return "" if is_spread else None


def _list_of_records(head: str, is_prompt: Callable[[str], bool]) -> str | None:
    """Its key, unless the object around it is itself one of the records."""
    found, objects = None, 0
    with suppress(ijson.JSONError, UnicodeError):
        for prefix, event, value in _events(head.encode(errors="replace")):
            objects += (prefix, event) == ("", "start_map")
            if objects > 1 or ((prefix, event) == ("", "map_key") and is_prompt(value)):
                return None
            if event == "start_array" and prefix.lower() in _LISTS:
                found = found or prefix
    return found


def _events(source: Any) -> Any:
    def shallow() -> Iterator[tuple[str, Any]]:
        depth = 0
        for event, value in ijson.basic_parse(source, multiple_values=True, use_float=True):
            if (
                depth := depth + event.startswith("start_") - event.startswith("end_")
            ) > _MAX_DEPTH:
                raise ijson.JSONError(f"it is nested more than {_MAX_DEPTH} deep")
            yield event, value

    return ijson.parse(shallow())


def _json_lines(text: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(lines(text, name), 1):
        place = f"{name}, line {number}"
        try:
            if line.strip():
                yield Record(place, json.loads(line.strip()), len(line))
        except (ValueError, RecursionError):
            cure = 'write each line as {"prompt": "..."} or {"messages": [...]}'
            raise PacelineError(f"{place}: this is not one JSON value; {cure}") from None


def _json(text: TextIO, name: str, prefix: str) -> Iterator[Record]:
    count, size, line, ended = 0, 0, 0, True

    def pieces() -> Iterator[bytes]:
        nonlocal size, line, ended
        while piece := text.readline(_PIECE):
            line, ended, size = line + ended, piece.endswith("\n"), size + len(piece)
            if size > MAX_RECORD_MIB << 20:
                raise too_long(f"{name}, line {line}")
            yield piece.lstrip("\ufeff").removesuffix("\x1a").encode(errors="surrogateescape")

    source = ijson.from_iter(filter(None, pieces()))
    try:
        for value in ijson.items(_events(source), prefix):
            count, size = count + 1, 0
            yield Record(f"{name}, record {count}", value, len(json.dumps(value)))
    except (ijson.JSONError, UnicodeError) as error:
        why = " ".join(str(error).splitlines()[:1])[:80]
        raise PacelineError(
            f"{name}, line {line}: this is not JSON in UTF-8 ({why}); mend it, or write JSON Lines"
        ) from None


def _header(head: str, suffix: str, is_prompt: Callable[[str], bool]) -> tuple[int, str] | None:
    """Its line's number, and the delimiter. Only a file named as a table may have a title."""
    named = suffix in _TABLES
    for number, line in enumerate(head.split("\n")[: _TITLE_ROWS if named else 1], 1):
        for delimiter in sorted(",;\t|", key=lambda mark: -line.count(mark)):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=named), [])
            like_names = len(cells) > 1 and all(re.fullmatch(r"\w[\w .-]{,40}", c) for c in cells)
            if (named or like_names) and any(map(is_prompt, cells)):
                return number, delimiter
    return None


def _table(text: TextIO, name: str, header_line: int, delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_MIB << 20)
    source = lines(text, name)
    for _ in range(header_line - 1):
        next(source)
    rows = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{name}, line {header_line}"
    cure = f'put a cell that holds {delimiter!r} in double quotes, and write a " inside them twice'
    try:
        columns = next(rows)
        while True:
            place = f"{name}, line {header_line + rows.line_num}"
            if (cells := next(rows, None)) is None:
                return
            if "".join(cells[len(columns) :]).strip():
                raise PacelineError(f"{place}: there are more cells than headings; {cure}")
            fields = {k: v.strip() for k, v in zip(columns, cells, strict=False) if v.strip()}
            if fields and cells != columns:  # joined files repeat their header
                yield Record(place, dict.fromkeys(columns, "") | fields, sum(map(len, cells)))
    except csv.Error as error:
        raise PacelineError(f"{place}: {error}; {cure}") from None
