"""The servers that a comparison measures: how each is started, and what it has."""

import contextlib
import copy
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from drafting.engine.cpu.defaults import cpu_options
from drafting.engine.cpu.environment import cpu_environment, has_bf16, usable_cores
from drafting.engine.drafter.options import drafter_options
from drafting.engine.options import (
    INT8_DRAFTS,
    paceline_options,
    plain_options,
)
from drafting.engine.process import plain_vllm_command
from drafting.engine.rocm import ATTENTION, ROCM_KEY
from serve.bench.ports import free_port
from serve.bench.server import Launch, serving
from serve.config import Config, DrafterConfig
from serve.config.file import App, ConfigFile

_SEPARATE_KEYS = ("placement", "replicas", "accelerator", "num_gpus", "engine_args", "overlap")
# vLLM's default, exactly five tokens, finds far fewer drafts.
_NGRAM_MATCHES: dict[str, Any] = {"prompt_lookup_min": 2, "prompt_lookup_max": 8}
_NOTABLE_OPTIONS = ("quantization", "kv_cache_dtype", "max_num_seqs", "max_num_batched_tokens")


@dataclass(frozen=True)
class Contender:
    name: str
    k: int | None
    has: list[str]
    launch: Callable[[], Launch]
    """Called at each start, since a port that is free now may not be later."""


def describe(
    config: Config,
    options: Mapping[str, Any],
    k: int | None,
    bf16: bool,
    also: Collection[str] = (),
) -> list[str]:
    """What an arm has, from its resolved options. `k` is None for Paceline; `bf16` is the CPU's."""
    dtype, drafter, eager = (
        options.get("dtype", "auto"),
        config.drafter,
        options.get("enforce_eager"),
    )
    has = [
        "the checkpoint's precision" if dtype == "auto" else str(dtype),
        "eager" if eager else "compiled",
    ]
    if drafter and k != 0:
        apart = config.drafter_spec() if k is None else None
        own = drafter_options(apart) if apart else options
        if_asked = {"bfloat16": "int8", "auto": "int8 if the checkpoint is bfloat16"}
        asked = f"additional_config.{INT8_DRAFTS}" in own
        int8 = asked and bf16 and if_asked.get(own.get("dtype", "auto"))
        source = " ".join(filter(None, (drafter.method, Path(drafter.model or "").name)))
        has.append(f"drafter {source} ({int8 or 'not int8'})")
        if apart:
            has.append(f"separate, overlap {'on' if apart.overlap else 'off'}")
        lengths = [k] if k else config.lengths if config.autotune.enabled else [drafter.max_k]
        choice = "/".join(map(str, lengths))
        has.append(f"K tuned among {choice}" if len(lengths) > 1 else f"K fixed at {choice}")
        if k is None and drafter.copy_tokens:
            has.append(f"lookups, history {drafter.lookup.history}")
    else:
        has.append("no drafter")
    if k is None and eager and config.accelerator.is_cpu:
        if not bf16 or dtype not in ("bfloat16", "auto"):
            has.append("16-bit weights, where the checkpoint's are, under float32 arithmetic")
        if drafter and drafter.method == "draft_model":
            has.append("recorded drafter passes")
    if options.get("worker_cls") and ATTENTION in options.get(f"additional_config.{ROCM_KEY}", ()):
        has.append("Paceline's attention backends for AMD")
    named = dict.fromkeys(key for key in (*_NOTABLE_OPTIONS, *also) if key in options)
    return has + [f"{key}={options[key]}" for key in named if key not in ("dtype", "enforce_eager")]


def paceline(
    path: Path, app: App, name: str = "Paceline", config: Config | None = None
) -> Contender:
    """`config` is that of the file at `path`, where it is not the application's."""
    config = config or app.config
    options = paceline_options(spec := config.engine_spec())
    environ = os.environ | dict(app.env_vars)
    if spec.on_cpu:
        options, precision = cpu_options(options, environ, config.cpu_share(0)[1])
        options["dtype"] = precision.dtype  # only to be described

    def launch() -> Launch:
        port = free_port()
        command = [sys.executable, "-P", "-m", "serve.cli", "run", str(path), "--port", str(port)]
        # Ray would end a replica once all arms together hold 95% of the memory.
        env = {"RAY_memory_usage_threshold": "1"}
        return Launch(command, env, f"http://127.0.0.1:{port}{app.route_prefix.rstrip('/')}")

    return Contender(name, None, describe(config, options, None, has_bf16(environ)), launch)


@contextlib.contextmanager
def variants(file: ConfigFile, app: App) -> Iterator[list[Contender]]:
    """For a separate drafter: the config with some keys changed or, for None, removed."""
    changes: list[tuple[str, str, dict[str, Any]]] = [
        ("overlap off", "drafter", {"overlap": False}),
        ("colocated", "drafter", dict.fromkeys(_SEPARATE_KEYS)),
        ("K=0", "autotune", {"enabled": True, "lengths": [0]}),
    ]
    with tempfile.TemporaryDirectory() as folder:
        found = []
        for name, section, keys in changes if app.config.drafter_spec() else []:
            args = app.config.model_dump(exclude_defaults=True)
            args[section] = {
                k: v for k, v in (args.get(section, {}) | keys).items() if v is not None
            }
            document = copy.deepcopy(file.document)
            document["applications"][app.index] |= {"args": args, "deployments": []}
            path = Path(folder, f"{name}.yaml")
            path.write_text(yaml.safe_dump(document), encoding="utf-8")
            found.append(paceline(path, app, name, Config.model_validate(args)))
        yield found


def plain(app: App, k: int, peer_args: Mapping[str, Any], ngram: bool = False) -> Contender:
    """The same target, drafter and options, with the cores and settings of Paceline's target."""
    config = app.config
    if ngram or (config.drafter and config.drafter.method == "lookup"):
        lookup = DrafterConfig(method="ngram", speculative_args=_NGRAM_MATCHES)
        config = config.model_copy(update={"drafter": lookup})
    spec, env = config.engine_spec(), dict(app.env_vars)
    # Defaults that yield to the user's options yield to the peer's own too.
    own = replace(spec, engine_args={**spec.engine_args, **peer_args})
    options = {**plain_options(own, k), **peer_args}
    options = {key: value for key, value in options.items() if value is not None}
    if spec.on_cpu:
        environ = os.environ | env
        slot, slots = app.config.cpu_share(0)
        options, _ = cpu_options(options, environ, slots)
        env |= cpu_environment(options, environ, usable_cores(), spec.devices, slot, slots)

    def launch() -> Launch:
        port = free_port()
        command = plain_vllm_command(options | {"host": "127.0.0.1", "port": port})
        return Launch(command, env, f"http://127.0.0.1:{port}")

    has = describe(config, options, k, has_bf16(os.environ | env), also=peer_args)
    name = f"vLLM{' n-gram' * ngram} K={k}" if k else "vLLM, no speculation"
    return Contender(name, k, has, launch)


@contextlib.contextmanager
def plain_vllm(app: App, k: int) -> Iterator[str]:
    """Run plain vLLM for the length of the block, and yield its URL."""
    with serving(plain(app, k, {}).launch()) as server:
        yield server.url
