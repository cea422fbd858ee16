"""Keeps what the tuners have learned: on the replicas, and in the state file."""

from drafting.fleet.members import Member
from drafting.fleet.messages import Settings
from drafting.fleet.state_store import Owner, StateStore
from drafting.tuner.saved_state import Memory

_SECONDS = 2.0
"""Also the longest that a step waits to be learned from."""


class Backups:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.stale = False
        """Whether there is anything new to keep."""
        self._file: StateStore | None = None
        self._memories: dict[str, Memory] = {}
        self._serial = 0
        self._saved_at = float("-inf")

    @property
    def warning(self) -> str | None:
        return self._file.warning if self._file else None

    def open(self, settings: Settings) -> dict[str, Memory]:
        """Use the file that these settings name, and return what it holds."""
        path = settings.state_path if settings.tuning else None
        self._file = StateStore(path, settings.identity, self._owner) if path else None
        return self._file.load() if self._file else {}

    def is_due(self, now: float) -> bool:
        return (self.stale or not self._serial) and now - self._saved_at >= _SECONDS

    def save(self, memories: dict[str, Memory], now: float) -> None:
        if self._file and self.stale:
            self._file.save(memories)
        self._memories, self._saved_at, self.stale = memories, now, False
        self._serial += 1

    def news_for(self, member: Member) -> dict[str, Memory]:
        known, member.backup_serial = member.backup_serial, self._serial
        return {} if known == self._serial else self._memories
