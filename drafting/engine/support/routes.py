"""Which of vLLM's routes a client may reach."""

# By a path's first part. vLLM's other routes pause, resize, profile or reload the engine.
_OPEN = frozenset(
    (
        *("v1", "v2", "cohere", "inference", "invocations", "tokenize", "detokenize"),
        *("tokenizer_info", "classify", "pooling", "score", "rerank", "generative_scoring"),
        *("health", "ping", "version", "load", "metrics"),
        *("docs", "redoc", "openapi.json", "static"),
    )
)
_CLOSED = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/v1/fault_tolerance")


def is_for_clients(path: str) -> bool:
    return not path.startswith(_CLOSED) and path[1:].partition("/")[0] in _OPEN
