"""A separate drafter's process: vLLM, behind the drafting service."""

import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from typing import Any

from vllm import EngineArgs, LLMEngine
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor import Executor

from drafting.checks.checkpoint import UnreachableError, read_checkpoint
from drafting.engine.arguments import Arguments
from drafting.engine.cpu.preload import INSPECT_MODELS_HERE
from drafting.engine.drafter import memory
from drafting.engine.drafter.generator import VllmGenerator
from drafting.errors import PacelineError, raise_errors
from drafting.remote.lookahead import Lookahead
from drafting.remote.service import Service
from drafting.spec import DrafterSpec

_NO_ROOM = "To serve at least one request"  # as vLLM's error begins


def start_engine(spec: DrafterSpec, options: Mapping[str, Any]) -> Any:
    """Its scheduler is in this process."""
    if current_platform.is_cpu():
        INSPECT_MODELS_HERE.apply()
    size = _cache_bytes(spec) if memory.needs_a_size(spec) else 0
    sized = {**options, "kv_cache_memory_bytes": size} if size else options
    arguments = EngineArgs.from_cli_args(Arguments().parse(sized))
    config = arguments.create_engine_config(UsageContext.ENGINE_CONTEXT)
    if arguments.disable_hybrid_kv_cache_manager is None and not config.model_config.is_hybrid:
        # Layers with a sliding window then keep their old blocks, which a rewind may need.
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
    try:
        return LLMEngine(config, Executor.get_class(config), log_stats=False)
    except ValueError as error:
        if size and str(error).startswith(_NO_ROOM):
            raise_errors([memory.context_fault(spec, size)])
        raise


def _cache_bytes(spec: DrafterSpec) -> int:
    revision, total = spec.engine_args.get("revision"), current_platform.get_device_total_memory()
    try:
        model = read_checkpoint(spec.model, revision and str(revision))
    except (PacelineError, UnreachableError):  # vLLM may yet find it, or else says why not
        model = None
    raise_errors(memory.share_faults(spec, model, total))
    return memory.cache_bytes(spec, model, total)


def run_drafter(job: Mapping[str, Any]) -> None:
    """The other end of `process.DrafterProcess`."""
    secret, spec = sys.stdin.readline().strip(), DrafterSpec(**job["spec"])

    def exit_with_parent() -> None:
        sys.stdin.read()
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with open(job["reports"], "w", buffering=1) as reports:
        try:
            generator = VllmGenerator(start_engine(spec, job["options"]), spec.overlap)
            generator.warm_up()
            family = socket.AF_INET6 if ":" in job["host"] else socket.AF_INET
            listener = socket.create_server((job["host"], 0), family=family)
        except PacelineError as error:
            print(json.dumps({"error": str(error)}), file=reports)
            return
        except Exception as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=reports)
            raise
        print(json.dumps({"port": listener.getsockname()[1]}), file=reports)
        lookahead = Lookahead(generator, spec.overlap, job["max_branches"])
        service = Service(listener, secret, lookahead)
        service.serve_forever(lambda load: print(load.model_dump_json(), file=reports))
