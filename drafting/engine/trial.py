"""Finds the keys that vLLM's refusals are due to, by building its configs with and without them."""

import copy
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from pydantic import ValidationError
from vllm.exceptions import VLLMValidationError

from drafting.checks.checkpoint import read_config
from drafting.engine.arguments import Arguments
from drafting.engine.configs import build_configs
from drafting.engine.options import OWNED_SPECULATIVE_OPTIONS, merge_dotted
from drafting.engine.process import Answer, Question
from drafting.engine.support.refusals import in_our_words, is_about_this_machine
from drafting.errors import Fault

_Options = dict[str, Any]
_SPECULATIVE = "speculative_config"
_NEEDED = ("model", _SPECULATIVE, "additional_config", *OWNED_SPECULATIVE_OPTIONS)
_REFUSALS = (
    ValueError,
    NotImplementedError,
    AssertionError,
    StrictDataclassError,
    VLLMValidationError,
)
_NEEDS_A_GPU = re.compile(r"eplb|elastic_ep|sleep_mode|cumem")
_LACKS_CODE = re.compile(r"does not appear to have a file named (\S+\.py)")
_LONGEST_MESSAGE = 400


@dataclass(frozen=True)
class _Failure:
    message: str
    is_deliberate: bool


def _keys(options: _Options, role: str) -> dict[str, str]:
    """The options that can be left out, by their keys in a config."""
    if role == "drafter":
        given = options[_SPECULATIVE]
        return {f"drafter.speculative_args.{n}": n for n in given if n not in _NEEDED}
    own = {f"target.{n}": n for n in ("tensor_parallel_size", "pipeline_parallel_size")}
    others = {f"target.engine_args.{n}": n for n in options if n not in (*_NEEDED, *own.values())}
    return others | {key: name for key, name in own.items() if options.get(name, 1) != 1}


def _without(options: _Options, key: str) -> _Options:
    rest = copy.deepcopy(options)
    section = rest.get(_SPECULATIVE, {}) if key.startswith("drafter.") else rest
    if (name := key.rpartition(".")[2]) not in ("model", "method"):
        section.pop(name, None)
    return rest


class Trial:
    def __init__(self, question: Question, arguments: Arguments) -> None:
        self._question, self._arguments = question, arguments
        self._faults: list[Fault] = []
        self._context: int | None = None

    def run(self, parser_faults: Sequence[Fault]) -> Answer:
        """The target is built alone first, so that what fails after that is the drafter's."""
        if any(fault.key in ("", "target.engine_args") for fault in parser_faults):
            return Answer(list(parser_faults))
        options = self._local(merge_dotted(self._question.options))
        for fault in parser_faults:
            options = _without(options, fault.key)
        speculative = options.pop(_SPECULATIVE, None)
        sound = self._settle(options, "target")
        if (
            sound
            and speculative
            and not any(f.key.endswith("_parallel_size") for f in self._faults)
        ):
            self._settle(sound | {_SPECULATIVE: speculative}, "drafter")
        return Answer([*parser_faults, *self._faults], self._context)

    def _local(self, options: _Options) -> _Options:
        """With folders for names, and without what only the replica's machine has. The cache may
        lack a model's code, or have it at another revision than `code_revision`."""
        folders, speculative = self._question.folders, options.get(_SPECULATIVE, {})
        if speculative.get("model", options["model"]) not in folders:
            del options[_SPECULATIVE]
        options.pop("tokenizer", None)  # vLLM would look for it, though no config needs it
        for section in (options, speculative):
            if self._question.on_gpu:
                for key in list(filter(_NEEDS_A_GPU.search, section)):
                    del section[key]
            if (name := section.get("model", "")) in folders and not Path(name).is_dir():
                section["model"] = folders[name]
                options.pop("trust_remote_code", None)
        return options

    def _may_lack_code(self, options: _Options, role: str) -> bool:
        if self._question.has_own_packages:
            return True
        if options.get("trust_remote_code") or not self._question.options.get("trust_remote_code"):
            return False
        folder = (options[_SPECULATIVE] if role == "drafter" else options).get("model")
        return "AutoConfig" in str(read_config(folder or options["model"]).get("auto_map"))

    def _settle(self, options: _Options, role: str) -> _Options | None:
        """Note each refusal, and go on without its option. Returns what vLLM takes, if anything."""
        while failure := self._build(options):
            fault = self._explain(failure, options, role)
            self._faults.append(fault)
            if fault.key not in _keys(options, role):
                return None
            options = _without(options, fault.key)
        return options

    def _build(self, options: _Options, is_probe: bool = False) -> _Failure | None:
        try:
            args = self._arguments.namespace(options)
            context = build_configs(args, self._question.on_gpu)
        except Exception as error:  # a model's own code may raise anything
            return _Failure(self._message(error), isinstance(error, _REFUSALS))
        self._context = self._context or (None if is_probe else context)
        return None

    def _message(self, error: Exception) -> str:
        text = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            text = " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
        for folder in sorted(self._question.folders.values(), key=len, reverse=True):
            text = re.sub(rf"(?<![\w/-]){re.escape(folder)}(?![\w-])", "the checkpoint", text)
        return " ".join(text.split())

    def _explain(self, failure: _Failure, options: _Options, role: str) -> Fault:
        if known := in_our_words(failure.message, role, self._question.options):
            if known.key.endswith(".model") and self._may_lack_code(options, role):
                why = "it may need code that only the replicas will have"
                return Fault(known.key, f"vLLM cannot check it here: {why}", "skipped")
            return known
        if lacking := _LACKS_CODE.search(failure.message):  # the rest can be checked without it
            note = f"the {role}'s own code was not checked: its folder lacks {lacking[1]}"
            return Fault("target.engine_args.trust_remote_code", note, "skipped")
        said = re.sub(r"--([a-z][\w-]+)", lambda flag: flag[1].replace("-", "_"), failure.message)
        said = textwrap.shorten(said, _LONGEST_MESSAGE).rstrip(".")
        key = self._culprit(failure, options, role)
        fault = Fault(key or f"{role}.model", f"vLLM cannot check it here: {said}", "skipped")
        # Without an option that only the replica's machine takes, another may lose its sense.
        is_sure = failure.is_deliberate and all(f.level == "error" for f in self._faults)
        if not is_sure or is_about_this_machine(failure.message, self._question.on_gpu):
            return fault
        if not key and self._may_lack_code(options, role):  # its own class has other rules
            return fault
        cure = "change or remove it" if key else "name another checkpoint"
        return replace(fault, message=f'vLLM refuses it: "{said}"; {cure}', level="error")

    def _culprit(self, failure: _Failure, options: _Options, role: str) -> str | None:
        """An option that the message names, and whose removal ends it. Or else one without which
        vLLM takes all the rest."""
        keys = _keys(options, "target") | _keys(options, role)
        words = " ".join(["", *re.findall(r"[a-z\d]+", failure.message.lower()), ""])
        spoken = {k: n.removeprefix("enable_").replace("_", " ") for k, n in keys.items()}
        places = {key: words.find(f" {name} ") for key, name in spoken.items()}
        # The number of ranks is often named as well, and is less likely to be the slip.
        order = sorted(keys, key=lambda key: (-key.count("."), places[key]))
        named = [key for key in order if places[key] >= 0]
        for key in (*named, *(key for key in keys if key not in named)):
            left = self._build(_without(options, key), is_probe=True)
            if left is None or (key in named and left != failure):
                return key
        return None
