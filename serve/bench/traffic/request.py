"""One request of a file."""

from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True)
class Lengths:
    """What a trace keeps of a prompt."""

    tokens: int
    blocks: tuple[str, ...]
    """Prompts that begin with the same of these share that prefix."""


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    route: str = CHAT
    place: str = ""
    size: int = 0
    """About how many bytes its record has."""
    seconds: float | None = None
    """When it arrived, on the file's own clock."""
    unread_time: str | None = None
    """A `timestamp` that is neither a number nor in ISO 8601."""
    session: str | None = None
    lengths: Lengths | None = None
    """In place of a prompt."""
    logged: bool = False
    """Whether it was really sent, so that what its body leaves out is the server's to choose."""
    ignored: frozenset[str] = frozenset()
    """What its record has besides."""

    @property
    def messages(self) -> Messages:
        text = self.body.get("prompt", self.body.get("input"))
        found: Messages = self.body.get("messages") or [{"role": "user", "content": text}]
        return found

    @property
    def limit(self) -> int | None:
        return next((self.body[key] for key in LIMITS if self.body.get(key)), None)


@dataclass(frozen=True)
class Skipped:
    """A record that is sound, but asks for no generation."""

    why: str
