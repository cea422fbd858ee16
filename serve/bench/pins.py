"""Arms that are values of K on one live deployment."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence

import httpx

from drafting.errors import PacelineError
from drafting.fleet.status import Status
from serve.bench.interrupts import interrupts
from serve.http.client import RefusedError, base_url, call, client_options, speculation

_SPREAD_SECONDS = 2.0
"""Within which the replicas that did not answer have a pin too."""


class Pins:
    """A pin of None is the deployment's own choice of K."""

    def __init__(self, url: str, wanted: Sequence[int | None]) -> None:
        self._url = url
        try:
            self.status = status = self._status()
        except RefusedError as error:
            if error.status != 404:
                raise
            raise PacelineError(
                f"--k pins K through Paceline's /speculation, but {error}\nGive a Paceline "
                "model's own address, or leave --k out"
            ) from None
        self._ours = {status.pinned}
        if not status.method:
            raise PacelineError(f"--k: {url} has no drafter; add one, or leave --k out")
        if status.held:
            raise PacelineError(f"--k: {status.held} Give its config in place of the address")
        if beyond := [k for k in wanted if k and k > status.max_k]:
            raise PacelineError(f"--k has {beyond[0]}; {url} takes 0 to {status.max_k}, and auto")

    def has(self, k: int | None) -> list[str]:
        status = self.status
        if k is not None:
            return [f"{status.method}, pinned at K={k}" if k else "no drafts, by a pin of 0"]
        if status.autotuner == "off":
            return [f"{status.method}, K fixed at {status.max_k}, since autotune is off"]
        return [f"{status.method}, K tuned among {'/'.join(map(str, status.lengths))}"]

    def _status(self) -> Status:
        async def read() -> Status:
            async with httpx.AsyncClient(**client_options(self._url)) as client:
                return await speculation(client)

        return interrupts.run(read())

    def _put(self, k: int | None) -> None:
        async def put() -> None:
            async with httpx.AsyncClient(**client_options(self._url)) as client:
                await call(client, "PUT", "/speculation", {"pinned": k})

        self._ours.add(k)  # an interrupted call may or may not have pinned it
        interrupts.run(put())
        self._ours = {k}

    def _require_ours(self) -> None:
        if (found := self._status().pinned) not in self._ours:
            self._ours = set()
            raise PacelineError(
                f"someone else set the pin to {json.dumps(found)}, so the benchmark stops and "
                "leaves it there; run it again when they are done"
            )

    @contextlib.contextmanager
    def pinned(self, k: int | None) -> Iterator[None]:
        self._require_ours()
        self._put(k)
        if len(self.status.replicas) > 1:
            time.sleep(_SPREAD_SECONDS)
        yield
        self._require_ours()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """However the block ends, unless another's pin ended it."""
        try:
            yield
        finally:
            if self._ours - {self.status.pinned}:
                self._restore(self.status.pinned)

    def _restore(self, k: int | None) -> None:
        try:
            self._put(k)
        except (PacelineError, KeyboardInterrupt) as error:
            with contextlib.suppress(PacelineError):
                if self._status().pinned == k:  # as when no pin was ever allowed
                    return
            raise PacelineError(
                f"the pin was not restored: {str(error) or 'interrupted'}\nRestore it with: curl "
                f"-X PUT {base_url(self._url)}/speculation -d '{json.dumps({'pinned': k})}'"
            ) from None
