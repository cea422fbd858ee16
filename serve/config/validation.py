"""Reads an application's `args`, and reports all that is wrong with them at once."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from drafting.engine.options import OWNED_OPTIONS, OWNED_SPECULATIVE_OPTIONS, RETIRED_OPTIONS
from drafting.engine.support.pipeline import pipeline_conflicts
from drafting.errors import Fault
from drafting.methods import METHODS
from serve.config import Config, DrafterConfig
from serve.config.schema_faults import dotted, section_of, unknown_keys, value_faults
from serve.config.totals import replica_faults

_OPTION_MAPS = ("engine_args", "speculative_args")
_NOT_OPTIONS = OWNED_OPTIONS | RETIRED_OPTIONS
_SEPARATE_KEYS = ("replicas", "accelerator", "num_gpus", "engine_args", "overlap")

_Section = TypeVar("_Section", bound=BaseModel)


def fold_key(key: object) -> str:
    """Any letter case, and `-` for `_`. What follows a dot is inside a value, and stays."""
    head, dot, rest = str(key).partition(".")
    return head.strip().lstrip("-").lower().replace("-", "_") + dot + rest


def read_args(args: Any) -> tuple[Config | None, list[Fault]]:
    """The faults, and the config less its faulty parts, so that further checks can run on it."""
    faults: list[Fault] = []
    data = _folded(Config, args, "", faults)
    faults += unknown_keys(Config, data)
    reported = False
    while True:
        try:
            config = Config.model_validate(data)
            break
        except ValidationError as error:
            faults += [] if reported else value_faults(error)
            reported = True
            location = error.errors()[0]["loc"]
            if location == ("target", "accelerator"):
                data["target"]["accelerator"] = "MI355X"  # a stand-in, so that the rest is checked
            elif not _drop(data, location):
                return None, [*faults, Fault("target", "nothing more was checked", "skipped")]
    faults += _conflicts(config, lost_drafter=bool(args.get("drafter")) and not config.drafter)
    return _without_owned_options(config), faults


def _folded(model: type[BaseModel] | None, data: Any, path: str, faults: list[Fault]) -> Any:
    if not isinstance(data, Mapping):
        return data
    folded: dict[str, Any] = {}
    for written, value in data.items():
        key = fold_key(written)
        if key in folded:
            faults.append(Fault(dotted(path, key), f"is given again as {written!r}; keep one"))
        section = section_of(model, key) if model else None
        if section or (model and key in _OPTION_MAPS):
            if value is None:
                continue  # a heading with nothing under it
            value = _folded(section, value, dotted(path, key), faults)
        folded[key] = value
    return folded


def _drop(data: Any, location: tuple[int | str, ...]) -> bool:
    """Remove the deepest key that exists on the way to `location`."""
    if not location or not isinstance(data, dict) or location[0] not in data:
        return False
    if not _drop(data[location[0]], location[1:]):
        del data[location[0]]
    return True


def _conflicts(config: Config, lost_drafter: bool) -> Iterator[Fault]:
    for key in config.target.engine_args:
        if cure := _NOT_OPTIONS.get(key.partition(".")[0]):
            yield Fault(f"target.engine_args.{key}", cure)
    yield from replica_faults(config)
    yield from pipeline_conflicts(config.engine_spec())
    if not (drafter := config.drafter):
        if not lost_drafter and config.autotune.model_dump(exclude={"enabled"}, exclude_none=True):
            yield Fault("autotune", "there is no K to tune; add a drafter, or remove these keys")
        return
    for key in drafter.speculative_args.keys() & OWNED_SPECULATIVE_OPTIONS.keys():
        yield Fault(f"drafter.speculative_args.{key}", OWNED_SPECULATIVE_OPTIONS[key])

    method = METHODS[drafter.method]
    if method.model == "required" and not drafter.model:
        yield Fault(
            "drafter.model", f"is missing; {method.title} needs a checkpoint's name or folder"
        )
    if method.model == "none" and drafter.model:
        yield Fault("drafter.model", f"{method.title} has no model; remove it")
    yield from _placement_conflicts(config, drafter)
    if drafter.method == "lookup":
        yield from _lookup_conflicts(config, drafter)
    if config.lengths[-1] > drafter.max_k:
        yield Fault(
            "autotune.lengths",
            f"has {config.lengths[-1]}, beyond drafter.num_speculative_tokens ({drafter.max_k}); "
            "lower the one or raise the other",
        )


def _lookup_conflicts(config: Config, drafter: DrafterConfig) -> Iterator[Fault]:
    if not drafter.lookup.enabled:
        yield Fault(
            "drafter.lookup.enabled", "is false, so nothing would draft; remove the drafter"
        )
    if drafter.speculative_args:
        yield Fault("drafter.speculative_args", "vLLM does not run this method; remove them")
    spec = config.engine_spec()
    if spec.devices > spec.tensor_parallel_size:
        why = "K is held under pipeline and data parallelism, and nothing is drafted by lookup"
        yield Fault("drafter.method", f"{why}; use target.replicas, or `method: ngram`")


def _placement_conflicts(config: Config, drafter: DrafterConfig) -> Iterator[Fault]:
    method, changed = METHODS[drafter.method], drafter.model_dump(exclude_defaults=True)
    apart = [key for key in _SEPARATE_KEYS if key in changed]
    if drafter.placement == "colocated":
        can_part = method.can_be_separate and config.engine_spec().stages == 1
        cure = "set that, or remove it" if can_part else "remove it"
        for key in apart:
            yield Fault(f"drafter.{key}", f"is for `placement: separate`; {cure}")
        return
    if not method.can_be_separate:
        reads = method.reads_hidden_states
        why = "reads the target's hidden states at every step" if reads else "has no model to place"
        cure = "use colocated" + (f", and remove {', '.join(apart)}" if apart else "")
        yield Fault("drafter.placement", f"is 'separate', but {method.title} {why}; {cure}")
        return
    if drafter.speculative_args:
        yield Fault(
            "drafter.speculative_args",
            "is for colocated drafters; remove it, and give any options of `vllm serve` for the "
            "drafter in drafter.engine_args",
        )
    if "num_gpus" in changed and config.drafter_accelerator.is_cpu:
        yield Fault("drafter.num_gpus", "the drafter runs on the CPU; remove it")
    for key in drafter.engine_args:
        if key.partition(".")[0] in _NOT_OPTIONS:
            yield Fault(f"drafter.engine_args.{key}", "Paceline sets this for a drafter; remove it")
    for key in ("async_scheduling", "worker_cls"):
        if config.target.engine_args.get(key):
            yield Fault(f"target.engine_args.{key}", "a separate drafter rules it out; remove it")


def _without_owned_options(config: Config) -> Config:
    """They are reported already, and vLLM's parser would only report them again."""

    def without(section: _Section, name: str, owned: Mapping[str, str]) -> _Section:
        given = getattr(section, name)
        kept = {key: value for key, value in given.items() if key.partition(".")[0] not in owned}
        return section if kept == given else section.model_copy(update={name: kept})

    if drafter := config.drafter:
        drafter = without(drafter, "engine_args", _NOT_OPTIONS)
        drafter = without(drafter, "speculative_args", OWNED_SPECULATIVE_OPTIONS)
    target = without(config.target, "engine_args", _NOT_OPTIONS)
    return config.model_copy(update={"target": target, "drafter": drafter})
