"""What speculation did for one traced request. It leaves the engine in a trace header.

vLLM's `per_request_spec_decode_metrics` cannot replace it. That adds a field to every user's
response, has neither K nor the wait for drafters, and comes only with a request that the engine
itself ends: not with one that is cancelled, or that meets a stop string.
"""

import msgspec


class RequestTally(msgspec.Struct):
    drafted: int = 0
    accepted: int = 0
    waited: float = 0.0
    """Seconds that its steps waited for separate drafters."""
    rounds_by_k: dict[int, int] = {}
    by_source: dict[str, tuple[int, int]] = {}
    """Tokens drafted and accepted."""

    def add(self, k: int, source: str, drafted: int, accepted: int, waited: float) -> None:
        if drafted:
            before = self.by_source.get(source, (0, 0))
            self.by_source[source] = before[0] + drafted, before[1] + accepted
        self.drafted += drafted
        self.accepted += accepted
        self.waited += waited
        self.rounds_by_k[k] = self.rounds_by_k.get(k, 0) + 1

    @property
    def k(self) -> int:
        """The K of most of its steps."""
        return max(self.rounds_by_k, key=self.rounds_by_k.__getitem__, default=0)

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_text(cls, text: str) -> "RequestTally":
        return msgspec.json.decode(text or "{}", type=cls)
