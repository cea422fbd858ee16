"""One application's replicas, as a router sees them.

Every proxy has a router, and a conversation's turns may come through any. So the replicas keep the
record of what they have served, and a router catches up on it while it has requests to place.
"""

import asyncio
import logging
import random
import time
import uuid
from collections.abc import Callable
from functools import cached_property

from ray.exceptions import RayError
from starlette.datastructures import Headers

from cluster.ray_internals import call_in_actor
from cluster.ray_internals.routing import SESSION_HEADER, Running
from drafting.fleet.failures import Failures
from serve.http.credentials import credential
from serve.routing.policy import Holdings, rank
from serve.routing.prompts import Prompt, read_model, read_prompt
from serve.routing.replica_side import REQUEST_ID, Offer, claim_seat, tell_news
from serve.routing.seats import Answer, Claim

logger = logging.getLogger("ray.serve")

NEWS_SECONDS_A_REPLICA = 0.02
"""So a router makes at most 50 calls a second for news, however many replicas there are."""
_NEWS_WAIT_SECONDS = 0.25
_CLAIM_SECONDS = 2.0
_FAILED = "Paceline could not rank the replicas, and takes any: {}"


class Arrival:
    """A request that is to be placed. Its body is read no further than the choice needs."""

    def __init__(self, headers: Headers, body: bytes) -> None:
        self.id, self.key = headers.get(REQUEST_ID, ""), credential({"headers": headers.raw})
        self._body = body
        self._session = headers.get(SESSION_HEADER) or headers.get(SESSION_HEADER.replace("-", "_"))

    @cached_property
    def model(self) -> str | None:
        return read_model(self._body)

    @cached_property
    def prompt(self) -> Prompt:
        return read_prompt(self._body, self.key, self._session or "")


class _Replica(Holdings):
    def __init__(self, running: Running) -> None:
        self.id, self.actor, self.offer = running.id, running.actor, Offer(**running.metadata)
        super().__init__(self.offer.max_num_seqs)
        self.names = {model["id"] for model in self.offer.models}
        self.cursor = 0
        self.asking: asyncio.Task[None] | None = None
        self.silent = False
        """It has not answered its last claim, nor anything since."""


class Replicas:
    def __init__(self, running: Callable[[], list[Running]]) -> None:
        self._running, self._name = running, uuid.uuid4().hex
        self._known: dict[str, _Replica] = {}
        self._offers: list[Offer] = []
        self._asked_at = 0.0
        self._asking: list[asyncio.Task[None]] = []
        self._failures = Failures(logger, _FAILED.format)

    def __len__(self) -> int:
        return len(self._current())

    def offers(self) -> list[Offer]:
        """While none runs, those of the last that did."""
        self._current()
        return self._offers

    async def choose(self, arrival: Arrival | None) -> str | None:
        """The replica's id. Without an arrival, any will do."""
        replicas = self._current()
        if arrival and len(replicas) > 1:  # in a rollout, only one release may have an adapter
            replicas = [r for r in replicas if arrival.prompt.model in r.names] or replicas
        if arrival and len(replicas) > 1:
            with self._failures.survived():
                await self._catch_up()
                if seated := await self._seat(replicas, arrival):
                    return seated.id
        return min(replicas, key=lambda r: (r.silent, random.random())).id if replicas else None

    def _current(self) -> list[_Replica]:
        known = self._known
        self._known = {r.id: known.get(r.id) or _Replica(r) for r in self._running() if r.metadata}
        self._offers = [replica.offer for replica in self._known.values()] or self._offers
        return list(self._known.values())

    async def _catch_up(self) -> None:
        now = time.monotonic()
        if now - self._asked_at > NEWS_SECONDS_A_REPLICA * len(self._known):
            self._asked_at, self._asking = now, []
            for replica in self._known.values():
                if not replica.asking or replica.asking.done():  # a frozen one is waited for once
                    replica.asking = asyncio.create_task(self._hear_from(replica))
                    self._asking.append(replica.asking)
        left = self._asked_at + _NEWS_WAIT_SECONDS - now
        if left > 0 and (unanswered := [task for task in self._asking if not task.done()]):
            await asyncio.wait(unanswered, timeout=left)

    async def _hear_from(self, replica: _Replica) -> None:
        try:
            news = await call_in_actor(replica.actor, tell_news, self._name, replica.cursor)
        except RayError:
            replica.silent = True
            return
        replica.load, replica.cursor, replica.silent = news.load, news.cursor, False
        for prompt in news.prompts:
            replica.add(prompt)

    async def _seat(self, replicas: list[_Replica], arrival: Arrival) -> _Replica | None:
        """None only if each one has said that it is full, or is silent."""
        claim = Claim(self._name, arrival.id, arrival.prompt)
        ranked = rank([r for r in replicas if not r.silent], arrival.prompt)
        contested = None
        for replica in ranked + [r for r in replicas if r.silent]:
            answer = await self._claim(replica, claim, arrival.key)
            if answer is Answer.SEATED:
                replica.add(arrival.prompt)
            if answer is Answer.CONTESTED:
                contested = contested or replica
            elif answer is not Answer.FULL:
                return replica
        return contested

    async def _claim(self, replica: _Replica, claim: Claim, key: str) -> Answer:
        answer: Answer
        replica.claiming += 1
        try:
            async with asyncio.timeout(_CLAIM_SECONDS):
                answer, replica.load = await call_in_actor(replica.actor, claim_seat, claim, key)
            replica.silent = False
        except (RayError, TimeoutError):
            answer, replica.silent = Answer.FULL, True
        finally:
            replica.claiming -= 1
        return answer
