"""Workloads: the files of `--prompts`, of which only as much is read as is sent."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path

from drafting.errors import PacelineError
from serve.bench.traffic.conventions import counts_milliseconds, with_sessions
from serve.bench.traffic.records import SUFFIXES, Record, plain_name, read_records
from serve.bench.traffic.request import Messages, Request, Skipped
from serve.bench.traffic.shapes import as_request, names_a_prompt

__all__ = ["Messages", "Workload", "in_turns", "read_prompts", "read_workloads"]

_SHIPPED = Path(__file__).parent / "workloads"
_RECORDS_TO_JUDGE = 20
KEPT_MIB = 64
"""Of one file, after which its requests come round again."""


class Workload:
    def __init__(self, name: str, path: Path, prompt_key: str | None = None) -> None:
        self.name, self.path, self._source, self._prompt_key = name, path, path, prompt_key
        self.skipped: dict[str, str] = {}
        """Why, by its place, for each record so far that asks for no generation."""
        if path.is_fifo():  # it can be read only once
            self._copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
            with path.open("rb") as pipe:
                shutil.copyfileobj(pipe, self._copy)
            self._copy.flush()
            self._source = Path(self._copy.name)
        self.in_milliseconds = counts_milliseconds(islice(self._records(), _RECORDS_TO_JUDGE))
        self.first = next(iter(self))
        self.is_partly_used = False

    def _records(self) -> Iterator[Record]:
        is_prompt = partial(names_a_prompt, prompt_key=self._prompt_key)
        return read_records(self._source, str(self.path), is_prompt)

    def __iter__(self) -> Iterator[Request]:
        found = None
        for record in with_sessions(self._records()):
            request = as_request(record, self._prompt_key, self.in_milliseconds)
            if isinstance(request, Skipped):
                self.skipped[record.place] = request.why
            else:
                yield (found := request)
        if not found:
            why = "".join(f" (its records have {w})" for w in set(self.skipped.values()))
            raise PacelineError(f"{self.path} has no prompts{why}; put one on each line")

    def for_ever(self) -> Iterator[Request]:
        """Each time round, its sessions are new ones."""
        kept: list[Request] = []

        def read() -> Iterator[Request]:
            size = 0
            for request in self:
                kept.append(request)
                yield request
                if (size := size + request.size) > KEPT_MIB << 20:
                    self.is_partly_used = True
                    return

        for lap in count():
            for request in kept if lap else read():
                session = request.session and f"{self.name} {lap} {request.session}"
                yield replace(request, session=session)


def read_workloads(paths: Sequence[Path], prompt_key: str | None = None) -> list[Workload]:
    """A workload for each file, also of a folder. Without paths, the shipped ones."""
    files = []
    for path in paths or [_SHIPPED]:
        if not path.is_dir():
            files.append(path)
        elif inside := [p for p in path.iterdir() if plain_name(p).suffix.lower() in SUFFIXES]:
            files += sorted(inside)
        else:
            raise PacelineError(f"{path} holds no {', '.join(SUFFIXES)} file; name a prompt file")
    stems = [plain_name(file).stem for file in files]
    return [
        Workload(stem if stems.count(stem) == 1 else str(file), file, prompt_key)
        for stem, file in zip(stems, files, strict=True)
    ]


def in_turns(workloads: Sequence[Workload]) -> Iterator[Request]:
    """One request from each workload in turn, for ever."""
    return chain.from_iterable(zip(*(w.for_ever() for w in workloads), strict=True))


def read_prompts(path: Path) -> list[Messages]:
    return [request.messages for request in Workload(path.stem, path)]
