"""Gives each release that names one `autotune.state_path` a file that no other writes.

The first has the path itself, and says so in `PATH.owner`. The rest have `PATH.APPLICATION-DIGEST`.
Any of them starts from the newest file that was learned for the same models.
"""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from drafting.fleet.state_file import StateFile
from drafting.tuner.saved_state import Memory

_KEPT = 8
"""Files of one application's other releases."""
_DIGITS = 12


@dataclass(frozen=True)
class Owner:
    app: str = "default"
    release: str = ""


class StateStore:
    """No failure here is raised: each costs only a cold start."""

    def __init__(self, path: str, identity: dict[str, str], owner: Owner) -> None:
        self._path, self._identity = Path(os.path.expanduser(path)), identity
        # Under plain `serve run`, one release may load other weights at its next start.
        key = json.dumps([owner.app, owner.release, identity], sort_keys=True).encode()
        self._app = re.sub(r"[^\w-]", "_", owner.app)[:60]
        name = f"{self._app}-{hashlib.sha256(key).hexdigest()[:_DIGITS]}"
        self._own = self._path if self._claims(name) else Path(f"{self._path}.{name}")
        self._file = StateFile(str(self._own), identity)

    @property
    def warning(self) -> str | None:
        return self._file.warning

    def _claims(self, name: str) -> bool:
        if self._path.exists() and not self._path.is_file():
            return True  # so that the mistake is told
        claim = Path(f"{self._path}.owner")
        with contextlib.suppress(OSError):
            claim.parent.mkdir(parents=True, exist_ok=True)
            with claim.open("x", encoding="utf-8") as file:
                file.write(name)
        try:
            return claim.read_bytes().strip() == name.encode()
        except OSError:
            return False

    def load(self) -> dict[str, Memory]:
        others = [path for path in self._newest_first(r"[\w-]*") if path != self._own]
        peeked = (StateFile(str(path), self._identity).peek() for path in others)
        found = self._file.load() or next(filter(None, peeked), {})
        past = [p for p in self._newest_first(self._app) if p not in (self._own, self._path)]
        for path in past[_KEPT:]:
            with contextlib.suppress(OSError):
                path.unlink()
        return found

    def save(self, by_hardware: dict[str, Memory]) -> None:
        self._file.save(by_hardware)

    def _newest_first(self, app_pattern: str) -> list[Path]:
        names = re.compile(rf"{re.escape(self._path.name)}(\.{app_pattern}-[0-9a-f]{{{_DIGITS}}})?")
        dated = []
        with contextlib.suppress(OSError):
            for path in self._path.parent.iterdir():
                if names.fullmatch(path.name):
                    with contextlib.suppress(OSError):  # another release may be pruning
                        dated.append((path.stat().st_mtime_ns, path))
        return [path for _, path in sorted(dated, reverse=True)]
