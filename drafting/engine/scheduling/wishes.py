"""What a request asks of speculation. It enters the engine in a trace header, which, unlike its
sampling parameters, a client cannot write and vLLM does not log."""

from typing import Any

import msgspec

_HEADER = "paceline-wishes"

OWN_REQUESTS = ("self-test-", "warm-up-")
"""The ids of Paceline's own requests begin so. They have no history."""


class Wishes(msgspec.Struct, frozen=True):
    max_k: int | None = None
    prediction: bytes = b""
    """Tokens, as int32."""

    def send_with(self, request: Any) -> None:
        text = msgspec.json.encode(self).decode()
        request.trace_headers = {**(request.trace_headers or {}), _HEADER: text}

    @classmethod
    def take_from(cls, request: Any) -> "Wishes | None":
        """Headers that stay with a request are sent back with each of its outputs."""
        headers = dict(request.trace_headers or {})
        text = headers.pop(_HEADER, None)
        request.trace_headers = headers or None
        return msgspec.json.decode(text, type=cls) if text else None
