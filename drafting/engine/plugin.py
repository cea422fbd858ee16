"""What every process of an engine needs before it reads its config.

vLLM finds this through an entry point, and so also calls it where Paceline does not run the engine.
It changes nothing there.
"""

from drafting.engine.options import OUTSIDE_METHOD
from drafting.engine.versions import installed_vllm, release, version_faults
from drafting.errors import Fault

_registered = False


def register() -> None:
    global _registered
    if any(fault.level == "error" for fault in version_faults(installed_vllm())):
        return
    if release().takes_custom_methods:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method(
            OUTSIDE_METHOD, "drafting.engine.workers.outside_config.OutsideConfig"
        )
    _registered = True


def plugin_faults() -> list[Fault]:
    """Call once vLLM has loaded its plugins."""
    if _registered or not release().takes_custom_methods:
        return []
    cure = "add paceline to VLLM_PLUGINS if that is set, or else install Paceline again"
    return [Fault("", f"vLLM has not loaded Paceline's plugin; {cure}")]
