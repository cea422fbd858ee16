"""Several applications behind one address, told apart by a request's `model`."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from serve.http.errors import error_response
from serve.routing.replicas import Replicas

_OWN = {"/health": None, "/speculation": None, "/v1/models": "GET", "/metrics": "GET"}


def is_about_all(method: str, path: str) -> bool:
    """Whether the Gateway answers it, rather than one model."""
    return _OWN.get(path.rstrip("/"), "") in (None, method)


class Models:
    def __init__(self, applications: Mapping[str, Replicas]) -> None:
        self.applications = applications

    def cards(self) -> list[dict[str, Any]]:
        offers = (offer for replicas in self.applications.values() for offer in replicas.offers())
        return list({card["id"]: card for offer in offers for card in offer.models}.values())

    def down(self) -> list[str]:
        return [name for name, replicas in self.applications.items() if not len(replicas)]

    def any_running(self) -> str:
        running = (name for name, replicas in self.applications.items() if len(replicas))
        return next(running, next(iter(self.applications)))

    def application_for(self, method: str, model: str | None) -> str | Response:
        """A name that none has goes to any, which checks the key and then answers OpenAI's 404."""
        if model is None:
            return next(iter(self.applications)) if method == "POST" else self.any_running()
        for name, replicas in self.applications.items():
            if any(card["id"] == model for offer in replicas.offers() for card in offer.models):
                return name
        if unseen := [
            name for name, replicas in self.applications.items() if not replicas.offers()
        ]:
            return not_running(unseen)
        return self.any_running()


def not_running(applications: list[str]) -> Response:
    return error_response(503, f"no replica of {' or '.join(applications)} is running; try again")
