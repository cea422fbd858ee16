"""The tenants in force, which follow the keys file as it changes."""

import asyncio
import hashlib
import sys
from pathlib import Path

from drafting.errors import WARNING_PREFIX, PacelineError
from serve.http.keys import KEYS_FILE, Keys
from serve.http.keys_file import Tenant, parse_tenants, read_keys_text

TENANT = "paceline.tenant"
"""Set in the scope of a tenant's request, to its name."""
_POLL_SECONDS = 0.5


def _digest(key: str) -> bytes:
    """So that the time of a look-up tells nothing of the keys."""
    return hashlib.sha256(key.encode()).digest()


class Tenants:
    def __init__(self, keys: Keys) -> None:
        """Raises unless the file is sound: a server that guessed would be open, or shut to all."""
        self._path = Path(keys.file).expanduser().absolute()
        self._reserved = keys.api, keys.admin, keys.vllm
        self._good = ""
        self.listed: list[Tenant] = []
        self.problem: str | None = None
        """Why the file as it is now is not in force."""
        try:
            self._adopt(read_keys_text(self._path))
        except PacelineError as error:
            raise PacelineError(f"{KEYS_FILE}: {error}") from None
        self._seen = self._judged = self._good, ""

    def holding(self, key: str) -> Tenant | None:
        return self._by_digest.get(_digest(key))

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(self.poll)

    def poll(self) -> None:
        """A change counts once two polls agree, by when a writer has most likely finished.
        Contents are compared, since a swapped link or a copy may keep the size and the time."""
        try:
            found = read_keys_text(self._path), ""
        except PacelineError as error:
            found = "", str(error)
        settled, self._seen = found == self._seen, found
        if not settled or found == self._judged:
            return
        text, problem = self._judged = found
        if not problem:
            try:
                self._adopt(text)
            except PacelineError as error:
                problem = str(error)
        if problem and problem != self.problem:
            warning = f"{KEYS_FILE}: {problem}. The last good keys stay in force"
            print(WARNING_PREFIX + warning, file=sys.stderr, flush=True)
        self.problem = problem or None

    def _adopt(self, text: str) -> None:
        listed = parse_tenants(text, self._path, self._reserved)
        lost = self._good[len(text) :].partition("\n")[0] if self._good.startswith(text) else ""
        if lost.strip() and not text.endswith("\n"):  # a key that is cut short is still YAML
            line = text.count("\n") + 1
            cure = "write it whole, with a line break at its end"
            raise PacelineError(f"{self._path} is cut off in line {line}; {cure}")
        self._by_digest = {_digest(key): tenant for tenant in listed for key in tenant.keys}
        self._good, self.listed = text, listed
