"""The hub's small files, within a time limit.

Left alone, its client waits as long as a rate limit asks, and tries a refused connection again for
half a minute. The class of its errors depends on its version and on the proxy in between.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import TimeoutError as PoolTimeoutError
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors

from drafting.spec import is_commit

PATIENCE_S = 10.0
"""For each answer. A download gets more time for its size."""
_SLOWEST_BYTES_A_SECOND = 500_000
_REST_S = 60
_VERDICTS = (401, 403, 404)

_silent_until: dict[str, float] = {}
"""By endpoint. Or each file of each model would wait for it again."""

_Result = TypeVar("_Result")


class UnreachableError(Exception):
    """The checkpoint may be fine, but its files cannot be had from here."""


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    endpoint: str | None = None
    token: str | None = None
    cache: str | None = None
    offline: bool = False

    def download(self, file: str) -> Path:
        """From the cache if the hub fails. Raises the hub's own error only where it has answered
        that the file, the revision or the repository is not to be had."""
        fetch = partial(
            hub.hf_hub_download,
            self.name,
            file,
            revision=self.revision,
            cache_dir=self.cache,
            endpoint=self.endpoint or constants.ENDPOINT,
            token=self.token,
        )
        cached = None
        with suppress(OSError):  # the cache may be another user's
            cached = hub.try_to_load_from_cache(self.name, file, self.cache, self.revision)
        settled = cached is not None and is_commit(self.revision)
        cause = "it is offline"
        if not (self.offline or constants.HF_HUB_OFFLINE) and not settled:
            try:
                seconds = PATIENCE_S + self._size(file) / _SLOWEST_BYTES_A_SECOND
                return Path(self._in_time([fetch], seconds)[0])
            except (
                errors.RemoteEntryNotFoundError,
                errors.RepositoryNotFoundError,
                errors.RevisionNotFoundError,
            ):
                raise
            except Exception as error:
                cause = _cause(error)
        if isinstance(cached, str):
            return Path(cached)
        raise UnreachableError(f"the hub does not give {self.name} to this machine ({cause})")

    def tensors(self, files: Sequence[str]) -> dict[str, Any] | None:
        """From the headers of safetensors files."""
        api = hub.HfApi(self.endpoint, self.token)
        read = partial(api.parse_safetensors_file_metadata, self.name, revision=self.revision)
        with suppress(Exception):
            headers = self._in_time([partial(read, file) for file in files], PATIENCE_S)
            return {name: tensor for header in headers for name, tensor in header.tensors.items()}
        return None

    def _size(self, file: str) -> int:
        """Unlike a download, this asks only once, and so fails as soon as the hub does."""
        url = hub.hf_hub_url(self.name, file, revision=self.revision, endpoint=self.endpoint)
        ask = partial(hub.get_hf_file_metadata, url, self.token, endpoint=self.endpoint)
        try:
            return self._in_time([ask], PATIENCE_S)[0].size or 0
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in _VERDICTS:
                raise
            return 0  # a download records such an answer in the cache

    def _in_time(self, calls: Sequence[Callable[[], _Result]], seconds: float) -> list[_Result]:
        """Each result is due `seconds` after the one before. Unlike an executor's, this pool's
        threads do not keep the process from ending."""
        endpoint = self.endpoint or constants.ENDPOINT
        if time.monotonic() < _silent_until.get(endpoint, 0):
            raise TimeoutError
        with ThreadPool(min(8, len(calls))) as pool:
            results = pool.imap_unordered(lambda call: call(), calls)
            try:
                return [results.next(seconds) for _ in calls]
            except PoolTimeoutError:
                _silent_until[endpoint] = time.monotonic() + _REST_S
                raise TimeoutError from None


def _cause(error: Exception) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return f"it answers {error.response.status_code}"
    if isinstance(error, TimeoutError):
        return "it takes too long"
    return str(error).strip().partition("\n")[0][:120] or type(error).__name__
