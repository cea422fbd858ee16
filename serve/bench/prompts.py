"""Reads prompt files: JSON Lines, or text with a prompt on each line."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle
from pathlib import Path
from typing import Any

from drafting.errors import PacelineError
from serve.config.text_file import read_text

Messages = list[dict[str, Any]]

_SHIPPED = Path(__file__).parent / "workloads"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_MIB = 64


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[Messages]


def read_workloads(paths: Sequence[Path]) -> list[Workload]:
    """A workload for each file, also of a folder. Without paths, the shipped ones."""
    files = []
    for path in paths or [_SHIPPED]:
        if not path.is_dir():
            files.append(path)
        elif inside := [p for p in path.iterdir() if p.suffix.lower() in (*_JSON_SUFFIXES, ".txt")]:
            files += sorted(inside)
        else:
            raise PacelineError(f"{path} holds no .jsonl or .txt file; name a prompt file")
    return [Workload(file.stem, read_prompts(file)) for file in files]


def in_turns(workloads: Sequence[Workload]) -> Iterator[Messages]:
    """One prompt from each workload in turn, for ever."""
    return chain.from_iterable(zip(*(cycle(w.prompts) for w in workloads), strict=True))


def read_prompts(path: Path) -> list[Messages]:
    text = read_text(path, _MAX_MIB)
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise PacelineError(f"{path} has no prompts; put one on each line")
    if path.suffix.lower() in _JSON_SUFFIXES or lines[0][1].startswith('{"'):
        return [_from_json(line, f"{path}, line {number}") for number, line in lines]
    return [[{"role": "user", "content": line}] for _, line in lines]


def _from_json(line: str, place: str) -> Messages:
    cure = 'write each line as {"prompt": "..."} or {"messages": [...]}'
    try:
        record = json.loads(line.lstrip("\ufeff"))  # joined files keep their marks
    except (ValueError, RecursionError):
        raise PacelineError(f"{place}: this is not one JSON value; {cure}") from None
    fields = {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
    prompt, messages = fields.get("prompt", record), fields.get("messages")
    if isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}]
    if isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages):
        return messages
    raise PacelineError(f"{place}: there is no prompt; {cure}")
