"""What Paceline picks on a CPU, for checkpoints of the default config's shape."""

import json
import struct

import pytest

from drafting.engine.cpu import defaults as cpu_defaults
from drafting.engine.cpu import environment as cpu
from drafting.engine.cpu.defaults import cpu_options

GIB = 1 << 30
SKYLAKE = {"avx2", "avx512f"}
ZEN_5 = SKYLAKE | {"avx512_bf16"}
SMOL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "max_position_embeddings": 8192,
}
SHORT, STRETCHED = {"max_position_embeddings": 4096}, {"rope_scaling": {"factor": 4.0}}


@pytest.fixture
def pick(tmp_path, monkeypatch):
    def checkpoint(name, config):
        """Only the header of 1.7 billion weights."""
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(SMOL | config))
        header = json.dumps({"all": {"dtype": "BF16", "shape": [1_711_000_000]}}).encode()
        (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
        return str(folder)

    def pick(has=SKYLAKE, gib=24, free=24, environ=(), slots=1, config=(), drafter=None, **written):
        monkeypatch.setattr(cpu, "instructions", lambda: has)
        monkeypatch.setattr(cpu_defaults, "memory_bytes", lambda: (free * GIB, gib * GIB))
        options = {"model": checkpoint("target", dict(config)), "max_model_len": 4096} | written
        if drafter is not None:
            options["speculative_config"] = {"model": checkpoint("drafter", drafter)}
        chosen, precision = cpu_options(options, dict(environ), slots)
        left_to_vllm = precision.dtype != "float32" and "dtype" not in written
        assert chosen["dtype"] == ("auto" if left_to_vllm else precision.dtype)
        assert chosen.items() >= options.items()
        return chosen, precision

    return pick


@pytest.mark.parametrize(
    ("case", "dtype", "reason"),
    [
        ({}, "float32", "no BF16"),
        ({"has": {"avx2"}, "gib": 16, "free": 9}, "float32", "fits"),
        ({"has": ZEN_5}, "bfloat16", "has BF16"),
        ({"has": ZEN_5, "config": {"torch_dtype": "float16"}}, "float16", "has BF16"),
        ({"has": ZEN_5, "environ": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}}, "float32", "no BF16"),
        ({"has": ZEN_5, "environ": {"DNNL_MAX_CPU_ISA": "avx2"}}, "float32", "no BF16"),
        ({"has": ZEN_5, "environ": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}}, "bfloat16", "has"),
        ({"free": 6}, "bfloat16", "free memory is 6.0 GiB"),
        ({"slots": 4}, "bfloat16", "free memory is 6.0 GiB"),
        ({"free": 12, "drafter": {}, "max_model_len": 2048}, "bfloat16", "needs 14.2"),
        ({"free": 9, "enforce_eager": False}, "bfloat16", "free memory"),
        ({"max_model_len": "8K"}, "bfloat16", "KV cache"),
        ({"max_model_len": "8K", "kv_cache_memory_bytes": "4G"}, "float32", "fits"),
        ({"max_model_len": "8K", "environ": {"VLLM_CPU_KVCACHE_SPACE": "4"}}, "float32", "fits"),
        ({"kv_cache_memory_bytes": GIB}, "bfloat16", "needs 1.5"),
        ({"max_model_len": "auto"}, "bfloat16", "KV cache"),
        ({"max_model_len": -1, "config": SHORT}, "float32", "fits"),
        ({"max_model_len": -1, "config": SHORT | STRETCHED}, "bfloat16", "KV cache"),
        ({"gpu_memory_utilization": 0.35}, "bfloat16", "KV cache"),
        ({"gpu_memory_utilization": 0.5}, "float32", "fits"),
        ({"dtype": "bfloat16"}, "bfloat16", "the config"),
        ({"dtype": "auto"}, "auto", "the config"),
        ({"has": ZEN_5, "dtype": "float32"}, "float32", "the config"),
    ],
)
def test_precision(pick, case, dtype, reason):
    _, precision = pick(**case)
    assert precision.dtype == dtype
    assert reason in precision.reason


@pytest.mark.parametrize(
    "case",
    [
        {"config": {"model_type": "nemotron_h"}},
        {"config": {"quantization_config": {"quant_method": "awq"}}},
        {"config": {"num_experts": 8}},
        {"config": {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}},
        {"config": {"architectures": ["LlamaModel"]}},
        {"drafter": {"quantization_config": {"quant_method": "awq"}}},
        {"quantization": "fp8"},
        {"model": "s3://bucket/model"},
    ],
)
def test_other_kinds_of_model_keep_vllms_defaults(pick, case):
    chosen, _ = pick(**case)
    assert chosen["dtype"] == "auto"
    assert not {"block_size", "max_num_batched_tokens"} & chosen.keys()


def test_a_step_is_short_but_holds_every_request(pick):
    assert pick()[0]["max_num_batched_tokens"] == 512
    assert pick(max_num_seqs=1024)[0]["max_num_batched_tokens"] == 4096
    assert "max_num_batched_tokens" not in pick(enable_chunked_prefill=False)[0]
    assert "max_num_batched_tokens" not in pick(no_enable_chunked_prefill=True)[0]


def test_nothing_is_compiled_unless_the_config_asks(pick, monkeypatch):
    asks = {"compilation_config.mode": 3}
    monkeypatch.setattr(cpu, "can_compile", lambda: True)
    assert pick()[0]["enforce_eager"] is True
    assert pick(enforce_eager=False)[0]["enforce_eager"] is False
    assert pick(no_enforce_eager=True)[0]["enforce_eager"] is False
    assert pick(**asks)[0]["enforce_eager"] is False


def test_without_a_compiler_the_engine_runs_eagerly(pick, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert pick(**{"compilation_config.mode": 3})[0]["enforce_eager"] is True
