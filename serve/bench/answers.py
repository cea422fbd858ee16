"""Sends one request, and times its stream."""

import json
import time
from dataclasses import dataclass
from typing import Any

import httpx

from drafting.errors import PacelineError
from serve.http.client import RefusedError, require_success, unreachable


@dataclass(frozen=True)
class Call:
    route: str
    content: bytes
    headers: dict[str, str]
    choices: int = 1


@dataclass(frozen=True)
class Answer:
    tokens: int
    ttft_seconds: float
    decode_seconds: float
    decoded_tokens: float
    """Those after the first, in each of its choices."""


async def ask(client: httpx.AsyncClient, call: Call, due: float) -> Answer:
    """Times count from when it was `due`, so that a late start hides no wait.

    Tokens are counted from `usage`: under speculation, one chunk holds several.
    """
    first, tokens, headers = None, 0, {"Content-Type": "application/json", **call.headers}
    try:
        async with client.stream("POST", call.route, content=call.content, headers=headers) as got:
            if not got.is_success:
                await got.aread()
                require_success(got)
            async for line in got.aiter_lines():
                if not line.startswith("data:") or line.endswith("[DONE]"):
                    continue
                chunk = json.loads(line.removeprefix("data:"))
                if error := chunk.get("error"):
                    told = f"{got.url} failed in mid-stream: {error}"
                    code = error.get("code") if isinstance(error, dict) else None
                    raise RefusedError(400, told) if code == 400 else PacelineError(told)
                if first is None and _has_output(chunk):
                    first = time.perf_counter()
                usage = (chunk.get("response") or chunk).get("usage") or {}
                tokens = usage.get("completion_tokens") or usage.get("output_tokens") or tokens
    except httpx.HTTPError as error:
        raise unreachable(client.base_url, error) from None
    except (ValueError, AttributeError, TypeError):
        raise PacelineError(f"{client.base_url} does not stream OpenAI's chunks") from None
    if not tokens:
        raise PacelineError(f"{client.base_url} sent no `usage`, so its tokens cannot be counted")
    ended = time.perf_counter()
    decoded = max(tokens / call.choices - 1, 0) if first else 0
    return Answer(tokens, (first or ended) - due, ended - (first or ended), decoded)


def _has_output(chunk: dict[str, Any]) -> bool:
    if "choices" not in chunk:  # an event of the Responses or Messages API
        return str(chunk.get("type")).endswith((".delta", "content_block_delta"))
    deltas = [choice.get("delta") or {"text": choice.get("text")} for choice in chunk["choices"]]
    return any(value for delta in deltas for key, value in delta.items() if key != "role")
