"""What `paceline init --recipe` writes for GPUs. tests/engine/test_arguments.py asks vLLM."""

import json
import re
import subprocess
from dataclasses import replace

import pytest

from drafting.checks import Hardware, models
from drafting.checks.checkpoint import Checkpoint
from drafting.engine import versions
from serve.cli.init import init, list_recipes
from serve.cli.plan import plan
from serve.config.file import read_config_file
from tests.servers import ROOT

ON_GPUS = [name for name in list_recipes() if not name.startswith("cpu")]
STUDIED = [name for name in ON_GPUS if "separate" not in name]


def app_of(path):
    file = read_config_file(path)
    assert file.faults == []
    return file.apps[0]


@pytest.mark.parametrize("name", ON_GPUS)
def test_a_recipe_is_fit_for_production(name):
    options = app_of(list_recipes()[name]).config.target.engine_args
    assert not {"max_model_len", "gpu_memory_utilization"} & options.keys()
    assert options["enable_auto_tool_choice"]
    assert options["tool_call_parser"]
    assert ("reasoning_parser" in options) == (not name.startswith("llama"))
    assert ("trust_remote_code" in options) == name.startswith("kimi")  # for its tokenizer
    assert options["max_num_seqs"] == (256 if name.startswith("qwen3.") else 1024)


@pytest.mark.parametrize("name", ON_GPUS)
@pytest.mark.parametrize("accelerator", ["MI355X", "MI300X"])
def test_a_recipe_fits_one_node(name, accelerator, tmp_path, capsys):
    init(path := tmp_path / "my.yaml", name, None, accelerator, force=False)
    plan(path, 1, 8, None, as_json=False)
    assert re.search(r"Steady: \d of 8 GPUs", capsys.readouterr().out)


@pytest.mark.parametrize("name", STUDIED)
def test_the_manuals_command_gives_the_studys_settings(name, tmp_path):
    init(tmp_path / "my.yaml", name, None, None, force=False)
    (command,) = re.findall(r"^sed .*", (ROOT / "docs/methods.md").read_text(), re.M)
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    app = app_of(tmp_path / "study.yaml")
    target, drafter = app.config.target, app.config.drafter
    lines = (ROOT / "benchmarks/data/amd_settings.jsonl").read_text().splitlines()
    (study,) = (
        pair
        for pair in map(json.loads, lines)
        if pair["target"] == target.model and pair["method"].endswith(drafter.method)
    )
    vllms = {"tensor_parallel_size": 1, "max_num_seqs": 1024, "attention_backend": "auto"}
    ours = {"tensor_parallel_size": target.tensor_parallel_size, **target.engine_args}
    assert ours == vllms | study["engine_args"]
    assert {"VLLM_USE_V2_MODEL_RUNNER": "1", **app.env_vars} == {
        "VLLM_USE_V2_MODEL_RUNNER": "1",  # now the default
        **study["env"],
    }
    theirs = study["speculative_config"]
    assert drafter.model == theirs.get("model")
    owned = ("model", "method", "num_speculative_tokens")
    assert drafter.speculative_args == {k: v for k, v in theirs.items() if k not in owned}


def dense(layers, heads, context):
    shape = {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128}
    return shape | {"num_hidden_layers": layers, "max_position_embeddings": context}


def gemma(layers, heads, global_heads):
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * (layers // 6)
    shape = {"global_head_dim": 512, "num_global_key_value_heads": global_heads}
    return {"text_config": dense(layers, heads, 262144) | shape | {"layer_types": kinds}}


KIMI = dense(61, 64, 262144) | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
# The weights in GB, the config, and the GiB that one context takes on each of the recipe's GPUs.
# The study itself ran the other targets, and Kimi, with their whole contexts.
SHAPES = {
    "qwen3-8b": (16.4, dense(36, 32, 40960), "5.6"),
    "llama-3.3-70b": (141, dense(80, 64, 131072), "20.0"),
    "gemma-4-26b-a4b": (52, gemma(30, 16, 2), "2.5"),
    "gemma-4-31b": (63, gemma(60, 32, 4), "10.0"),
    "kimi-k2.5": (595, KIMI, "17.2"),
}


@pytest.mark.parametrize("name", [name for name in ON_GPUS if name.startswith(tuple(SHAPES))])
def test_the_smallest_gpus_hold_a_recipes_context_twice_over(name, monkeypatch):
    gigabytes, config, context_gib = SHAPES[name.rpartition("-")[0]]
    model = Checkpoint(name, config, {"weights": int(gigabytes * 1e9)}, None, {})
    monkeypatch.setattr(models, "read_checkpoint", lambda *_: model)
    monkeypatch.setattr(versions, "installed_vllm", lambda: "0.32.0")  # it uses less of a GPU
    spec = app_of(list_recipes()[name]).config.engine_spec()

    def faults(**options):
        changed = replace(spec, speculation=None, engine_args=spec.engine_args | options)
        return models.model_faults(changed, Hardware("MI300X", True, 192), False, None)

    assert faults() == faults(max_model_len=2 * model.number("max_position_embeddings")) == []
    (fault,) = faults(kv_cache_memory_bytes="1G")
    assert f"at least {context_gib} GiB" in fault.message
