"""The unit of a comparison."""

import json
from dataclasses import dataclass
from functools import cached_property

from serve.bench.results import Level
from serve.bench.traffic.request import Messages, Request


@dataclass(frozen=True)
class Turn:
    """One phase of one repeat. Each arm that takes it gets the same requests at the same times."""

    number: int
    repeat: int
    place: int
    """Among the phases of its repeat."""
    workload: str
    level: Level
    requests: list[Request]
    arrivals: list[float] | None = None
    """In an open loop, the seconds after which each request is due."""

    @property
    def prompts(self) -> list[Messages]:
        return [request.messages for request in self.requests]

    @cached_property
    def identities(self) -> list[int]:
        """Equal for requests that are the same, unless a log really had both."""
        return [
            hash(r.place if r.lengths or r.seconds is not None else json.dumps(r.body))
            for r in self.requests
        ]

    def sessions(self) -> list[list[int]]:
        """The requests' numbers, in lists that must each go in order."""
        found: dict[object, list[int]] = {}
        for number, request in enumerate(self.requests):
            found.setdefault(request.session or number, []).append(number)
        return list(found.values())
