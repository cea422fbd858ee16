"""The separate drafters that a fleet's targets may use."""

from typing import NamedTuple

from drafting.fleet.members import SILENT_SECONDS
from drafting.fleet.status import DrafterStatus
from drafting.remote.protocol import Endpoint


class Registration(NamedTuple):
    endpoint: Endpoint
    status: DrafterStatus
    heard_at: float


class Drafters:
    def __init__(self) -> None:
        self._known: dict[str, Registration] = {}

    def register(self, endpoint: Endpoint, status: DrafterStatus, now: float) -> None:
        self._known[endpoint.id] = Registration(endpoint, status, now)

    def live(self, now: float) -> list[Registration]:
        live = [known for known in self._known.values() if now - known.heard_at < SILENT_SECONDS]
        self._known = {known.endpoint.id: known for known in live}
        return live
