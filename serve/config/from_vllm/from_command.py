"""The config for a `vllm serve` command, or for a script that has one."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from drafting.engine.support import flags
from drafting.engine.support.command_line import OPTION, option_name
from drafting.errors import PacelineError
from serve.config.file import IMPORT_PATH
from serve.config.from_vllm.application import UNKNOWN, application_args
from serve.config.from_vllm.containers import Container
from serve.config.from_vllm.environment import kept_variables
from serve.config.from_vllm.launch import Launch
from serve.config.from_vllm.servers import Server, read_options
from serve.config.from_vllm.shell_words import require_known, why_unknown
from serve.config.serve_document import MAX_MIB, read_serve_document
from serve.config.text_file import read_text
from serve.config.yaml_file import Place


def from_command(
    launch: Launch, folder: Path, accelerator: str | None, notes: list[str]
) -> dict[str, Any]:
    """Files that it names are looked for here, and then in `folder`."""
    notes += launch.notes
    container = launch.container or Container()
    words = _without_needless_values(launch.words)
    require_known(*words)
    settings = _take_settings(words, launch, folder)
    env = kept_variables({name: container.on_host(v) for name, v in launch.env.items()}, notes)
    notes += _moved_cache(container, env)
    renamed: dict[str, str] = {}
    server = Server(
        _on_host(words, container, renamed),
        _on_host(settings, container, renamed),
        env,
        "cpu" if "cpu" in container.image.lower() else None,
    )
    require_known(*renamed)
    ((reading, faults),) = read_options([server], notes)
    if renamed:
        reading = replace(reading, options=_named_as_before(reading.options, renamed))
        notes.append("paths in the container's mounts were replaced by those on the host")
    args = application_args(server, reading, faults, accelerator, notes)
    app = {
        "name": "chat",
        "import_path": IMPORT_PATH,
        **({"runtime_env": {"env_vars": env}} if env else {}),
        "args": args,
    }
    return {"http_options": _http_options(reading.options, container), "applications": [app]}


def _moved_cache(container: Container, env: dict[str, str]) -> list[str]:
    """The weights would otherwise be downloaded again."""
    cache = container.on_host(inside := "/root/.cache/huggingface")
    is_found = cache in (inside, os.path.expanduser("~/.cache/huggingface")) or "HF_HOME" in env
    if is_found or why_unknown(cache):
        return []
    return [f"the container kept its models in {cache}; to use them, set HF_HOME to that"]


def _without_needless_values(words: list[str]) -> list[str]:
    """So that no message quotes a key, or asks for a value that would only be left out."""
    kept, room, name = [], 0, ""
    for word in words:
        flag, equals, _ = word.partition("=")
        if OPTION.match(word):
            is_secret = (name := option_name(flag)) in flags.SECRET_OPTIONS
            room = is_secret * (len(words) if name == "api_key" else 1) - bool(equals)
            kept.append(f"{flag}=hidden" if is_secret else word)
        elif (room := room - 1) < 0:
            kept.append(word)
        if kept and name in flags.RAYS_OPTIONS and why_unknown(kept[-1]):
            kept[-1] = f"{flag}={UNKNOWN}" if OPTION.match(word) else UNKNOWN
    return kept


def _take_settings(words: list[str], launch: Launch, folder: Path) -> dict[str, Any]:
    """Remove `--config FILE`, and read it."""
    places = [n for n, word in enumerate(words) if word.partition("=")[0] == "--config"]
    if not places:
        return {}
    name = words.pop(at := places[0]).partition("=")[2] or "".join(words[at : at + 1])
    if len(places) > 1 or not name or OPTION.match(name):
        raise PacelineError("give --config once, with a file's name")
    if words[at : at + 1] == [name]:
        del words[at]
    on_host = launch.container.on_host(name) if launch.container else name
    require_known(on_host)
    written = {os.path.abspath(path): text for path, text in launch.files.items()}
    path = beside(on_host, folder)
    text = written.get(os.path.abspath(on_host)) or read_text(path, MAX_MIB)
    require_known(text)
    settings = read_serve_document(text, Place(path)).value or {}
    if not isinstance(settings, dict):
        raise PacelineError(f"{path} has no options; write `max-model-len: 4096`, one on a line")
    return settings


def beside(name: str, folder: Path) -> Path:
    path = os.path.expanduser(name)
    return Path(path) if os.path.exists(path) else folder / path


def _on_host(value: Any, container: Container, renamed: dict[str, str]) -> Any:
    """`renamed` gains what each replaced text was."""
    if isinstance(value, list):
        return [_on_host(item, container, renamed) for item in value]
    if isinstance(value, dict):
        return {key: _on_host(item, container, renamed) for key, item in value.items()}
    if isinstance(value, str) and (replaced := container.on_host(value)) != value:
        renamed[replaced.split("=", 1)[-1]] = value.split("=", 1)[-1]
        return replaced
    return value


def _named_as_before(options: dict[str, Any], renamed: dict[str, str]) -> dict[str, Any]:
    """Clients ask for a model by the path that it had in the container."""
    given = options.get("served_model_name") or options.get("model")
    names = given if isinstance(given, list) else [given]
    before = [renamed.get(str(name), name) for name in names]
    return options | (
        {"served_model_name": before[0] if len(before) == 1 else before} if before != names else {}
    )


def _http_options(options: dict[str, Any], container: Container) -> dict[str, Any]:
    http: dict[str, Any] = {"host": "127.0.0.1", "port": 8000}
    http |= {key: options[key] for key in flags.HTTP_OPTIONS if key in options}
    if published := container.ports.get(str(http["port"])):
        host, port = published
        require_known(host, port)
        http |= {"host": host or http["host"], "port": int(port) if port.isdecimal() else port}
    if type(port := http["port"]) is not int or not 0 < port < 65536:
        raise PacelineError(f"the port is {port!r}; use 1 to 65535")
    return http | {"host": str(http["host"] or "127.0.0.1")}
