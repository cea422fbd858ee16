"""A file of tuner state, from which a restarted tuner begins warm."""

import contextlib
import errno
import itertools
import os
import uuid
from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError, model_validator

from drafting.spec import is_commit
from drafting.tuner.saved_state import Memory, Record

_MAX_BYTES = 16 << 20


class _Contents(Record):
    format: Literal["paceline-tuner-state"]
    version: Literal[1, 2]
    identity: dict[str, str]
    """What was tuned. State is of no use to another target, drafter or parallelism."""
    by_hardware: dict[str, Memory]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        """Only version 1 may leave out what version 2 added."""
        given = (memory.model_fields_set for memory in self.by_hardware.values())
        if self.version > 1 and any(names != set(Memory.model_fields) for names in given):
            raise ValueError(f"version {self.version} needs {', '.join(Memory.model_fields)}")
        return self


class StateFile:
    """No failure here is raised: each costs only a cold start, and is kept as `warning`."""

    def __init__(self, path: str, identity: dict[str, str]) -> None:
        self._path = Path(os.path.expanduser(path))
        self._identity = identity
        self._load_warning: str | None = None
        self._save_warning: str | None = None
        self._may_write = True

    @property
    def warning(self) -> str | None:
        return self._save_warning or self._load_warning

    def peek(self) -> dict[str, Memory]:
        """What another owner's file holds, if that is of use. It is left as it is."""
        try:
            contents = self._read()
        except (OSError, ValidationError):
            return {}
        return contents.by_hardware if self._suits(contents) else {}

    def _read(self) -> _Contents:
        if self._path.exists() and not self._path.is_file():
            raise OSError(errno.EINVAL, "it is not a regular file")
        with self._path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        return _Contents.model_validate_json(raw.removeprefix(b"\xef\xbb\xbf"))

    def _suits(self, contents: _Contents) -> bool:
        """State that names no commit, as from before commits were resolved, may be of this one."""
        theirs, ours = dict(contents.identity), dict(self._identity)
        for key in ("revision", "drafter_revision"):
            if is_commit(ours.get(key)) and not is_commit(theirs.get(key)):
                theirs[key] = ours[key]
        return theirs == ours

    def load(self) -> dict[str, Memory]:
        try:
            try:
                contents = self._read()
            except ValidationError:
                self._set_aside("is damaged, or not tuner state that this release can read")
                return {}
            if self._suits(contents):
                return contents.by_hardware
            self._set_aside("was learned for another target or drafter")
        except FileNotFoundError:
            pass
        except OSError as error:
            self._may_write = False  # what could not be read or moved must not be overwritten
            self._load_warning = self._unusable(error)
        return {}

    def _set_aside(self, why: str) -> None:
        names = (Path(f"{self._path}.aside-{n}") for n in itertools.count(1))
        aside = self._path.rename(next(name for name in names if not name.exists()))
        self._load_warning = f"{self._path} {why}. It is kept as {aside}; tuning started cold."

    def save(self, by_hardware: dict[str, Memory]) -> None:
        if not self._may_write:
            return
        contents = _Contents(
            format="paceline-tuner-state",
            version=2,
            identity=self._identity,
            by_hardware=by_hardware,
        )
        partial = Path(f"{self._path}.{uuid.uuid4().hex[:8]}.partial")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(contents.model_dump_json(indent=1), encoding="utf-8")
            partial.replace(self._path)
            self._save_warning = None
        except OSError as error:
            self._save_warning = self._unusable(error)
            with contextlib.suppress(OSError):
                partial.unlink()

    def _unusable(self, error: OSError) -> str:
        return (
            f"Tuner state is not kept in {self._path}: {error.strerror}. "
            "Point autotune.state_path at a file that the cluster can read and write."
        )
