"""Finds where a command or a script starts vLLM's server."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from drafting.engine.support.flags import server_arguments
from drafting.errors import PacelineError
from serve.config.from_vllm.containers import Container, read_container
from serve.config.from_vllm.shell_script import ASSIGNMENT, Call, Shell
from serve.config.from_vllm.shell_words import require_known, why_unknown

EXAMPLE = "give a line such as 'VLLM_ROCM_USE_AITER=1 vllm serve MODEL --tensor-parallel-size 2'"
_ONLY_MENTION = ("echo", "printf", "cat", "grep", "pgrep", "pkill", "alias", "trap", "log")
_SHELLS = re.compile(r"(.*/)?((ba|z|da)?sh|python[\d.]*|sleep|tail|[^/]*\.(sh|py))")
_MODEL = re.compile(r"serve$|--|/models?/?$|[\w/][\w.-]*/[\w./-]+$")  # or an option
_ENGINE_VARIABLES = ("VLLM_", "NCCL_", "HSA_", "AITER_", "PYTORCH_", "SAFETENSORS_")
_FOR_GPUS = re.compile(r"vllm|rocm|torch|cuda|\0")  # or an image that is unknown
_MAX_NESTING = 4
_UNIT_OR_DOCKERFILE = re.compile(r"(?m)^[ \t]*(?:ExecStart=|(Environment=|ENV (?=\w+=)))")


@dataclass(frozen=True)
class Launch:
    words: list[str]
    """The server's arguments."""
    env: dict[str, str]
    container: Container | None
    files: dict[str, str]
    """Those that the script has written."""
    notes: list[str]


@dataclass
class _Search:
    text: str
    running: Container | None = None
    """One that started without a server. Guides go on with what to type inside it."""
    files: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def launches(self) -> Iterator[Launch]:
        """Guides often write a script with `cat`, and never show it started."""
        first = next(found := self.in_text(self.text, {}, None, 0), None)
        if first:
            yield first
            yield from found
        else:
            for script in [text for text in self.files.values() if text.startswith("#!")]:
                yield from self.in_text(script, {}, None, 1)

    def in_text(
        self, text: str, env: dict[str, str], inside: Container | None, depth: int
    ) -> Iterator[Launch]:
        own = {"HOME": "/root"} if inside else {"HOME": os.path.expanduser("~"), "PWD": os.getcwd()}
        variables = {name: [value] for name, value in (own | env).items()}
        shell = Shell(variables, dict.fromkeys(env), self.files)
        for call in shell.calls(text):
            for launch in self._in_call(call, inside, depth):
                launch.notes.extend(self._unexported(shell, launch))
                yield launch

    def _in_call(self, call: Call, inside: Container | None, depth: int) -> Iterator[Launch]:
        words = call.words
        if not words or words[0] in _ONLY_MENTION or depth > _MAX_NESTING:
            return
        if words[0] in ("source", ".") and words[1:] and not words[1].endswith("activate"):
            name = "a file" if why_unknown(words[1]) else words[1]
            self.notes.append(f"the script sources {name}, whose variables are left out")
        if container := read_container(words, call.env, self.running):
            found = list(self._in_container(container, call, depth))
            program = "".join(container.arguments[:1] or container.entrypoint or [])
            if not found and (_SHELLS.fullmatch(program) or _FOR_GPUS.search(container.image)):
                self.running = container
            yield from found
        elif (start := server_arguments(words)) is not None:
            around = inside or self.running
            env = (around.env if around else {}) | call.env | _assigned(words[:start])
            notes = [*self.notes, *(around.notes if around else ())]
            yield Launch(words[start:], env, around, dict(self.files), notes)
        else:  # a command within a word, as for `bash -c`, `ssh` and `tmux`
            scripts = [" ".join(words[1:])] if words[0] == "eval" else words[1:]
            for script in (*scripts, call.input or ""):
                if "vllm" in script and re.search(r"\s", script):
                    env = call.env | _assigned([word for word in words if word != script])
                    yield from self.in_text(script, env, inside, depth + 1)

    def _in_container(self, container: Container, call: Call, depth: int) -> Iterator[Launch]:
        program = [*(container.entrypoint or ()), *container.arguments]
        command = Call(program, container.env, call.input)
        if found := list(self._in_call(command, container, depth + 1)):
            if container.entrypoint is None and program[:1] and program[0].startswith("-"):
                require_known(container.image)  # then it held options, and no image
            yield from found
        elif (words := _server_words(container)) is not None:
            notes = [*self.notes, *container.notes]
            yield Launch(words, container.env, container, dict(self.files), notes)

    def _unexported(self, shell: Shell, launch: Launch) -> Iterator[str]:
        """Variables that look as if they were meant for the server."""
        for name in shell.variables:
            is_unused = not re.search(rf"\$\{{?{name}\b", self.text)
            if name.startswith(_ENGINE_VARIABLES) and name not in launch.env and is_unused:
                yield f"{name} is left out, since it is not exported or passed to the server"


def find_launch(text: str) -> Launch:
    text = _UNIT_OR_DOCKERFILE.sub(lambda key: "export " * bool(key[1]), text)
    unread = re.findall(r"(?m)^[ \t]*(EnvironmentFile(?==)|ENV \w+(?= ))", text)
    notes = [f"{key} is left out; write each variable as `export NAME=VALUE`" for key in unread]
    try:
        launches = _Search(text, notes=notes).launches()
        first, second = next(launches, None), next(launches, None)
    except RecursionError:
        raise PacelineError("its quotes and brackets are nested too deeply; simplify it") from None
    if not first and "LLMConfig" in text:
        raise PacelineError("this is Python, which is not run; write its LLMConfig's keys as YAML")
    if not first and re.search(r"(docker|podman) run", text):
        raise PacelineError(
            "there is no `vllm serve` in it, and no model after a vllm-openai image; write "
            "`vllm serve MODEL` and its options after the image's name"
        )
    if not first:
        raise PacelineError(f"there is no `vllm serve` in it; {EXAMPLE}")
    if second:
        first.notes.append("only the first server that it starts is converted; give each by itself")
    return first


def _assigned(words: list[str]) -> dict[str, str]:
    """As after `env` and `sudo`, or the `--env` of other launchers."""
    matches = (ASSIGNMENT.fullmatch(word.removeprefix("--env=")) for word in words)
    return {match[1]: match[3] for match in matches if match}


def _server_words(container: Container) -> list[str] | None:
    """The arguments, if the image's own entrypoint is the server."""
    image, words = container.image.lower(), container.arguments
    if container.entrypoint is not None or not words or _SHELLS.fullmatch(words[0]):
        return None
    if words[0].partition("=")[0] == "--model":
        return words
    if re.search(r"vllm-(openai|cpu)", image) or ("vllm" in image and _MODEL.match(words[0])):
        return words[words[0] == "serve" :]
    return [container.image] if why_unknown(image) else None  # it may hold Docker's options too
