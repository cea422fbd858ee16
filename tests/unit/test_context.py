"""What `paceline check` says of a context that the drafter or the KV cache cannot hold."""

import json
import struct

import pytest

from drafting.engine import versions
from tests.unit.test_checks import edit, faults, on_gpu, shelf  # noqa: F401

SHORT = {"max_position_embeddings": 1024}


def yarn(factor):
    rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 256}
    return {"rope_parameters": rope}


@pytest.mark.parametrize(
    ("vllm", "folder", "changes", "level", "told"),
    [
        ("0.32.0", "eagle3", SHORT, "warning", "accepted poorly"),
        ("0.32.0", "eagle3", yarn(4), "error", "stop the engine"),
        ("0.32.0", "dflash", SHORT, "error", "to 1024, or use vLLM 0.35"),
        ("0.35.0", "dflash", SHORT, "warning", "accepted poorly"),
        ("0.35.0", "dspark", SHORT, "warning", "accepted poorly"),
        ("0.35.0", "dflash", yarn(4), "error", "serves only 1024"),
        ("0.35.0", "small", SHORT, "error", "serves only 1024"),
        ("0.32.0", "dflash", SHORT | yarn(8), None, None),
        ("0.35.0", "dflash", SHORT | yarn(8), None, None),
    ],
)
def test_a_drafter_with_few_positions(shelf, monkeypatch, vllm, folder, changes, level, told):  # noqa: F811
    monkeypatch.setattr(versions, "installed_vllm", lambda: vllm)
    edit(shelf / folder, **changes)
    pair = folder.replace("small", "draft_model")
    args = on_gpu(shelf, pair, max_model_len=2048)
    found = [(name, fault) for name in ("error", "warning") for fault in faults(args, name)]
    assert [(name, told in fault) for name, fault in found] == [(level, True)] * bool(level)
    if "serves only" in str(told):  # which is no error unless more was asked for
        unset = on_gpu(shelf, pair, max_model_len=None)
        assert faults(unset) == []
        assert told in faults(unset, "warning")[0]


@pytest.mark.parametrize(
    ("changes", "engine_args", "warned"),
    [
        ({}, {}, True),
        ({"sliding_window": 4096, "use_sliding_window": False}, {}, True),
        ({}, {"max_model_len": "256K"}, False),
        ({}, {"max_model_len": "auto"}, False),
        ({}, {"kv_cache_dtype": "fp8"}, False),
        ({"sliding_window": 4096}, {}, False),
        ({"layer_types": ["linear_attention", "full_attention"] * 32}, {}, False),
        ({"mamba_d_state": 16}, {}, False),
    ],
)
def test_a_context_that_the_cache_cannot_hold(shelf, changes, engine_args, warned):  # noqa: F811
    header = json.dumps({"w": {"dtype": "BF16", "shape": [45, 1 << 30]}}).encode()
    (shelf / "target" / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    edit(
        shelf / "target", num_hidden_layers=64, max_position_embeddings=1 << 19, **heads, **changes
    )
    unset = dict.fromkeys(("max_model_len", "kv_cache_memory_bytes"))
    found = faults(on_gpu(shelf, "lookup", **unset | engine_args), "warning")
    assert ["at least 128.0 GiB" in fault for fault in found] == [True] * warned
