"""From a record of a prompt set, a request log or a trace, to its request."""

from dataclasses import replace
from typing import Any

from drafting.errors import PacelineError
from serve.bench.traffic import fields as names
from serve.bench.traffic.chats import as_messages
from serve.bench.traffic.fields import Fields, decoded, fold
from serve.bench.traffic.records import Record
from serve.bench.traffic.request import (
    CHAT,
    COMPLETIONS,
    LIMITS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    Lengths,
    Request,
    Skipped,
)
from serve.bench.traffic.times import as_seconds

_MAX_TOKENS = 10_000_000
_FIRST_TURN_ONLY = ("turns", "conversations", "conversation", "data")
_BODIES = frozenset(map(fold, names.BODIES))
_NOTES = frozenset(map(fold, (*names.ARRIVAL, *names.SESSION)))
_CURE = 'write {"prompt": "..."} or {"messages": [...]}, or name the key with --prompt-key'
_BODY_ROUTES = {"messages": CHAT, "prompt": COMPLETIONS, "input": RESPONSES}
_NO_PROMPT = Skipped("no prompt")


def names_a_prompt(heading: str, prompt_key: str | None) -> bool:
    known = [prompt_key] if prompt_key else [*names.PROMPTS, *names.BODIES, *names.PROMPT_LENGTH]
    return fold(heading) in map(fold, known)


def as_request(record: Record, prompt_key: str | None, in_milliseconds: bool) -> Request | Skipped:
    """`prompt_key` names the prompt's field, in a file that has no usual name for it."""
    value = record.value
    outer, body = _unwrapped(value if isinstance(value, dict) else {prompt_key or "prompt": value})
    fields = Fields(_with_notes_of(body or {}, outer))
    try:
        found = _request(fields, body, prompt_key)
    except ValueError as error:
        raise PacelineError(f"{record.place}: {error}") from None
    if isinstance(found, Skipped):
        return found

    ignored, seconds, unread = set(found.ignored), None, None
    session = fields.take(*names.SESSION)
    is_traffic = found.logged or found.lengths or session is not None
    if key := fields.find([*names.ARRIVAL, *(names.DATE if is_traffic else ())]):
        seconds = as_seconds(written := fields.take(key), in_milliseconds or key.endswith("_ms"))
        if seconds is None:
            ignored.add(f"{key} (neither a number nor ISO 8601)")
            unread = str(written) if key == "timestamp" else None
    return replace(
        found,
        body={key: value for key, value in found.body.items() if fold(key) not in _NOTES},
        place=record.place,
        size=record.size,
        seconds=seconds,
        unread_time=unread,
        session=None if session is None else str(session),
        logged=not found.lengths and (found.logged or seconds is not None),
        ignored=frozenset(ignored | fields.left().keys()),
    )


def _unwrapped(record: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """What lies around a body, at any depth, and the body."""
    has_prompt = record.get("prompt") or record.get("messages")
    for key, value in record.items():
        if fold(key) not in _BODIES:
            continue
        inner = value[0] if isinstance(value, list) and len(value) == 1 else decoded(value)
        if isinstance(inner, dict) and (inner.get("messages") or not has_prompt):
            around = {name: record[name] for name in record if name != key}
            if any(map(inner.get, _BODY_ROUTES)):
                return around, inner
            more, body = _unwrapped(inner)
            return more | around, body
    return record, None


def _with_notes_of(body: dict[str, Any], outer: dict[str, Any]) -> dict[str, Any]:
    """A log may keep a request's time, session and answer's length one level down."""
    found: dict[str, Any] = {}
    for inner in (body.get("metadata"), outer.get("metadata"), outer.get("headers"), body):
        if isinstance(inner, dict):
            found |= {key: value for key, value in inner.items() if fold(key) in _NOTES}
    match outer:
        case {"usage": {"completion_tokens": n}} | {
            "response": {"usage": {"completion_tokens": n}}
        }:
            found["completion_tokens"] = n
    return found | outer


def _request(
    fields: Fields, body: dict[str, Any] | None, prompt_key: str | None
) -> Request | Skipped:
    address = str(fields.peek(*names.ROUTE)).partition("?")[0].rstrip("/")
    key = fields.find([prompt_key] if prompt_key else names.PROMPTS)
    if not prompt_key and key == "text" and len(fields.names) == 1:
        key = None  # as in a corpus, whose texts ask nothing
    elif not prompt_key and not key and isinstance(fields.peek("data"), list):
        key = "data"  # UltraChat's turns
    if route := next((r for r in ROUTES if _is_address_of(r, address)), None):
        fields.take(*names.ROUTE)
        fields.take("method")
    elif _is_another_route(address, has_body=bool(body), has_prompt=bool(key)):
        return Skipped("a route that generates nothing")
    if body is not None and not prompt_key:
        usual = next(usual for name, usual in _BODY_ROUTES.items() if body.get(name))
        if usual == CHAT and "system" in body:
            usual = MESSAGES
        return Request(_limited(fields, dict(body)), route or usual, logged=True)

    options = _options(fields)
    if key == "input" and options.keys() & {"instructions", "max_output_tokens"}:
        route = route or RESPONSES
    if key:
        return _prompted(fields, key, _limited(fields, options), route)
    if fields.find(names.PROMPT_LENGTH) and not prompt_key:
        return _traced(fields, options)
    if fields.has_blank([prompt_key] if prompt_key else [*names.PROMPTS, *names.PROMPT_LENGTH]):
        return _NO_PROMPT
    keys = ", ".join(fields.names)[:120]
    raise ValueError(f"there is no {prompt_key or 'prompt'} among its keys ({keys}); {_CURE}")


def _is_address_of(route: str, address: str) -> bool:
    short = route.removeprefix("/v1")
    return address.endswith(short if route == CHAT else route) or address in (short, short[1:])


def _is_another_route(address: str, has_body: bool, has_prompt: bool) -> bool:
    """Beside a prompt, a `url` or `path` may only say where a data set found it."""
    if has_body:
        return "/v1/" in address
    return address.startswith("/v1/" if has_prompt else "/")


def _options(fields: Fields) -> dict[str, Any]:
    """A data set's own text may lie under an option's name, such as `prediction`."""
    found = {name: str(fields.take(name)) for name in names.TEXT_OPTIONS if fields.find([name])}
    for name in names.OPTIONS:
        value = decoded(written := fields.peek(name))
        if not isinstance(value, list | dict):
            is_text = isinstance(value, str) and name not in LIMITS
            if name in ("stop", "tool_choice"):
                value = written
            elif is_text or name in names.STRUCTURED_OPTIONS:
                continue
        if value is not None:
            found[name] = value
            fields.take(name)
    return found


def _count(key: str, written: Any) -> int:
    count = decoded(written)
    if type(count) not in (int, float) or not 0 <= count <= _MAX_TOKENS or count % 1:
        raise ValueError(f"{key} is {written!r:.40}; write a whole number up to {_MAX_TOKENS:,}")
    return int(count)


def _limited(fields: Fields, body: dict[str, Any]) -> dict[str, Any]:
    """An answer's logged length stands in for a limit. -1 is no limit."""
    for key in names.WRAPPINGS:
        if isinstance(body.get(key), dict):
            body |= body.pop(key)
    limits = {key: _count(key, body[key]) for key in LIMITS if body.get(key) not in (None, -1)}
    if not limits and (name := fields.find(names.OUTPUT_LENGTH)):
        limits = {"max_tokens": _count(*fields.take_item(name))}
    return {k: v for k, v in body.items() if k not in LIMITS} | {
        k: n for k, n in limits.items() if n
    }


def _prompted(
    fields: Fields, key: str, body: dict[str, Any], route: str | None
) -> Request | Skipped:
    prompt, logged = fields.take(key), bool(route) or "model" in body
    is_tokens = isinstance(prompt, list) and all(type(token) is int for token in prompt)
    if is_tokens or route in (COMPLETIONS, RESPONSES):
        body["input" if route == RESPONSES else "prompt"] = prompt
        return Request(body, route or COMPLETIONS, logged=logged)
    if key in ("messages", *_FIRST_TURN_ONLY):
        prompt = decoded(prompt) if isinstance(decoded(prompt), list) else prompt
    elif key == "instruction" and (more := fields.take("input", "context")):  # Alpaca and Dolly
        prompt = f"{prompt}\n\n{more}"
    elif isinstance(prompt, str) and key != "prompt" and isinstance(fields.peek("context"), str):
        prompt = f"{fields.take('context')}\n\n{prompt}"  # LongBench and SQuAD
    whole = bool(body.get("continue_final_message")) or route == MESSAGES
    if (found := as_messages(prompt, key in _FIRST_TURN_ONLY, whole)) is None:
        raise ValueError(f"there is no prompt, since `{key}` is not text or messages; {_CURE}")
    messages, left_out = found
    if not messages:
        return _NO_PROMPT
    if system := fields.take(*names.SYSTEM):
        if route == MESSAGES:
            body["system"] = system
        else:
            messages.insert(0, {"role": "system", "content": system})
    ignored = frozenset(filter(None, [left_out]))
    return Request(body | {"messages": messages}, route or CHAT, logged=logged, ignored=ignored)


def _traced(fields: Fields, body: dict[str, Any]) -> Request | Skipped:
    key = fields.find(names.PROMPT_LENGTH) or ""
    tokens, blocks = _count(*fields.take_item(key)), decoded(fields.take("hash_ids"))
    if answer := fields.find(names.OUTPUT_LENGTH):
        body["max_tokens"] = _count(*fields.take_item(answer))
    if not tokens or body.get("max_tokens") == 0:
        return Skipped("a length of 0")
    lengths = Lengths(tokens, tuple(map(str, blocks)) if isinstance(blocks, list) else ())
    return Request(_limited(fields, body), COMPLETIONS, lengths=lengths)
