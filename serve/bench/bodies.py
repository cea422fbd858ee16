"""The body that an endpoint is sent for each request of a turn."""

import hashlib
import secrets
from collections import Counter
from dataclasses import dataclass
from typing import Any

from serve.bench.traffic.request import CHAT, COMPLETIONS, LIMITS, RESPONSES, Request
from serve.bench.traffic.synthetic import made_up
from serve.bench.turn import Turn


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    takes_salt: bool
    """Whether it is vLLM. Other servers may refuse a request with `cache_salt`."""
    models: tuple[str, ...] = ()
    """All that it serves."""
    tokens: tuple[int, ...] = ()
    """Some of its tokenizer's, to make prompts of an exact length from."""


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def requests(
    endpoint: Endpoint, turn: Turn, max_tokens: int, caps: bool = False
) -> list[dict[str, Any]]:
    """A salt keeps a prompt that comes round again, in this turn or another, from the prefix cache.

    Different prompts of one turn have the same salt, so they still share a system prompt.
    """
    bodies, seen, salt = [], Counter[int](), secrets.token_hex(8)
    for request, same in zip(turn.requests, turn.identities, strict=True):
        body = _body(endpoint, request, max_tokens, caps)
        seen[same] += 1
        if endpoint.takes_salt:
            body["cache_salt"] = digest(salt, seen[same], body.get("cache_salt"))
        bodies.append(body)
    return bodies


def _body(endpoint: Endpoint, request: Request, max_tokens: int, caps: bool) -> dict[str, Any]:
    body = ({} if request.logged else {"temperature": 0}) | request.body | {"stream": True}
    if body.get("model") not in endpoint.models:
        body["model"] = endpoint.model
    limit = min(request.limit or max_tokens, max_tokens) if caps else request.limit or max_tokens
    keys = [key for key in LIMITS if body.pop(key, None) and key != "max_output_tokens"]
    keys = ["max_output_tokens"] if request.route == RESPONSES else keys or ["max_tokens"]
    body |= dict.fromkeys(keys, limit)
    if type(body.get("min_tokens")) is int:
        body["min_tokens"] = min(body["min_tokens"], limit)
    if request.route in (CHAT, COMPLETIONS):
        body["stream_options"] = {"include_usage": True}
    if request.lengths:
        body["prompt"] = made_up(request.lengths, request.place, endpoint.tokens)
        body |= {"ignore_eos": True} if endpoint.takes_salt else {}
    return body
