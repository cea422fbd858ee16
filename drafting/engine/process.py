"""Runs vLLM in a process of its own, so that the caller never loads it."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from drafting.environment import PARSER_PLATFORM, QUIET_ENVIRONMENT
from drafting.errors import Fault, PacelineError


class VllmProcessError(PacelineError):
    """vLLM gave no answer. The message is the cause."""


def plain_vllm_command(options: Mapping[str, Any]) -> list[str]:
    """vLLM's own server, with nothing of Paceline's in it but what the options name."""
    return [sys.executable, "-P", "-m", "drafting.engine", "serve", json.dumps(options)]


def ask_vllm(module: str, question: Any) -> Any:
    """Run a module that reads a JSON question from stdin and prints its answer as the last line."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", module],
        input=json.dumps(question),
        env=os.environ | QUIET_ENVIRONMENT | PARSER_PLATFORM,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        raise VllmProcessError(lines[-1] if lines else f"exit status {done.returncode}")
    try:
        return json.loads(done.stdout.strip().rpartition("\n")[2])
    except ValueError:
        raise VllmProcessError(f"{module} ended without an answer") from None


def option_faults(options: Mapping[str, Any]) -> list[Fault]:
    """What vLLM's argument parser refuses."""
    try:
        return [Fault(**fault) for fault in ask_vllm("drafting.engine.review", options)]
    except VllmProcessError as error:
        return [Fault("target.engine_args", f"vLLM's parser does not run here: {error}", "skipped")]
