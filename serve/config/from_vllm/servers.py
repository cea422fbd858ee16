"""What both kinds of input are turned into, and how their options are read."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from drafting.engine.process import VllmProcessError, ask_vllm
from drafting.engine.support.command_line import Command, Reading, parse_unaided, read_command
from drafting.engine.versions import installed_vllm
from drafting.errors import Fault, PacelineError


@dataclass(frozen=True)
class Server:
    """One model, as the user runs it today."""

    words: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """Options by name, which the words override."""
    env: dict[str, str] = field(default_factory=dict)
    accelerator: str | None = None
    replicas: Any = None
    on_ray: bool = False
    """Whether Ray places its workers though no option says so."""


def read_options(servers: list[Server], notes: list[str]) -> list[tuple[Reading, list[Fault]]]:
    """Each one's options, with what `paceline check` would refuse in them."""
    try:
        commands = [
            Command(
                server.words, json.loads(json.dumps(server.settings, default=str)), [*server.env]
            )
            for server in servers
        ]
    except TypeError:
        raise PacelineError("an option holds a key that is not text; put it in quotes") from None
    if not all(map(_is_only_a_model, commands)):
        try:
            return _by_vllm(commands)
        except VllmProcessError as error:
            notes.append(
                f"the options were taken as written, since vLLM's parser does not run here "
                f"({error}); run `paceline check` where it does"
            )
    return [(read_command(command, parse_unaided), []) for command in commands]


def _is_only_a_model(command: Command) -> bool:
    """Then vLLM need not be loaded, which takes a quarter of a minute."""
    has_options = command.settings.keys() - {"model", "served_model_name"}
    return not (has_options or command.variables or any(w.startswith("-") for w in command.words))


def _by_vllm(commands: list[Command]) -> list[tuple[Reading, list[Fault]]]:
    if not installed_vllm():
        raise VllmProcessError("it is not installed")
    answer = ask_vllm("drafting.engine.flag_parser", list(map(asdict, commands)))
    if "error" in answer:
        raise PacelineError(answer["error"])
    return [
        (Reading(**reading), [Fault(**fault) for fault in faults])
        for reading, faults in zip(answer["readings"], answer["faults"], strict=True)
    ]
