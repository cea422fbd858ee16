"""The V2 runner keeps each request's parameters in tables of fixed size. vLLM checks them only in
the worker, where a request that does not fit ends the engine."""

from typing import Any

from vllm import envs
from vllm.exceptions import VLLMValidationError

from drafting.engine.patches.apply import override
from drafting.engine.versions import uses_v2_runner


def refuse_what_does_not_fit(input_processor: Any) -> None:
    """In the process that takes requests."""
    if not uses_v2_runner(input_processor.vllm_config):
        return
    admit = input_processor.assign_request_id  # by then it has the stop tokens and bad words

    def check_and_admit(request: Any) -> None:
        if request.sampling_params:
            _check(request.sampling_params)
        admit(request)

    override(input_processor, "assign_request_id", lambda _: check_and_admit)


def _check(params: Any) -> None:
    from vllm.v1.worker.gpu.sample import logit_bias as tables

    stops = params.all_stop_token_ids if params.min_tokens else ()
    bad_tokens = sum(map(len, params.bad_words_token_ids or ()))
    sizes = (
        ("logit_bias", len(params.logit_bias or ()), tables.MAX_NUM_LOGIT_BIAS_TOKENS),
        (
            "allowed_token_ids",
            len(params.allowed_token_ids or ()),
            tables.MAX_NUM_ALLOWED_TOKEN_IDS,
        ),
        ("stop_token_ids, beside min_tokens,", len(stops), tables.MAX_NUM_STOP_TOKEN_IDS),
        ("bad_words", bad_tokens, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS),
    )
    for name, tokens, most in sizes:
        if tokens > most:
            raise VLLMValidationError(f"{name} has {tokens} tokens; send at most {most}")
    for name, bits in (("seed", 64), ("min_tokens", 31), ("thinking_token_budget", 31)):
        if not -(2 ** (bits - 1)) <= (getattr(params, name) or 0) < 2 ** (bits - 1):
            raise VLLMValidationError(f"{name} is too large; keep it within 2^{bits - 1}")
