"""What `docker run` and its like give a container: variables, mounts, ports and a command."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from drafting.errors import PacelineError
from serve.config.from_vllm.shell_words import expand, require_known, why_unknown
from serve.config.text_file import read_text

_TOOLS = ("docker", "podman", "nerdctl", "nvidia-docker")
_SHORT_SWITCHES = "ditPq"
_SWITCHES = (
    *("detach", "disable-content-trust", "env-host", "http-proxy", "init", "interactive"),
    *("no-healthcheck", "no-hosts", "oom-kill-disable", "privileged", "publish-all", "quiet"),
    *("read-only", "replace", "rm", "rmi", "sig-proxy", "tls-verify", "tty", "use-api-socket"),
)
"""Every other option takes a value."""
_LONG = {"e": "env", "v": "volume", "p": "publish"}


@dataclass
class Container:
    env: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, str] = field(default_factory=dict)
    """The host's path for each of its own."""
    ports: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The host's address, which may be empty, and port for each of its own."""
    entrypoint: list[str] | None = None
    image: str = ""
    arguments: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def on_host(self, text: str) -> str:
        """With each mounted path replaced, also after `NAME=` and within JSON."""
        if not self.mounts:
            return text
        inner = "|".join(map(re.escape, sorted(self.mounts, key=len, reverse=True)))
        return re.sub(rf'(?<![^="])({inner})(?![^/"])', lambda path: self.mounts[path[0]], text)


def read_container(
    words: list[str], host_env: dict[str, str], running: Container | None
) -> Container | None:
    """None if the words start no container. `exec` adds to what the `running` one has."""
    tool = next((n for n, word in enumerate(words) if os.path.basename(word) in _TOOLS), len(words))
    verb = next((w for w in words[tool + 1 : tool + 5] if w in ("run", "create", "exec")), None)
    if not verb or "compose" in words[tool : tool + 2]:
        return None
    container = Container()
    if verb == "exec":
        old = running or container
        container = Container(dict(old.env), old.mounts, old.ports, [], notes=list(old.notes))
    pending = words[: words.index(verb, tool) : -1]
    options = []
    while pending and pending[-1].startswith("-"):
        name, value = _option(pending.pop())
        if name and (value is not None or pending):
            options.append((name, pending.pop() if value is None else value))
    # Whatever their order, `--env` overrides `--env-file`.
    for name, value in sorted(options, key=lambda option: option[0] != "env-file"):
        _apply(container, name, value, host_env)
    container.image, *container.arguments = pending[::-1] or [""]
    return container


def _option(word: str) -> tuple[str, str | None]:
    """Its name, unless it is only switches, and its value if that is in the same word."""
    if word.startswith("--"):
        name, equals, value = word[2:].partition("=")
        return "" if name in _SWITCHES else name, value if equals else None
    rest = word[1:].lstrip(_SHORT_SWITCHES)
    return _LONG.get(rest[:1], rest[:1]), rest[1:].removeprefix("=") if rest[1:] else None


def _apply(container: Container, option: str, value: str, host_env: dict[str, str]) -> None:
    match option:
        case "env":
            name, equals, given = value.partition("=")
            require_known(name)
            if equals or name in host_env:
                container.env[name] = given if equals else host_env[name]
            else:
                container.notes.append(f"{name} has no value here; set it in the environment")
        case "env-file":
            for line in _env_file(value, container.notes):
                _apply(container, "env", line, host_env)
        case "volume":
            _mount(container, *[*value.split(":"), ""][:2])
        case "mount":
            fields = dict(pair.partition("=")[::2] for pair in value.split(","))
            inner = fields.get("target") or fields.get("dst") or fields.get("destination", "")
            _mount(container, fields.get("source") or fields.get("src", ""), inner)
        case "publish" if match := re.fullmatch(r"(?:(.*):)?([^:]+):([^:/]+)(?:/tcp)?", value):
            container.ports[match[3]] = (match[1] or "").strip("[]"), match[2]
        case "entrypoint":
            container.entrypoint = value.split()
            with suppress(ValueError, TypeError):  # Podman also takes a JSON list
                container.entrypoint = list(map(str, json.loads(value)))


def _env_file(path: str, notes: list[str]) -> list[str]:
    """Docker takes each line as it is, with no quoting."""
    try:
        require_known(path)
        lines = read_text(Path(path), 1).splitlines()
    except PacelineError as error:
        notes.append(f"the variables of --env-file are left out: {error}")
        return []
    lines = [line.strip() for line in lines if re.match(r"\s*\w+(=|\s*$)", line)]
    for name, _, value in (line.partition("=") for line in lines):
        if value.startswith(("'", '"')) or " #" in value:
            notes.append(f"{name} in {path} keeps its quotes or comment, as it does in Docker")
    return lines


def _mount(container: Container, source: str, inner: str) -> None:
    for here in (*expand("$(pwd)", {}), *expand("`pwd`", {})):
        source = source.replace(here, os.getcwd())
    if source.startswith("."):
        source = os.path.abspath(source)
    is_path = source.startswith(("/", "~")) or why_unknown(source)  # and not a volume's name
    if "-packages/" in inner:
        container.notes.append(f"the mount over {inner} is left out; build it into your image")
    if is_path and inner.strip("/"):
        container.mounts[inner.rstrip("/")] = os.path.expanduser(source).rstrip("/")
