"""Runs vLLM in a process of its own, so that the caller never loads it."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from drafting.environment import PARSER_PLATFORM, QUIET_ENVIRONMENT
from drafting.errors import Fault


def plain_vllm_command(options: Mapping[str, Any]) -> list[str]:
    """vLLM's own server, with nothing of Paceline's in it but what the options name."""
    return [sys.executable, "-P", "-m", "drafting.engine", "serve", json.dumps(options)]


def option_faults(options: Mapping[str, Any]) -> list[Fault]:
    """What vLLM's argument parser refuses."""
    command = [sys.executable, "-P", "-m", "drafting.engine", "check", json.dumps(options)]
    environ = os.environ | QUIET_ENVIRONMENT | PARSER_PLATFORM
    done = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        return [Fault("target.engine_args", f"vLLM's parser does not run here: {cause}", "skipped")]
    return [Fault(**fault) for fault in json.loads(done.stdout.splitlines()[-1])]
