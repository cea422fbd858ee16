"""Converts what a user already has into a config. Nothing in it is run."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from drafting.errors import PacelineError
from serve.config.file import IMPORT_PATH, parse_config
from serve.config.from_vllm.application import REFUSED
from serve.config.from_vllm.from_command import from_command
from serve.config.from_vllm.from_ray_llm import as_serve_config, from_ray_llm
from serve.config.from_vllm.launch import Launch, find_launch
from serve.config.from_vllm.secrets import redacted, without_secrets
from serve.config.preflight import drafting_faults
from serve.config.serve_document import MAX_MIB, read_serve_document
from serve.config.text_file import read_text
from serve.config.yaml_file import Place

_YAML_KEY = re.compile(r"""\A(?:\s|#.*\n|---\s)*+(?:\{\s*)?["']?[\w-]+["']?:(?:\s|["'\[{])""")
_FILE_NAME = re.compile(r"(?=\S*[/.])\S+")


def convert(command: str, accelerator: str | None) -> tuple[str, list[str]]:
    """The config's text, and notes on what was left out of it or changed.

    `command` is shell text or a `ray.serve.llm` config, or the name of a file that has one.
    """
    notes: list[str] = []
    try:
        document = without_secrets(_convert(command, accelerator, notes), notes)
    except PacelineError as error:
        raise PacelineError(redacted(f"--from-vllm: {error}")) from None
    text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
    return text, [*dict.fromkeys(map(redacted, [*notes, *_refusals(text)]))]


def _refusals(text: str) -> list[str]:
    """What an offline check finds in the result, as in a backend that ROCm lacks."""
    file = parse_config(text, Path("the converted config"))
    faults = list(file.faults)
    for app in file.apps:
        faults += (file.locate(f, app.index) for f in drafting_faults(app.config, offline=True))
    return [f"{REFUSED}{fault}" for fault in faults if fault.level == "error"]


def _convert(command: str, accelerator: str | None, notes: list[str]) -> dict[str, Any]:
    is_file = os.path.exists(command) or bool(_FILE_NAME.fullmatch(command))
    if is_file:
        text, folder = read_text(Path(command), MAX_MIB), Path(command).parent
    else:
        text, folder = re.sub(r"\r\n?", "\n", command.removeprefix("\ufeff")), Path()
    is_named_yaml = is_file and command.lower().endswith((".yaml", ".yml", ".json"))
    if not (is_named_yaml or _YAML_KEY.match(text)):
        return from_command(find_launch(text), folder, accelerator, notes)

    name = command if is_file else "the text"
    source = read_serve_document(text, Place(name))
    match source.value:
        case {"serveConfigV2": str(inner)} | {"spec": {"serveConfigV2": str(inner)}}:
            source = read_serve_document(inner, Place(f"the serveConfigV2 of {name}"))
    if document := as_serve_config(source.value):
        if source.ray_service:
            notes.append("only serveConfigV2 is converted; `paceline render` prints a RayService")
        return from_ray_llm(document, folder, accelerator, notes)
    if isinstance(source.value, dict) and "model" in source.value:
        launch = Launch(["--config", name], {}, None, {name: text}, [])
        return from_command(launch, folder, accelerator, notes)
    if IMPORT_PATH in text:
        raise PacelineError(f"{name} is Paceline's already; give it to `paceline check`")
    raise PacelineError(
        f"{name} is neither a ray.serve.llm config nor vLLM's options with a `model`; give one "
        "of those, or the `vllm serve` command"
    )
