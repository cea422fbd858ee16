"""Runs vLLM in a process of its own, so that the caller never loads it."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from drafting.environment import CACHED_FILES_ONLY, PARSER_PLATFORM, QUIET_ENVIRONMENT
from drafting.errors import Fault, PacelineError


class VllmProcessError(PacelineError):
    """vLLM gave no answer. The message is the cause."""


@dataclass(frozen=True)
class Question:
    """Whether vLLM would take one engine."""

    options: Mapping[str, Any]
    folders: Mapping[str, str] = field(default_factory=dict)
    """Where each model's config is, by its name. Without the target's, only the parser is asked."""
    env_vars: Mapping[str, str] = field(default_factory=dict)
    on_gpu: bool = True
    has_own_packages: bool = False
    """Replicas get packages that this machine lacks, which may add architectures to vLLM."""


@dataclass(frozen=True)
class Answer:
    faults: list[Fault]
    context: int | None = None
    """The target's `max_model_len`."""


def plain_vllm_command(options: Mapping[str, Any]) -> list[str]:
    """vLLM's own server, with nothing of Paceline's in it but what the options name."""
    return [sys.executable, "-P", "-m", "drafting.engine", "serve", json.dumps(options)]


def ask_vllm(module: str, question: Any, environ: Mapping[str, str] | None = None) -> Any:
    """Run a module that reads a JSON question from stdin and prints its answer as the last line."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", module],
        input=json.dumps(question),
        env=os.environ | QUIET_ENVIRONMENT | PARSER_PLATFORM | dict(environ or {}),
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


def review(questions: Sequence[Question]) -> list[Answer]:
    """All in one process, since loading vLLM takes a quarter of a minute."""
    asked = [asdict(question) for question in questions]
    try:
        answers = ask_vllm("drafting.engine.review", asked, CACHED_FILES_ONLY) if asked else []
    except VllmProcessError as error:
        fault = Fault("target.engine_args", f"vLLM's parser does not run here: {error}", "skipped")
        return [Answer([fault]) for _ in questions]
    return [Answer([Fault(**f) for f in found["faults"]], found["context"]) for found in answers]


def option_faults(options: Mapping[str, Any]) -> list[Fault]:
    """What vLLM's argument parser refuses."""
    return review([Question(options)])[0].faults
