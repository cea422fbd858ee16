"""Tiny models and a streaming client. With almost no model, all else that a request costs shows."""

import asyncio
import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx

from tests import tiny


@contextlib.contextmanager
def workshop() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        tiny.build(Path(folder))
        yield Path(folder)


def subfolder(root: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=root))


def client(url: str) -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
    return httpx.AsyncClient(base_url=url, timeout=120, limits=limits, trust_env=False)


def completion(prompt: str, tokens: int, stream: bool) -> dict[str, object]:
    greedy = {"temperature": 0, "ignore_eos": True}
    return {"prompt": prompt, "max_tokens": tokens, "stream": stream, **greedy}


def text_of(response: httpx.Response) -> str:
    if not response.text.startswith("data:"):
        return response.json()["choices"][0]["text"]
    events = [line[6:] for line in response.text.splitlines() if line]
    assert events[-1] == "[DONE]", events[-1]
    return "".join(json.loads(event)["choices"][0]["text"] for event in events[:-1])


def stream_chunks(url: str, streams: int, requests: int, tokens: int) -> int:
    """Each of `streams` clients makes `requests` in a row. Returns the chunks received."""

    async def one(http: httpx.AsyncClient) -> int:
        body, chunks = completion("Tell me a story.", tokens, stream=True), 0
        for _ in range(requests):
            response = await http.post("/v1/completions", json=body)
            chunks += response.raise_for_status().content.count(b"data: {")
        return chunks

    async def everyone() -> int:
        async with client(url) as http:
            return sum(await asyncio.gather(*(one(http) for _ in range(streams))))

    return asyncio.run(everyone())
