"""What routing needs of a request. A router has no tokenizer, so it hashes the prompt's text."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

_LEAST_BLOCK_BYTES = 64
_BLOCKS_SO_FAR = 32
"""A block is at least this part of all before it, so that a megabyte has only 230."""
_MAX_BYTES, _MAX_TEXTS = 8 << 20, 12_000
"""This runs in a proxy, and before any key is checked. No more of a body is hashed."""
_IN_ORDER = ("tools", "system", "instructions", "messages", "input", "prompt", "token_ids")
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]{1,256}\r\n){0,4}\r\n(.{1,1024})\r\n')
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


class _Names(msgspec.Struct):
    """Decoding these skips the rest of a body, at about the speed of a copy."""

    model: str | None = None
    cache_salt: str | None = None
    prompt_cache_key: str | None = None


def read_model(body: bytes) -> str | None:
    try:
        return msgspec.json.decode(body, type=_Names).model or None
    except (ValueError, RecursionError):  # vLLM's parser is more lenient
        return read_prompt(body).model


def read_prompt(body: bytes, credential: str = "", session: str = "") -> Prompt:
    """Never raises: the replica says what is wrong with a body."""
    try:
        if len(body) > _MAX_BYTES:
            request = msgspec.structs.asdict(msgspec.json.decode(body, type=_Names))
        else:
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
    for whole in itertools.islice(_texts(request), _MAX_TEXTS):
        if not (text := memoryview(whole)):
            prefixes.append(int.from_bytes(owner.digest()))
        while size + len(text) >= block_end:
            owner.update(text[: block_end - size])
            text, size = text[block_end - size :], block_end
            prefixes.append(int.from_bytes(owner.digest()))
            block_end += max(_LEAST_BLOCK_BYTES, size // _BLOCKS_SO_FAR)
        owner.update(text)
        size += len(text)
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
    """An empty one ends a message, which is a prefix too, however short it is."""
    for key in _IN_ORDER:
        if not (value := request.get(key)):
            continue
        if key in ("messages", "input") and isinstance(value, list) and isinstance(value[0], dict):
            for message in value:
                yield from _message(message)
                yield b""
        else:
            yield from _content(value)
            yield b""


def _message(message: Any) -> Iterator[bytes]:
    if isinstance(message, dict) and message.get("content"):
        yield _json(message.get("role"))
        yield from _content(message["content"])
    else:
        yield _json(message)


def _content(value: Any) -> Iterator[bytes]:
    """A client may send a text as parts in one turn and whole in the next, and Anthropic's
    `cache_control` moves with every turn."""
    for part in value if isinstance(value, list) and not isinstance(value[0], int) else [value]:
        text = part.get("text") if isinstance(part, dict) else part
        if isinstance(text, str):
            yield text.encode(errors="surrogatepass")
        elif isinstance(part, dict):
            yield _json({key: item for key, item in part.items() if key != "cache_control"})
        else:
            yield _json(part)


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
