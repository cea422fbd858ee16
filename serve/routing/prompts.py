"""What routing needs of a request. A router has no tokenizer, so it hashes the prompt's text."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_LEAST_BLOCK_BYTES = 64
_BLOCKS_SO_FAR = 32
"""A block is at least this part of all before it, so that a megabyte has only 230."""
_IN_ORDER = ("tools", "system", "instructions", "messages", "input", "prompt", "token_ids")
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:.+\r\n)*\r\n(.{1,1024})\r\n')
_LEADING_MODEL = re.compile(rb'\s*\{\s*"model"\s*:\s*"([^"\\]{1,1024})"')


@dataclass(frozen=True)
class Prompt:
    model: str | None = None
    prefixes: tuple[int, ...] = ()
    """Hashes of ever longer beginnings."""
    session: int | None = None
    size: int = 0
    """In bytes of text."""
    opens: bool = False
    """It is certainly a conversation's first turn."""


def read_prompt(body: bytes, credential: str = "", session: str = "") -> Prompt:
    """Never raises: the replica says what is wrong with a body."""
    try:
        request = json.loads(body)
        if isinstance(request, dict):
            return _of_request(request, credential, session)
    except (ValueError, RecursionError):
        if named := _LEADING_MODEL.match(body) or _FORM_MODEL.search(body):
            return Prompt(named[1].decode(errors="replace"))
    return Prompt()


def _of_request(request: dict[str, Any], credential: str, session: str) -> Prompt:
    model = request.get("model")
    # Tenants, salts and adapters each have their own cache.
    owner = hashlib.blake2b(_json([credential, model, request.get("cache_salt")]), digest_size=8)
    named = None
    if name := session or request.get("prompt_cache_key"):
        named = int.from_bytes(
            hashlib.blake2b(_json(name), digest_size=8, key=owner.digest()).digest()
        )
    prefixes, size, block_end = [], 0, _LEAST_BLOCK_BYTES
    for text in (memoryview(whole) for whole in _texts(request)):
        while size + len(text) >= block_end:
            owner.update(text[: block_end - size])
            text, size = text[block_end - size :], block_end
            prefixes.append(int.from_bytes(owner.digest()))
            block_end += max(_LEAST_BLOCK_BYTES, size // _BLOCKS_SO_FAR)
        owner.update(text)
        size += len(text)
        prefixes.append(int.from_bytes(owner.digest()))
    messages = request.get("messages")
    opens = isinstance(messages, list) and not any(
        isinstance(message, dict) and message.get("role") == "assistant" for message in messages
    )
    model = model if isinstance(model, str) and model else None
    return Prompt(model, _thinned(prefixes), named, size, opens)


def _thinned(prefixes: list[int], most: int = 512) -> tuple[int, ...]:
    """Of very many messages the latest are kept, since the next turn extends those."""
    return tuple(
        prefixes if len(prefixes) <= most else prefixes[: most // 2] + prefixes[-most // 2 :]
    )


def _texts(request: dict[str, Any]) -> Iterator[bytes]:
    """The end of each is a prefix too, however short it is."""
    for key in _IN_ORDER:
        if not (value := request.get(key)):
            continue
        if key in ("messages", "input") and isinstance(value, list) and isinstance(value[0], dict):
            yield from map(_message, value)
        else:
            yield _content(value)


def _message(message: Any) -> bytes:
    if isinstance(message, dict) and message.get("content"):
        return _json(message.get("role")) + _content(message["content"])
    return _json(message)


def _content(value: Any) -> bytes:
    """A client may send a text as parts in one turn and whole in the next, and Anthropic's
    `cache_control` moves with every turn."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return b"".join(map(_content, value))
    if isinstance(value, dict):
        if isinstance(value.get("text"), str):
            return _content(value["text"])
        value = {key: item for key, item in value.items() if key != "cache_control"}
    return _json(value)


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
