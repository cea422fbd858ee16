"""From one server's options to the `args` of an application."""

import os
import re
from collections.abc import Iterator
from typing import Any

from drafting.engine.support import flags
from drafting.engine.support.command_line import Reading, refuse_quoted_variable
from drafting.errors import Fault, PacelineError, raise_errors
from serve.config.from_vllm.drafter import checkpoint_of, take_drafter
from serve.config.from_vllm.launch import EXAMPLE
from serve.config.from_vllm.servers import Server
from serve.config.validation import read_args

UNKNOWN = "unknown"
"""Stands for a shell variable in an option that is left out."""
REFUSED = "`paceline check` refuses this here: "
_GPUS_A_NODE = 8
_PLACEHOLDER = re.compile(r"\.{3}|…|[<\[{].*[>\]}]")


def application_args(
    server: Server, reading: Reading, faults: list[Fault], accelerator: str | None, notes: list[str]
) -> dict[str, Any]:
    options = {key: v for key, v in reading.options.items() if key not in flags.HTTP_OPTIONS}
    notes += reading.notes
    if not isinstance(options.get("model"), str) or not options["model"]:
        raise PacelineError(f"no model comes right after `vllm serve`; {EXAMPLE}")
    refuse_quoted_variable(options["model"])
    if _PLACEHOLDER.fullmatch(options["model"]):
        raise PacelineError(f"{options['model']} is a placeholder; write the model's name or path")
    if options.pop("headless", False):
        raise PacelineError("--headless starts no server; give the command of the first node")
    for key in [key for key in flags.SECRET_OPTIONS if key in options]:
        del options[key]
        notes.append(f"{key} is left out, since Ray logs configs; set {flags.SECRET_OPTIONS[key]}")

    drafter = take_drafter(options, notes)
    if "rope_scaling" in reading.as_given:
        _keep_rope_theta(options, notes)
    on_cpu = reading.as_given.get("device") == "cpu" or any(
        name.startswith(flags.CPU_VARIABLES) for name in server.env
    )
    target = {
        "model": options.pop("model"),
        "accelerator": accelerator or server.accelerator or ("cpu" if on_cpu else "MI355X"),
        **_take_layout(options, server.on_ray, notes),
        **({"replicas": server.replicas} if server.replicas else {}),
        "engine_args": options,
    }
    args = {"target": target, **({"drafter": drafter} if drafter else {})}
    raise_errors(read_args(args)[1])
    notes += _missing_files(args)
    # These may hold only here, as for a parser or an option of the other release.
    kept = (fault for fault in faults if fault.level == "error" and _has(args, fault.key))
    notes += (f"{REFUSED}{fault}" for fault in kept)
    return args


def _take_layout(options: dict[str, Any], on_ray: bool, notes: list[str]) -> dict[str, Any]:
    """The sizes that are Paceline's own keys. What Ray does in vLLM's place is removed."""
    layout = {"tensor_parallel_size": options.pop("tensor_parallel_size", 1)}
    ranks, stages, copies, nodes = (
        size if type(size) is int else 1
        for size in (
            layout["tensor_parallel_size"],
            *map(options.get, ("pipeline_parallel_size", "data_parallel_size", "nnodes")),
        )
    )
    nodes += options.get("nnodes") == UNKNOWN  # nobody passes a variable that is always 1
    on_ray |= options.get("distributed_executor_backend") == "ray"
    spans_nodes = stages > 1 and (on_ray or nodes > 1 or ranks * stages > _GPUS_A_NODE)
    if spans_nodes:
        layout["pipeline_parallel_size"] = options.pop("pipeline_parallel_size")
        if copies == 1:
            options.pop("data_parallel_size", None)
    elif nodes > 1 or ranks * copies > _GPUS_A_NODE:
        notes.append(
            f"a replica takes {ranks * copies} GPUs on one node; to span nodes, use "
            "target.pipeline_parallel_size or target.replicas"
        )
    if (on_ray or spans_nodes) and options.pop("distributed_executor_backend", None):
        notes.append("distributed_executor_backend is left out, since Paceline chooses it")
    for key in [key for key in options if key in flags.RAYS_OPTIONS]:
        del options[key]
        notes.append(f"{key} is left out, since {flags.RAYS_OPTIONS[key]}")
    return layout


def _keep_rope_theta(options: dict[str, Any], notes: list[str]) -> None:
    """`--rope-scaling` left the model's base alone, and `rope_parameters` replaces it."""
    rope = options["hf_overrides"]["rope_parameters"]
    if not isinstance(rope, dict) or "rope_theta" in rope:
        return
    checkpoint = checkpoint_of(options["model"], options.get("revision"))
    own = checkpoint and (checkpoint.get("rope_parameters") or {}).get("rope_theta")
    if checkpoint and (theta := own or checkpoint.get("rope_theta")):
        rope["rope_theta"] = theta
    else:
        notes.append("add the rope_theta of the model's config to hf_overrides.rope_parameters")


def _missing_files(args: dict[str, Any]) -> Iterator[str]:
    models = (str(section.get("model")) for section in args.values())
    paths = [model for model in models if model.startswith(("/", "./", "../"))]
    template = str(args["target"]["engine_args"].get("chat_template"))
    if "/" in template and "{" not in template:
        paths.append(template)
    for path in paths:
        if not os.path.exists(path):
            yield f"{path} is not on this machine; it must be where the config is checked and run"


def _has(args: Any, key: str) -> bool:
    for part in key.split(".")[:3]:
        if part and part not in args:
            return False
        args = args.get(part, args)
    return True
