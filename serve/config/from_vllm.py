"""Converts a `vllm serve` command line into a config. Nothing in the line is run."""

import json
import os
import re
import shlex
from typing import Any

import yaml

from drafting.engine.options import merge_dotted
from drafting.engine.support import flags
from drafting.errors import PacelineError, raise_errors
from serve.config.file import IMPORT_PATH
from serve.config.validation import fold_key, read_args

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?|HEADERS)(_|$)", re.I)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_OPTION = re.compile(r"--?[A-Za-z]")
_SHELL_PIECE = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#.*|\n(?!\s*[-#])""")
_EXAMPLE = "give a line such as 'VLLM_ROCM_USE_AITER=1 vllm serve MODEL --tensor-parallel-size 2'"


def convert(command: str, accelerator: str | None) -> tuple[str, list[str]]:
    """The config's text, and notes on what was left out of it."""
    env, words = _split(command)
    notes: list[str] = []
    for name in list(env):
        if _SECRET_NAME.search(name):
            notes.append(f"{name} is left out, since Ray logs configs; set it in the environment")
        elif name.endswith("_VISIBLE_DEVICES"):
            notes.append(f"{name} is left out, since Ray gives each replica its GPUs")
        else:
            continue
        del env[name]
    options = _options(words)
    for key in flags.SECRET_OPTIONS.keys() & options.keys():
        del options[key]
        notes.append(f"{key} is left out, since Ray logs configs; set {flags.SECRET_OPTIONS[key]}")
    plain = [value for value in (*env.values(), *options.values()) if isinstance(value, str)]
    if shell := re.search(r"\$[{(]?\w+[})]?|`.*", " ".join(plain)):
        raise PacelineError(
            f"--from-vllm: {shell[0]} is a shell variable or command; write its value"
        )
    if "model" not in options:
        raise PacelineError(f"--from-vllm: no model comes right after `vllm serve`; {_EXAMPLE}")

    http = {"host": "127.0.0.1", "port": 8000} | {
        k: options.pop(k) for k in flags.HTTP_OPTIONS if k in options
    }
    on_cpu = any(name.startswith(flags.CPU_VARIABLES) for name in env)
    drafter = flags.take_drafter(options, notes)
    args = {
        "target": {
            "model": str(options.pop("model")),
            "accelerator": accelerator or ("cpu" if on_cpu else "MI355X"),
            "tensor_parallel_size": options.pop("tensor_parallel_size", 1),
            "engine_args": options,
        },
        **({"drafter": drafter} if drafter else {}),
    }
    raise_errors(read_args(args)[1])
    app = {
        "name": "chat",
        "import_path": IMPORT_PATH,
        **({"runtime_env": {"env_vars": env}} if env else {}),
        "args": args,
    }
    document = {"http_options": http, "applications": [app]}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True), notes


def _end_line(piece: re.Match[str]) -> str:
    """Keep quoted text, drop comments, and end the command with its line."""
    return {"#": "", "\n": " ; "}.get(piece[0][0], piece[0])


def _split(command: str) -> tuple[dict[str, str], list[str]]:
    """The variables set before the server, and its arguments."""
    joined = re.sub(r"\\[ \t]*\r?\n", " ", command)
    lexer = shlex.shlex(_SHELL_PIECE.sub(_end_line, joined), posix=True, punctuation_chars=";&|>")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise PacelineError(f"--from-vllm: {str(error).lower()}; check the quotes") from None
    env = {}
    for index, word in enumerate(words):
        if match := _ASSIGNMENT.fullmatch(word):
            env[match[1]] = match[2]
        elif flags.starts_the_server(words[index - 1] if index else "", word):
            rest = words[index + 1 :]
            end = next((n for n, w in enumerate(rest) if re.fullmatch(r"[;&|>]+", w)), len(rest))
            if end < len(rest) and ">" in rest[end] and rest[end - 1] == "2":
                end -= 1  # 2>&1
            return env, rest[:end]
    raise PacelineError(f"--from-vllm: there is no `vllm serve` in it; {_EXAMPLE}")


def _options(words: list[str]) -> dict[str, Any]:
    groups: list[tuple[str, list[str]]] = [("model", [])]
    for word in words:
        if _OPTION.match(word):
            flag, equals, value = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
            head, dot, rest = fold_key(flag).partition(".")
            name = head if flag.startswith("--") else flags.SHORT_FLAGS.get(head, head)
            groups.append((name + dot + rest, [value] if equals else []))
        else:
            groups[-1][1].append(word)
    options: dict[str, Any] = {}
    for key, values in groups:
        if key in options or key.endswith("+"):
            raise PacelineError(f"--from-vllm: give {key} once, with its whole value as JSON")
        if values:
            parsed = [_value(key, value) for value in values]
            options[key] = parsed if len(parsed) > 1 else parsed[0]
        elif key != "model":
            options[key.removeprefix("no_")] = not key.startswith("no_")
    if isinstance(options.get("model"), list):
        raise PacelineError(f"--from-vllm: {options['model'][1]!r} belongs to no option; remove it")
    try:
        return merge_dotted(options)
    except (ValueError, TypeError, AttributeError):
        raise PacelineError(
            "--from-vllm: a dotted option clashes with its parent; keep one"
        ) from None


def _value(key: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError as error:
        if key.endswith("_config") and text.startswith("{"):
            raise PacelineError(
                f"--from-vllm: {key} is not JSON ({error}); check its quotes"
            ) from None
        return os.path.expanduser(text)
    # A name or a revision may look like a number.
    return text if key.endswith(("model", "name", "revision")) else value
