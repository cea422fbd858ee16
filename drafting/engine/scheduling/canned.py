"""Canned requests, by which a rollout measures a release: how an engine knows them, and their K."""

import uuid
from collections import Counter
from collections.abc import Mapping
from typing import Any

from drafting.plan import Plan

_PREFIX = "self-test-canned-"
"""Among `OWN_REQUESTS`, so they have no history. vLLM gives a client's ids a prefix of its own."""


def canned_id(k: int) -> str:
    return f"{_PREFIX}{k}-{uuid.uuid4().hex}"


def is_canned(request_id: str) -> bool:
    return request_id.startswith(_PREFIX)


class CannedRequests:
    """Those in one engine."""

    def __init__(self) -> None:
        self.ks: dict[str, int] = {}
        self.rounds = Counter[tuple[int, int]]()
        """Theirs in the latest step, by tokens verified and accepted."""

    def add(self, request_id: str) -> None:
        if is_canned(request_id):
            self.ks[request_id] = int(request_id.removeprefix(_PREFIX).partition("-")[0])

    def owns(self, draft: Mapping[str, Any]) -> bool:
        """A draft that vLLM is about to count. 0.35 does not say whose it is, and to leave out an
        equal one comes to the same."""
        if "request_id" in draft:
            return is_canned(draft["request_id"])
        counts = draft.get("num_verified_tokens", -1), draft.get("num_accepted_tokens", -1)
        if owned := self.rounds[counts] > 0:
            self.rounds[counts] -= 1
        return owned

    def plan(self, requests: int) -> Plan | None:
        """Alone, they run at their own K, whatever is tuned or pinned."""
        return Plan.fixed(max(self.ks.values())) if self.ks and len(self.ks) == requests else None

    def least_k(self, plan: Plan) -> int:
        """Among users' requests, they lift a tuned K from 0, as a probe does. A fixed K holds."""
        return max(self.ks.values()) if self.ks and is_tuned(plan) else 0


def is_tuned(plan: Plan) -> bool:
    return any(band.probes for band in plan.bands)
