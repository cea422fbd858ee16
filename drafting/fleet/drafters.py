"""The separate drafters that a fleet's targets may use."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from drafting.fleet.members import SILENT_SECONDS
from drafting.fleet.status import DrafterStatus
from drafting.remote.protocol import Endpoint


class Registration(NamedTuple):
    endpoint: Endpoint
    status: DrafterStatus
    heard_at: float


def can_borrow(ours: Mapping[str, str], theirs: Mapping[str, str]) -> bool:
    """By two releases' identities. A target or a drafter in common means one tokenizer."""
    shared = any(ours.get(key) == theirs.get(key) for key in ("target", "drafter"))
    return shared and ours.get("placement") == "separate"


class Drafters:
    def __init__(self) -> None:
        self._known: dict[str, Registration] = {}
        self._borrowed: dict[Endpoint, float] = {}

    def register(self, endpoint: Endpoint, status: DrafterStatus, now: float) -> None:
        self._known[endpoint.id] = Registration(endpoint, status, now)

    def borrow(self, endpoint: Endpoint, now: float) -> None:
        self._borrowed[replace(endpoint, borrowed=True)] = now

    def endpoints(self, now: float) -> tuple[Endpoint, ...]:
        self._borrowed = {e: at for e, at in self._borrowed.items() if now - at < SILENT_SECONDS}
        return (*(known.endpoint for known in self.live(now)), *self._borrowed)

    def live(self, now: float) -> list[Registration]:
        """The release's own."""
        live = [known for known in self._known.values() if now - known.heard_at < SILENT_SECONDS]
        self._known = {known.endpoint.id: known for known in live}
        return live
