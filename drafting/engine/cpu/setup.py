"""All that an engine on a CPU is given beyond its config."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from drafting.engine.cpu.defaults import cpu_options
from drafting.engine.cpu.environment import cpu_environment, usable_cores
from drafting.errors import NOTE_PREFIX


class CpuShare(NamedTuple):
    """Which of how many equal shares of a machine's cores and memory."""

    slot: int = 0
    slots: int = 1


def set_up_cpu(
    options: Mapping[str, Any], environ: Mapping[str, str], devices: int, share: CpuShare
) -> tuple[dict[str, Any], dict[str, str]]:
    """The completed options, and the variables to add. The precision is noted for the user."""
    chosen, precision = cpu_options(options, environ, share.slots)
    print(f"{NOTE_PREFIX}{options['model']} runs in {precision}.", flush=True)
    return chosen, cpu_environment(chosen, environ, usable_cores(), devices, *share)
