"""Keeps secrets out of a converted config and its messages, since Ray logs configs."""

import re
from typing import Any

_ANYWHERE = r"SECRET|PASSW(OR)?D|CREDENTIAL|API[_-]?KEY|ACCESS[_-]?KEY|AUTHORIZATION"
_VARIABLE = re.compile(rf"{_ANYWHERE}|(TOKEN|(^|_)(KEY|HEADERS)|_(PASS|PWD|PAT|AUTH))$", re.I)
_UNLESS_A_COUNT = re.compile(r"(^|_)(TOKEN|KEY|HEADERS)_", re.I)  # as in `…_TOKEN_THRESHOLD=256`
# Options are stricter, since `eos_token` and `prompt_key` are no secrets.
_KEY = re.compile(rf"{_ANYWHERE}|(^|(auth|access|api|hf|session)[_-])token$", re.I)
_LOGIN = re.compile(r"(?<=://)[^/@\s:]*:[^/@\s]*@|(?:(?<=http://)|(?<=https://))[^/@\s]+@")
_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pous]_\w{30,}|sk-[\w-]{30,})|(?<=Bearer )\S+")


def is_secret_variable(name: str, value: str) -> bool:
    is_named = _VARIABLE.search(name) or (_UNLESS_A_COUNT.search(name) and not value.isdecimal())
    return bool(is_named) or redacted(value) != value


def redacted(text: str) -> str:
    """Without the logins in its URLs, and the tokens that their form gives away."""
    return _TOKEN.sub("hidden", _LOGIN.sub("", text))


def without_secrets(value: Any, notes: list[str], name: str = "") -> Any:
    """At any depth, as in a loader's or a connector's own config. `name` is the key above it."""
    if isinstance(value, list):
        return [without_secrets(item, notes, name) for item in value]
    if isinstance(value, str) and redacted(value) != value:
        notes.append(f"the login or token in {name} is left out, since Ray logs configs")
        return redacted(value)
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if isinstance(item, str) and (
            is_secret_variable(str(key), item) if name == "env_vars" else _KEY.search(str(key))
        ):
            notes.append(f"{key} is left out, since Ray logs configs; set it in the environment")
        else:
            kept[key] = without_secrets(item, notes, str(key))
    return kept
