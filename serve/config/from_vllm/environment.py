"""Which of a server's variables belong in a config."""

import re

from serve.config.from_vllm.shell_words import require_known, why_unknown

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?|HEADERS)(_|$)", re.I)
_SECRET_URL = re.compile(r"://[^/@\s:]*:[^/@\s]*@")


def kept_variables(env: dict[str, str], notes: list[str]) -> dict[str, str]:
    kept = {}
    for name, value in env.items():
        if _SECRET_NAME.search(name) or _SECRET_URL.search(value):
            notes.append(f"{name} is left out, since Ray logs configs; set it in the environment")
        elif name.endswith("_VISIBLE_DEVICES"):
            notes.append(f"{name} is left out, since Ray gives each replica its GPUs")
        elif name.endswith(("PATH", "PRELOAD")) and f"${name} " in (why_unknown(value) or ""):
            notes.append(f"{name} is left out, since it adds to the shell's own; set it there")
        else:
            kept[name] = value
    require_known(*kept.values())
    return kept
