"""A separate drafter's process: vLLM as a `Generator`, behind the drafting service.

Each branch is a vLLM request. The prefix cache keeps a sequence's KV cache from round to round and
shares it among branches, so starting one computes only the last, partly filled block.
"""

import json
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

from drafting.engine.arguments import Arguments
from drafting.engine.cpu.preload import INSPECT_MODELS_HERE
from drafting.remote.lookahead import Guesses, Lookahead
from drafting.remote.service import Service

_GUESSES = 3


class VllmGenerator:
    def __init__(self, options: Mapping[str, Any], overlap: bool) -> None:
        self._engine = LLMEngine.from_engine_args(
            EngineArgs.from_cli_args(Arguments().parse(options))
        )
        self._guesses = _GUESSES if overlap else 0  # beside the drafted token
        self.max_length: int = self._engine.model_config.max_model_len
        self.vocab_size: int = self._engine.model_config.get_vocab_size()

    def start(self, job: int, prompt: list[int]) -> None:
        params = SamplingParams(
            temperature=0,
            max_tokens=self.max_length - len(prompt),
            ignore_eos=True,
            detokenize=False,
            logprobs=self._guesses,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(str(job), {"type": "token", "prompt_token_ids": prompt}, params)

    def stop(self, job: int) -> None:
        self._engine.abort_request([str(job)])

    def step(self) -> Iterator[tuple[int, Guesses]]:
        for result in self._engine.step():
            output = result.outputs[0]
            for index, token in enumerate(output.token_ids):
                seen = output.logprobs[index] if output.logprobs else {}
                chances = {guess: math.exp(entry.logprob) for guess, entry in seen.items()}
                yield int(result.request_id), [(token, chances.pop(token, 1.0)), *chances.items()]

    def warm_up(self) -> None:
        for batch in (1, 3):
            for job in range(batch):
                self.start(job, [job] * 4)
            for _ in range(3):
                list(self.step())
            for job in range(batch):
                self.stop(job)


def run_drafter(job: Mapping[str, Any]) -> None:
    """The other end of `process.DrafterProcess`."""
    secret = sys.stdin.readline().strip()

    def exit_with_parent() -> None:
        sys.stdin.read()
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with open(job["reports"], "w", buffering=1) as reports:
        try:
            if current_platform.is_cpu():
                INSPECT_MODELS_HERE.apply()
            generator = VllmGenerator(job["options"], job["overlap"])
            generator.warm_up()
            family = socket.AF_INET6 if ":" in job["host"] else socket.AF_INET
            listener = socket.create_server((job["host"], 0), family=family)
        except Exception as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=reports)
            raise
        print(json.dumps({"port": listener.getsockname()[1]}), file=reports)
        lookahead = Lookahead(generator, job["overlap"], job["max_branches"])
        service = Service(listener, secret, lookahead)
        service.serve_forever(lambda load: print(load.model_dump_json(), file=reports))
