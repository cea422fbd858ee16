"""From the words of a `vllm serve` command to its options. Loads no vLLM.

`flag_parser` supplies vLLM's own parser. `parse_unaided` stands in where there is none.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from drafting.engine.options import merge_dotted
from drafting.engine.support.flags import SHORT_FLAGS
from drafting.engine.support.old_flags import OLD_SWITCHES, modern_words, modernise
from drafting.errors import PacelineError

Given = list[tuple[str, bool | list[str]]]
"""Each option's full name with its words, in order. Words of no option have the name ""."""
Parser = Callable[[list[str]], Given]

TRUTH = {"true": True, "false": False}
OPTION = re.compile(r"--?[A-Za-z]")
_TYPESET = re.compile("[\u2010-\u201f]")
_TEXTS = ("model", "name", "revision", "tokenizer", "chat_template", "api_key", "hf_token")
"""How the options end whose values may look like numbers or JSON, and are not."""
_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


@dataclass(frozen=True)
class Command:
    words: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """Options by name, as in a `--config` file. The words override them."""
    variables: list[str] = field(default_factory=list)
    """The names in its environment."""


@dataclass(frozen=True)
class Reading:
    options: dict[str, Any]
    notes: list[str]
    as_given: dict[str, Any]
    """Before old options were rewritten."""


def read_command(command: Command, parse: Parser) -> Reading:
    options = _of_settings(command.settings, parse) | _of_words(command.words, parse)
    as_given = json.loads(json.dumps(options))
    return Reading(options, modernise(options), as_given)


def option_name(flag: str) -> str:
    """Any letter case, and `_` for `-`, up to the first dot."""
    head, dot, rest = flag.partition(".")
    return head.strip().lstrip("-").lower().replace("-", "_") + dot + rest


def _of_words(words: list[str], parse: Parser) -> dict[str, Any]:
    given = parse(modern_words(words))
    loose = [word for key, value in given if not key and isinstance(value, list) for word in value]
    options: dict[str, Any] = {}
    for key, value in (pair for pair in given if pair[0]):
        _add(options, key, value if isinstance(value, bool) else _values(key, value))
    if len(loose) > 1 or (loose and options.setdefault("model", loose[0]) != loose[0]):
        extra = loose["model" not in options]
        cure = "remove it, or check the quotes"
        if _TYPESET.search("".join(loose)):
            cure = "retype its dashes and quotes, which a page has typeset"
        raise PacelineError(f"{extra!r} belongs to no option; {cure}")
    return _merged(options | ({"model": _value("model", loose[0])} if loose else {}))


def _of_settings(settings: Mapping[str, Any], parse: Parser) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for written, value in settings.items():
        if value is None or value == []:
            continue
        head, dot, rest = option_name(written).partition(".")
        ((key, switch),) = parse([f"--{head}=true"])
        value = _value(key, value) if isinstance(value, str) else value
        if switch is False and isinstance(value, bool):  # as for `no-enable-prefix-caching`
            value = not value
        _add(options, key + dot + rest, value)
    return _merged(options)


def _add(options: dict[str, Any], key: str, value: Any) -> None:
    before = options.get(key, value)
    if isinstance(before, dict) and isinstance(value, dict):
        options[key] = before
        for inner, item in value.items():
            try:
                _add(before, inner, item)
            except PacelineError:
                raise PacelineError(f"give {key}.{inner} once; it has two values") from None
    elif before == value:
        options[key] = value
    elif key == "middleware":  # the one option that adds up
        options[key] = [*(before if isinstance(before, list) else [before]), value]
    else:
        raise PacelineError(f"give {key} once; it has two values, and vLLM takes the last")


def _merged(options: dict[str, Any]) -> dict[str, Any]:
    try:
        return merge_dotted(options)
    except (ValueError, TypeError, AttributeError):
        raise PacelineError("a dotted option clashes with its parent; keep one") from None


def _values(key: str, texts: list[str]) -> Any:
    values = [_value(key, text) for text in texts]
    return values if len(values) > 1 or key == "cudagraph_capture_sizes" else values[0]


def _value(key: str, text: str) -> Any:
    if key.endswith(_TEXTS):
        return os.path.expanduser(text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if not text.lstrip().startswith("{"):
            return os.path.expanduser(text)
        refuse_quoted_variable(text)
        raise PacelineError(f"{key} is not JSON ({error}); check its quotes") from None


def refuse_quoted_variable(text: str) -> None:
    if variable := re.search(r"\$([A-Za-z_]\w*|\{[^}]*\}|\([^)]*\))", text):
        raise PacelineError(
            f"{variable[0]} is a shell variable or command that nothing expands here, as within "
            "single quotes; write its value"
        )


def parse_unaided(words: list[str]) -> Given:
    """Takes each flag for an option of that name, with all the words up to the next."""
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if OPTION.match(word):
            flag, equals, value = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
            head, dot, rest = option_name(flag).partition(".")
            if rest.endswith("+"):
                raise PacelineError(f"give {head} once, with its whole value as JSON")
            head = head if flag.startswith("--") else SHORT_FLAGS.get(head, head)
            # Of all abbreviations, these would silently cost GPUs.
            sizes = (name for name in _SIZES if name.startswith(head) and "_" in head)
            groups.append((next(sizes, head) + dot + rest, [value] if equals else []))
        else:
            groups[-1][1].append(word)
    given: Given = [groups[0]]
    for key, values in groups[1:]:
        if values and not (len(values) == 1 and values[0].lower() in TRUTH):
            given += [(key, True), ("", values)] if key in OLD_SWITCHES else [(key, values)]
        else:
            on = TRUTH[values[0].lower()] if values else True
            given.append((key.removeprefix("no_"), on != key.startswith("no_")))
    return given if groups[0][1] else given[1:]
