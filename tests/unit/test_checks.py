import json
import shutil
import struct

import pytest

from drafting.engine import versions
from drafting.engine.options import paceline_options
from serve.config.preflight import drafting_faults
from serve.config.validation import read_args
from tests import tiny


@pytest.fixture
def shelf(models, tmp_path_factory):
    """Checkpoints that a test may change. The folder's name must not name a method."""
    return shutil.copytree(models, tmp_path_factory.mktemp("shelf") / "models")


def edit(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def faults(args, level="error", offline=False):
    config, found = read_args(args)
    found += drafting_faults(config, offline)
    return [str(fault) for fault in found if fault.level == level]


def on_gpu(root, pair, max_k=4, **engine_args):
    args = tiny.args_for(root, pair, max_k=max_k, **engine_args)
    args["target"]["accelerator"] = "MI300X"
    return args


@pytest.mark.parametrize("pair", tiny.PAIRS)
def test_pairs_that_serve_have_no_faults(models, pair):
    assert faults(on_gpu(models, pair)) == faults(on_gpu(models, pair), "skipped") == []
    assert faults(on_gpu(models, pair), "warning") == []


@pytest.mark.parametrize(("tokens", "fits"), [(40, True), (39, False), ("1k", True)])
def test_lora_needs_room_for_a_full_batch_of_drafts(models, tokens, fits):
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": tokens}
    assert faults(on_gpu(models, "eagle3", **limits)) == []
    found = faults(on_gpu(models, "eagle3", enable_lora=True, **limits))
    assert ["max_num_batched_tokens: " in f and "raise it to 40" in f for f in found] == [True] * (
        not fits
    )


@pytest.mark.parametrize(("max_k", "tokens"), [(4, None), (31, 128 * 32)])
def test_with_lora_a_step_has_that_room_by_default(models, max_k, tokens):
    args = tiny.args_for(models, "lookup", max_k=max_k, enable_lora=True)
    assert faults(args) == []
    options = paceline_options(read_args(args)[0].engine_spec())
    assert options.get("max_num_batched_tokens") == tokens


def test_a_users_own_worker_is_told_what_it_lacks(models):
    assert "a seed's text" in faults(on_gpu(models, "eagle3", worker_cls="my.Worker"), "warning")[0]
    for pair in ("ngram", "eagle3"):
        told = faults(on_gpu(models, pair, worker_cls="my.Worker"), "warning")[0]
        assert ("count as rejected" in told) == (pair == "ngram")


@pytest.mark.parametrize(
    ("pair", "changes", "told"),
    [
        ("draft_model", {"vocab_size": 576}, "merely padded"),
        ("draft_model", {"max_position_embeddings": 1024}, "max_model_len to 1024"),
        ("dflash", {"max_position_embeddings": 1024}, "max_model_len to 1024"),
        ("eagle3", {"hidden_size": 256}, "hidden size of 256"),
        ("gemma4_mtp", {"backbone_hidden_size": 256}, "hidden size of 256"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 5]}, "target layer 5"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0, 4]}}, "target layer 4"),
        ("dspark", {"target_layer_ids": [9]}, "target layer 9"),
        ("dflash", {"block_size": 4}, "use 3 or less"),
        ("dspark", {"architectures": ["Qwen3OmniDSparkModel"]}, "use 7"),
    ],
)
def test_a_drafter_that_does_not_fit(shelf, pair, changes, told):
    edit(shelf / tiny.PAIRS[pair][2], **changes)
    (fault,) = faults(on_gpu(shelf, pair))
    assert told in fault


def test_a_block_allows_its_largest_k_and_dspark_only_warns_beyond(models):
    assert faults(on_gpu(models, "dflash", max_k=7)) == []
    assert faults(on_gpu(models, "dspark", max_k=11)) == []
    assert "trained to draft 7" in faults(on_gpu(models, "dspark", max_k=11), "warning")[-1]


@pytest.mark.parametrize(("vllm", "can_map"), [("0.32.0", True), ("0.35.0", False)])
def test_tokenizers_that_differ(shelf, monkeypatch, vllm, can_map):
    monkeypatch.setattr(versions, "installed_vllm", lambda: vllm)
    tiny.write_tokenizer(shelf / "small", letters="zyxwvutsrqponmlkjihgfedcba")
    (fault,) = faults(on_gpu(shelf, "draft_model"))
    assert "tokenizer differs" in fault
    assert "padded" not in fault
    assert ("use_heterogeneous_vocab" in fault) == can_map


@pytest.mark.parametrize(
    ("method", "folder", "cure"),
    [
        ("dflash", "eagle3", "eagle3"),
        ("eagle3", "small", "draft_model"),
        ("dflash", "dspark", "dspark"),
    ],
)
def test_a_checkpoint_of_another_method(models, method, folder, cure):
    args = on_gpu(models, method)
    args["drafter"]["model"] = str(models / folder)
    (fault,) = faults(args)
    assert f"set method: {cure}" in fault


def test_a_speculators_checkpoint_is_read_through_its_own_layout(shelf):
    config = {
        "speculators_model_type": "dflash",
        "transformer_layer_config": {"hidden_size": 64},
        "aux_hidden_state_layer_ids": [1, 4],
        "block_size": 4,
    }
    (shelf / "dflash" / "config.json").write_text(json.dumps(config))
    hidden, block = faults(on_gpu(shelf, "dflash"))
    assert "hidden size of 64" in hidden
    assert "use 3 or less" in block


def test_missing_mtp_weights(shelf):
    shutil.copy(shelf / "target" / "model.safetensors", shelf / "mimo")
    (fault,) = faults(on_gpu(shelf, "native_mtp"))
    assert "no MTP weights" in fault


def test_a_folder_name_that_would_override_the_method(shelf):
    args = on_gpu(shelf, "draft_model")
    args["drafter"]["model"] = str((shelf / "small").rename(shelf / "eagle-small"))
    assert "rename the folder" in faults(args, offline=True)[0]


def test_all_faults_come_at_once(shelf):
    edit(shelf / "eagle3", hidden_size=256, num_attention_heads=4)
    args = on_gpu(shelf, "eagle3", attention_backend="FLASHINFER")
    args["target"] |= {"tensor_parallel_size": 4, "replica": 1}
    args["drafter"] |= {"speculative_args": {"attention_backend": "flash_attn"}}
    text = "\n".join(faults(args))
    for told in (
        "replica:",
        "FLASHINFER does not",
        "flash_attn does not",
        "use 1 or 2",
        "hidden size",
    ):
        assert told in text


def test_weights_that_cannot_fit_are_known_from_headers_alone(shelf):
    header = json.dumps({"w": {"dtype": "BF16", "shape": [100, 1 << 30]}}).encode()
    (shelf / "target" / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    args = on_gpu(shelf, "ngram")
    (fault,) = faults(args)
    assert "200 GiB" in fault
    assert "use 2 GPUs" in fault
    args["target"]["accelerator"] = "MI355X"
    assert faults(args) == []


@pytest.mark.parametrize(("vllm", "fits"), [("0.32.0", False), ("0.35.0", True)])
def test_the_usable_memory_is_that_of_the_installed_vllm(shelf, monkeypatch, vllm, fits):
    monkeypatch.setattr(versions, "installed_vllm", lambda: vllm)
    header = json.dumps({"w": {"dtype": "BF16", "shape": [91, 1 << 30]}}).encode()  # 95% of it
    (shelf / "target" / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    assert (faults(on_gpu(shelf, "ngram")) == []) == fits


def test_a_monokernel_is_warned_of(models):
    args = on_gpu(models, "eagle3")
    args["target"]["engine_args"]["monokernel"] = True
    assert "when K can change" in faults(args, "warning")[-1]


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_damaged_files_are_named(shelf, name):
    (shelf / "small" / name).write_text("version https://git-lfs")
    (fault,) = faults(on_gpu(shelf, "draft_model"))
    assert name in fault


def test_offline_lists_what_it_skips(shelf):
    edit(shelf / "eagle3", hidden_size=256)
    assert faults(on_gpu(shelf, "eagle3"), offline=True) == []
    assert "hidden size" in faults(on_gpu(shelf, "eagle3"), "skipped", offline=True)[-1]


def test_a_hub_out_of_reach_is_no_fault_of_the_config():
    args = {"target": {"model": "nobody/nothing", "accelerator": "cpu"}}
    assert faults(args) == []
    assert "not checked" in faults(args, "skipped")[0]


def test_a_hybrid_model_on_a_cpu(models):
    args = tiny.args_for(models, "hybrid")
    assert "enable_prefix_caching" in faults(args)[0]
    assert "held at 4" in faults(args, "warning")[-1]
    args["drafter"]["method"] = "ngram"
    assert "shorter than K" in faults(args)[0]
