"""A record's fields, under the names that the field's usual files give them."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

_BLANK: tuple[Any, ...] = (None, "", [], {})

PROMPTS = (
    *("prompt", "messages", "turns", "conversations", "conversation", "question", "instruction"),
    *("problem", "query", "input", "inputs", "text_input", "text"),
)
BODIES = (
    "body",
    "request",
    "request_body",
    "payload",
    "payloads",
    "params",
    "proxy_server_request",
)
ROUTE = ("url", "path", "endpoint", "route")
SYSTEM = ("system", "system_prompt")
SESSION = ("session_id", "x_session_id", "session", "conversation_id", "thread_id")
ARRIVAL = (
    *("timestamp", "timestamp_ms", "arrival_time", "arrival_time_ms", "arrived_at", "arrival"),
    *("ts", "time_ms", "request_created_at"),
)
DATE = ("start_time", "created_at", "created", "time")
"""An arrival in a log, but something else in a data set."""
# Those of Mooncake, Azure, BurstGPT, Vidur, OpenAI's `usage`, and vLLM's benchmarks.
PROMPT_LENGTH = (
    *("input_length", "context_tokens", "request_tokens", "num_prefill_tokens", "prompt_tokens"),
    *("input_tokens", "input_len", "prompt_len", "prompt_length", "prompt_tokens_count"),
)
OUTPUT_LENGTH = (
    *("output_length", "generated_tokens", "response_tokens", "num_decode_tokens"),
    *("completion_tokens", "output_tokens", "output_len", "output_tokens_count"),
)

TEXT_OPTIONS = (
    *("model", "user", "cache_salt", "prompt_cache_key", "reasoning_effort", "suffix"),
    *("chat_template", "truncation_side", "instructions"),
)
WRAPPINGS = ("extra_body", "model_parameters")
"""OpenAI's client and LiteLLM keep further options under these."""
STRUCTURED_OPTIONS = ("tools", "documents", "thinking", "prediction", "speculation")
OPTIONS = (
    *STRUCTURED_OPTIONS,
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "n", "seed"),
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty"),
    *("repetition_penalty", "length_penalty", "repetition_detection", "use_beam_search"),
    *("stop", "stop_sequences", "stop_token_ids", "include_stop_str_in_output", "ignore_eos"),
    *("logit_bias", "allowed_token_ids", "bad_words", "response_format", "structured_outputs"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "echo"),
    *("tool_choice", "parallel_tool_calls", "priority", "watermarking"),
    *("thinking_token_budget", "include_reasoning", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("skip_special_tokens", "spaces_between_special_tokens", "truncate_prompt_tokens"),
    *("media_io_kwargs", "mm_processor_kwargs", "return_token_ids", "return_tokens_as_token_ids"),
    *("vllm_xargs", "stream", "stream_options", *WRAPPINGS),
)
"""With the above, what goes into a body from a record that holds other things too."""


@lru_cache(maxsize=4096)
def fold(key: str) -> str:
    """`ContextTokens`, `Context tokens` and `context_tokens` are one name."""
    return re.sub(r"[\W_]", "", key.lower())


def decoded(value: Any) -> Any:
    """A table's cell, or a log's string, may hold JSON."""
    if isinstance(value, str):
        text = value.lower() if value in ("TRUE", "FALSE", "True", "False") else value
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return value


class Fields:
    """Remembers which were never taken."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.names = list(record)
        self._blank = {fold(key) for key, value in record.items() if value in _BLANK}
        self._left = {fold(k): (k, v) for k, v in record.items() if v not in _BLANK}

    def find(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if fold(name) in self._left), None)

    def has_blank(self, names: Iterable[str]) -> bool:
        return any(fold(name) in self._blank for name in names)

    def peek(self, *names: str) -> Any:
        return self._left[fold(name)][1] if (name := self.find(names)) else None

    def take(self, *names: str) -> Any:
        return self._left.pop(fold(name))[1] if (name := self.find(names)) else None

    def take_item(self, name: str) -> tuple[str, Any]:
        """With its key as that was written."""
        return self._left.pop(fold(name))

    def left(self) -> dict[str, Any]:
        """As they were written."""
        return dict(self._left.values())
