"""The key that a request presents. Light enough for a proxy to import."""

from starlette.datastructures import Headers
from starlette.types import Scope


def credential(scope: Scope) -> str:
    """Unchecked, and empty where there is none."""
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
