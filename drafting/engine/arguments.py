"""Options through vLLM's own argument parser, with errors that name the key."""

import argparse
import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, NoReturn

import vllm.config
from pydantic import TypeAdapter, ValidationError
from vllm.exceptions import VLLMValidationError
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from drafting.engine.options import (
    OWNED_OPTIONS,
    OWNED_SPECULATIVE_OPTIONS,
    RETIRED_OPTIONS,
    SCHEDULER,
    merge_dotted,
)
from drafting.engine.plugin import plugin_faults
from drafting.engine.versions import cli_args
from drafting.errors import Fault, raise_errors, suggest

_ENGINE_ARGS = "target.engine_args"
_NO_TEMPLATE = Fault(
    f"{_ENGINE_ARGS}.chat_template", "there is no such file on this machine; correct it"
)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


class Arguments:
    def __init__(self) -> None:
        self._parser = cli_args().make_arg_parser(_Parser())
        self._flags: dict[str, argparse.Action] = self._parser._option_string_actions

    def command_line(self, options: Mapping[str, Any]) -> list[str]:
        return [word for pair in merge_dotted(options).items() for word in self._words(*pair)]

    def _words(self, key: str, value: Any) -> list[str]:
        flag = "--" + key.replace("_", "-")
        action = self._flags.get(flag)
        if action is None or key == "help":
            names = (name[2:].replace("-", "_") for name in self._flags if name.startswith("--"))
            cure = _instead(key, set(names) - {"help"}, OWNED_OPTIONS | RETIRED_OPTIONS)
            raise ValueError(f"`vllm serve` has no such option; {cure}")
        if action.nargs == 0:
            if not isinstance(value, bool):
                raise ValueError(f"is {value!r}; use true or false")
            negated = "--no-" + flag[2:]
            return [flag] if value else [negated] * (negated in self._flags)
        if isinstance(value, list) and action.nargs in ("+", "*"):
            return [flag, *map(_text, value)] if value else []
        if isinstance(value, list) and isinstance(action, argparse._AppendAction):
            return [f"{flag}={_text(item)}" for item in value]
        if isinstance(value, str) and action.choices and value not in action.choices:
            choices = [str(choice) for choice in action.choices]
            spellings = (value, value.lower(), value.lower().replace("-", "_"))
            if not (known := [spelling for spelling in spellings if spelling in choices]):
                raise ValueError(f"is {value!r}; {suggest(value, choices)}")
            value = known[0]
        return [f"{flag}={_text(value)}"]

    def parse(self, options: Mapping[str, Any]) -> argparse.Namespace:
        """For an engine that is to start on this machine."""
        faults = self.faults(options)
        raise_errors(_NO_TEMPLATE if fault.key == _NO_TEMPLATE.key else fault for fault in faults)
        args = self.namespace(options)
        cli_args().validate_parsed_serve_args(args)
        return args

    def namespace(self, options: Mapping[str, Any]) -> argparse.Namespace:
        """Of options whose faults have been looked for."""
        args: argparse.Namespace = self._parser.parse_args(self.command_line(options))
        return args

    def faults(self, options: Mapping[str, Any]) -> list[Fault]:
        """Everything that vLLM would refuse before it loads a model."""
        try:
            options = merge_dotted(options)
        except (ValueError, TypeError, AttributeError):
            return [Fault(_ENGINE_ARGS, "a dotted key reaches into a value that is no mapping")]
        found = _speculative_faults(options.get("speculative_config", {}))
        found += _parser_name_faults(options)
        if options.get("lora_modules") and not options.get("enable_lora"):
            found.append(Fault(f"{_ENGINE_ARGS}.lora_modules", "needs `enable_lora: true` too"))
        if options.get("scheduler_cls") == SCHEDULER:
            found += plugin_faults()
        words = []
        for key, value in options.items():
            try:
                own = self._words(key, value)
                _check_range(key, getattr(self._parser.parse_args(own), key, None))
                words += own
            except (ValueError, TypeError, VLLMValidationError) as error:
                found.append(Fault(f"{_ENGINE_ARGS}.{key}", _brief(error)))
        return found + self._joint_faults(words)

    def _joint_faults(self, words: list[str]) -> list[Fault]:
        try:
            cli_args().validate_parsed_serve_args(self._parser.parse_args(words))
        except (ValueError, TypeError, VLLMValidationError) as error:
            if getattr(error, "parameter", None) != "chat_template":
                return [Fault(_ENGINE_ARGS, _brief(error))]
            note = f"{_NO_TEMPLATE.message}, unless the replicas have it"
            return [Fault(_NO_TEMPLATE.key, note, "warning")]
        return []


def _instead(key: str, names: Collection[str], elsewhere: Mapping[str, str]) -> str:
    """Never names an option that belongs `elsewhere`, which would be refused in its turn."""
    nearest = get_close_matches(key, {*names, *elsewhere}, n=1)
    cure = elsewhere.get(nearest[0]) if nearest else None
    return cure or suggest(key, sorted(set(names) - elsewhere.keys()))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _brief(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{' '.join([*map(str, first['loc']), 'is'])} {first['input']!r}; {first['msg']}"
    text = re.sub(r"^argument \S+: |\s*For further information.*|\s*\[type=.*", "", str(error))
    return " ".join(text.removeprefix("Error: ").split())


def _validate_field(config: Any, key: str, value: Any) -> None:
    field = config.__pydantic_fields__[key]
    annotation: Any = Annotated[field.annotation, None, *field.metadata]
    TypeAdapter(annotation, config={"arbitrary_types_allowed": True}).validate_python(value)


def _check_range(key: str, value: Any) -> None:
    """The parser converts numbers, but leaves their bounds to configs that need the model."""
    if type(value) not in (int, float):
        return
    for name in ("ModelConfig", "CacheConfig", "SchedulerConfig", "ParallelConfig"):
        config = getattr(vllm.config, name)
        if key in config.__pydantic_fields__:
            _validate_field(config, key, value)


def _parser_name_faults(options: Mapping[str, Any]) -> Iterator[Fault]:
    """vLLM looks these names up only once the model has loaded."""
    for key, plugin, manager in (
        ("tool_call_parser", "tool_parser_plugin", ToolParserManager),
        ("reasoning_parser", "reasoning_parser_plugin", ReasoningParserManager),
    ):
        name, known = options.get(key), manager.list_registered()
        if name and name not in known and not options.get(plugin):
            yield Fault(f"{_ENGINE_ARGS}.{key}", f"is {name!r}; {suggest(name, known)}")


def _speculative_faults(options: Mapping[str, Any]) -> list[Fault]:
    config, found = vllm.config.SpeculativeConfig, []
    # vLLM fills in the configs of the two models and their ranks itself.
    internal = re.compile(r"(target|draft)_(model|parallel)_config").fullmatch
    names = [f.name for f in dataclasses.fields(config) if f.init and not internal(f.name)]
    for key, value in options.items():
        path = f"drafter.speculative_args.{key}"
        if key not in names:
            cure = _instead(key, names, OWNED_SPECULATIVE_OPTIONS)
            found.append(Fault(path, f"vLLM has no such option; {cure}"))
        elif key != "attention_backend":  # vLLM converts it first, and `hardware` checks it
            try:
                _validate_field(config, key, value)
            except ValidationError as error:
                found.append(Fault(path, _brief(error)))
    return found
