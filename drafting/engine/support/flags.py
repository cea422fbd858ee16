"""What the flags of `vllm serve` mean."""

from typing import Any

from drafting.errors import PacelineError

SHORT_FLAGS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "asc": "api_server_count",
    "q": "quantization",
    "o": "optimization_level",
    "cc": "compilation_config",
    "sc": "speculative_config",
    "ac": "attention_config",
}
HTTP_OPTIONS = ("host", "port", "root_path", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
SECRET_OPTIONS = {"api_key": "VLLM_API_KEY", "hf_token": "HF_TOKEN"}
CPU_VARIABLES = "VLLM_CPU_"
"""What their names start with."""


def starts_the_server(before: str, word: str) -> bool:
    """Whether the server's arguments follow these two words of a command."""
    return (word == "serve" and before.endswith("vllm")) or word.startswith("vllm.entrypoints.")


def take_drafter(options: dict[str, Any], notes: list[str]) -> dict[str, Any] | None:
    """Remove the options of speculation, and return them as a config's `drafter`."""
    given = options.pop("speculative_config", {})
    if not isinstance(given, dict):
        raise PacelineError("--from-vllm: --speculative-config is not a JSON object; check it")
    short = {
        "spec_method": "method",
        "spec_model": "model",
        "spec_tokens": "num_speculative_tokens",
    }
    given |= {name: options.pop(key) for key, name in short.items() if key in options}
    if not given:
        return None
    if given.pop("num_speculative_tokens_per_batch_size", None):
        notes.append("num_speculative_tokens_per_batch_size is left out, since the tuner sets K")
    model, method = given.pop("model", None), given.pop("method", None)
    # Without a method, vLLM goes by the model's name.
    marks = {m: m for m in ("eagle3", "dflash", "dspark", "ngram")} | {"assistant": "mtp"}
    guess = next((m for mark, m in marks.items() if mark in str(model).lower()), "draft_model")
    drafter = {"method": "mtp" if str(method).endswith("_mtp") else method or guess}
    if method == "dspark":  # without a model, vLLM takes the drafter from the target's checkpoint
        model = model or options["model"]
    if model and drafter["method"] != "ngram":
        drafter["model"] = model
    if "num_speculative_tokens" in given:
        drafter["num_speculative_tokens"] = given.pop("num_speculative_tokens")
    return drafter | ({"speculative_args": given} if given else {})
