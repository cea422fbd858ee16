"""Reads users' commands with vLLM's own parser. Runs as a module, for `process.ask_vllm`."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from difflib import get_close_matches
from typing import Any, NoReturn

import vllm.envs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from drafting.engine.arguments import Arguments
from drafting.engine.options import OWNED_OPTIONS, OWNED_SPECULATIVE_OPTIONS
from drafting.engine.support import flags
from drafting.engine.support.command_line import (
    OPTION,
    TRUTH,
    Command,
    Given,
    Reading,
    option_name,
    read_command,
)
from drafting.engine.support.old_flags import OLD_OPTIONS, OLD_SWITCHES
from drafting.engine.versions import cli_args, vllm_release
from drafting.errors import Fault, PacelineError

_OF_OTHER_RELEASES = {*OLD_OPTIONS, *(name for names in flags.ONLY_IN.values() for name in names)}


class _Note(argparse.Action):
    """Notes a flag and the words after it. Its `const` is the action that vLLM has for it."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        namespace.noted.append((self.const, flag, values))


class _Twin(FlexibleArgumentParser):
    """Has the flags of `vllm serve`, but builds no config from them, and fills in no default."""

    def error(self, message: str) -> NoReturn:
        cure = "; write it in full" if message.startswith("ambiguous") else ""
        raise PacelineError(message + cure)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, unknown = super().parse_known_args(args, namespace)
        if flag := next((word.partition("=")[0] for word in unknown if OPTION.match(word)), None):
            known = {name.lstrip("-"): name for name in self._option_string_actions}
            near = get_close_matches(flag.lstrip("-"), known, n=1, cutoff=0.8)
            cure = f"did you mean {known[near[0]]}?" if near else "remove it"
            raise PacelineError(f"`vllm serve` has no option {flag}; {cure}")
        namespace.loose = unknown
        return namespace, []


class FlagParser:
    def __init__(self) -> None:
        self._arguments = Arguments()
        self._parser = cli_args().make_arg_parser(FlexibleArgumentParser(add_help=False))

    def answer(self, question: list[dict[str, Any]]) -> dict[str, Any]:
        """For a list of `Command`, each one's `Reading` and faults, or else the first error."""
        try:
            readings = [self._read(Command(**command)) for command in question]
        except PacelineError as error:
            return {"error": str(error)}
        faults = [list(map(asdict, self._faults(reading.options))) for reading in readings]
        return {"readings": list(map(asdict, readings)), "faults": faults}

    def _read(self, command: Command) -> Reading:
        reading = read_command(command, self.parse)
        unread = [
            name
            for name in command.variables
            if name.startswith("VLLM_") and name not in vllm.envs.environment_variables
        ]
        if not unread:
            return reading
        note = f"vLLM {vllm_release()} does not read {', '.join(unread)}; kept in env_vars anyway"
        if "VLLM_ATTENTION_BACKEND" in unread:
            note += ". To choose a backend, set engine_args.attention_backend"
        return replace(reading, notes=[*reading.notes, note])

    def _faults(self, options: dict[str, Any]) -> list[Fault]:
        """Those of the options that will stand in `engine_args` and `speculative_args`."""
        others = {
            key: f"only vLLM {release} has it, and this is {vllm_release()}"
            for release, keys in flags.ONLY_IN.items()
            for key in keys
            if key in options and release != vllm_release()
        }
        # A template is a file on the nodes, and need not be here.
        skipped = {*OWNED_OPTIONS, *flags.RAYS_OPTIONS, *others, "chat_template"}
        kept = {key: value for key, value in options.items() if key not in skipped}
        if isinstance(given := options.get("speculative_config"), dict):
            named = {option_name(key): value for key, value in given.items()}
            kept["speculative_config"] = {
                key: value for key, value in named.items() if key not in OWNED_SPECULATIVE_OPTIONS
            }
        found = [Fault(f"target.engine_args.{key}", why) for key, why in others.items()]
        return found + self._arguments.faults(kept)

    def parse(self, words: list[str]) -> Given:
        actions: dict[str, argparse.Action] = dict(self._parser._option_string_actions)
        for written in (word.partition("=")[0] for word in words if word.startswith("--")):
            if name := _of_another_release(option_name(written), map(option_name, actions)):
                action = _stand_in(name)
                actions = dict.fromkeys(action.option_strings, action) | actions
        twin = _Twin(add_help=False)
        for flag, action in actions.items():
            twin.add_argument(flag, action=_Note, nargs="*", const=action, dest=argparse.SUPPRESS)
        try:
            found = twin.parse_args(list(map(_lowered, words)), argparse.Namespace(noted=[]))
        except IndexError:  # a dotted flag at the very end
            raise PacelineError(f"{words[-1]} has no value; give one") from None
        given: Given = [("", found.loose)] if found.loose else []
        return given + [pair for noted in found.noted for pair in self._share(*noted)]

    def _share(
        self, action: argparse.Action, flag: str, words: list[str]
    ) -> Iterator[tuple[str, bool | list[str]]]:
        """Give an option the words that it takes. The rest belong to none."""
        count = len(words) if action.nargs in ("+", "*") else 1
        if action.nargs == 0:
            state = argparse.Namespace()
            action(self._parser, state, [], flag)
            count = int(bool(words) and words[0].lower() in TRUTH)  # as earlier releases allowed
            yield action.dest, getattr(state, action.dest) == (not count or TRUTH[words[0].lower()])
        elif words:
            if (values := [_as_read(action, word) for word in words[:count]]) != [None]:
                yield action.dest, list(map(str, values))
        elif action.nargs in ("?", "*"):
            yield action.dest, True
        else:
            raise PacelineError(f"{flag} has no value; give one")
        if words[count:]:
            yield "", words[count:]


def _of_another_release(written: str, todays: Iterable[str]) -> str | None:
    """The option that it names or abbreviates. None takes an abbreviation from today's."""
    if (name := written.removeprefix("no_")) in _OF_OTHER_RELEASES:
        return name
    longer = [name for name in _OF_OTHER_RELEASES if name.startswith(written)]
    is_free = len(longer) == 1 and not any(name.startswith(written) for name in todays)
    return longer[0] if is_free else None


def _stand_in(name: str) -> argparse.Action:
    parser, flag = argparse.ArgumentParser(), "--" + name.replace("_", "-")
    if name in OLD_SWITCHES:
        return parser.add_argument(flag, action=argparse.BooleanOptionalAction)
    is_single = name in OLD_OPTIONS and not name.endswith(("sizes", "factors"))
    return parser.add_argument(flag, nargs=None if is_single else "*")


def _lowered(word: str) -> str:
    flag, equals, value = word.partition("=")
    head, dot, rest = flag.partition(".")
    return head.lower() + dot + rest + equals + value if word.startswith("--") else word


def _as_read(action: argparse.Action, word: str) -> str | None:
    """`32k`, `.9` and `None` as vLLM reads them for this option."""
    if callable(action.type) and (word == "None" or word.lstrip("-.")[:1].isdigit()):
        with suppress(ValueError, TypeError, argparse.ArgumentTypeError):
            if (value := action.type(word)) is None:
                return None
            if type(value) in (int, float):
                return json.dumps(value)
    return word


if __name__ == "__main__":
    print("\n" + json.dumps(FlagParser().answer(json.load(sys.stdin))))
