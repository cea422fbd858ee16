"""Reads `--peer-arg`: engine options for plain vLLM alone."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from drafting.engine.options import OWNED_OPTIONS, plain_options
from drafting.engine.process import option_faults
from drafting.errors import PacelineError
from drafting.spec import EngineSpec

_WORDS = {"true": True, "false": False, "null": None}


def read_peer_args(words: Sequence[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for word in words:
        name, _, text = (part.strip() for part in word.partition("="))
        head, dot, rest = name.lstrip("-").partition(".")
        head = head.replace("-", "_").lower()
        if not head or not text:
            raise PacelineError(
                f"--peer-arg is {word!r}; write NAME=VALUE, such as dtype=bfloat16 or "
                "enforce_eager=false"
            )
        if head in OWNED_OPTIONS or head == "pipeline_parallel_size":
            raise PacelineError(
                f"--peer-arg cannot set {head}, which comes from the config, --k or the "
                "benchmark itself; leave it out"
            )
        if (key := head + dot + rest) in options:
            raise PacelineError(f"--peer-arg gives {key} twice; keep one")
        options[key] = _value(key, text)
    return options


def _value(key: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        if text.startswith(("{", "[")):
            raise PacelineError(
                f"--peer-arg {key}: {text!r} is not JSON; put names in double quotes"
            ) from None
        return _WORDS.get(text.lower(), text)


def check_peer_args(spec: EngineSpec, peer_args: Mapping[str, Any]) -> None:
    """Ask vLLM's parser now, since a peer may not start for minutes."""
    given = {key: value for key, value in peer_args.items() if value is not None}
    if not given:
        return
    errors = [
        f"--peer-arg{fault.key.removeprefix('target.engine_args').replace('.', ' ', 1)}: "
        + fault.message
        for fault in option_faults(plain_options(spec, 0) | given)
        if fault.level == "error"
    ]
    if errors:
        raise PacelineError("\n".join(errors))
