"""Everything that can be checked about an application before it starts."""

from dataclasses import replace

from drafting.checks.models import Hardware, model_faults, setting_faults
from drafting.engine.cpu.defaults import wants_compiling
from drafting.engine.cpu.environment import can_compile
from drafting.engine.drafter.options import drafter_options
from drafting.engine.graphs.census import Census, take_census
from drafting.engine.options import paceline_options
from drafting.engine.process import option_faults
from drafting.engine.versions import installed_vllm, version_faults
from drafting.errors import Fault
from serve.config import Config


def drafting_faults(config: Config, offline: bool) -> list[Fault]:
    """Whether the target, the drafter and the hardware suit each other."""
    spec, accelerator = config.engine_spec(), config.accelerator
    memory_gib = accelerator.memory_gib, config.drafter_accelerator.memory_gib
    hardware = Hardware(accelerator.name, accelerator.is_amd, *memory_gib)
    return [
        *setting_faults(spec, hardware),
        *model_faults(spec, hardware, offline, config.drafter_spec()),
    ]


def graph_census(config: Config) -> Census | None:
    return take_census(config.engine_spec())


def engine_faults(config: Config) -> list[Fault]:
    """Whether what is installed here can run this config."""
    faults = version_faults(installed_vllm())
    options = config.engine_spec().engine_args
    if config.accelerator.is_cpu and wants_compiling(options) and not can_compile():
        cure = "compiling needs g++ and Python's headers; install them, or set enforce_eager: true"
        faults.append(Fault("target.engine_args", cure, "warning"))
    return faults


def parser_faults(config: Config) -> list[Fault]:
    """What vLLM's parser refuses. This loads vLLM, which takes a quarter of a minute."""
    if any(fault.level == "error" for fault in version_faults(installed_vllm())):
        return []
    faults = option_faults(paceline_options(config.engine_spec()))
    if (drafter := config.drafter_spec()) and drafter.engine_args:
        found = option_faults(drafter_options(drafter))
        faults += (replace(f, key=f.key.replace("target.", "drafter.", 1)) for f in found)
    return faults
