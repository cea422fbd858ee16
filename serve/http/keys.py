"""The keys in the environment, and who may do what with them."""

import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field

API_KEY, ADMIN_KEY, VLLM_KEY = "PACELINE_API_KEY", "PACELINE_ADMIN_KEY", "VLLM_API_KEY"
KEYS_FILE = "PACELINE_KEYS_FILE"
NO_KEY = f"NO KEY IS SET, and this server listens on {{host}} for anyone. Set {API_KEY}."


@dataclass(frozen=True)
class Keys:
    api: str = field(default="", repr=False)
    admin: str = field(default="", repr=False)
    vllm: str = field(default="", repr=False)
    file: str = ""
    """The path of the tenants' keys."""

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Keys":
        """A Secret made from a file ends in a newline, which no header can hold."""
        names = API_KEY, ADMIN_KEY, VLLM_KEY, KEYS_FILE
        return cls(*(environ.get(name, "").strip() for name in names))

    @property
    def guard_every_route(self) -> bool:
        return bool(self.api or self.file)

    def refusal(
        self, given: str, pinning: bool, is_tenants: bool = False
    ) -> tuple[int, str] | None:
        def among(*keys: str) -> bool:
            return any(key and hmac.compare_digest(given.encode(), key.encode()) for key in keys)

        known = is_tenants or among(self.api, self.admin, self.vllm)
        if pinning and (self.guard_every_route or self.admin) and not among(self.admin):
            unset = "" if self.admin else ", and this server has none; set it and restart"
            return 403 if known else 401, f"pinning needs {ADMIN_KEY} as a bearer key{unset}"
        if self.guard_every_route and not known:
            wanted = "your API key" if self.file else API_KEY
            return 401, f"send {wanted} as a bearer key: `Authorization: Bearer KEY`"
        if pinning and self.vllm and not known:  # vLLM's own check covers only inference
            return 401, f"pinning needs {VLLM_KEY} as a bearer token"
        return None

    def to_send(self, pinning: bool = False) -> str:
        return (self.admin if pinning else "") or self.api or self.vllm or self.admin


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
