"""What routers call in a Target replica, past Serve's queue of requests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from serve.routing.policy import Load
from serve.routing.seats import Answer, Claim, News, Seats

REQUEST_ID = "x-request-id"


@dataclass(frozen=True)
class Offer:
    """What a replica serves. Serve hands it to every router, as the replica's metadata."""

    models: list[dict[str, Any]]
    """As in `/v1/models`."""
    max_num_seqs: int
    max_body_bytes: int
    max_body_seconds: float


class TakeSeats:
    """Stands behind `Admission`, so a seat is given up just as its request counts as in flight."""

    def __init__(self, app: ASGIApp, seats: Seats) -> None:
        self._app, self._seats = app, seats

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            self._seats.take(Headers(scope=scope).get(REQUEST_ID, ""))
        await self._app(scope, receive, send)


_seats: Seats
_seat: Callable[[Claim, str, Seats], Answer]


def open_seats(seats: Seats, seat: Callable[[Claim, str, Seats], Answer]) -> None:
    global _seats, _seat
    _seats, _seat = seats, seat


def claim_seat(_replica: Any, claim: Claim, key: str) -> tuple[Answer, Load]:
    return _seat(claim, key, _seats), _seats.load()


def tell_news(_replica: Any, router: str, cursor: int) -> News:
    return _seats.news(router, cursor)
