"""Checkpoints with a config and tensor headers but no weights, laid out as published ones are."""

import json
import struct

SHAPE = {
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 24,
    "vocab_size": 262144,
    "max_position_embeddings": 8192,
}


def model(architecture, model_type, **more):
    return SHAPE | {"architectures": [architecture], "model_type": model_type, **more}


def multimodal(architecture, model_type, text_type, **more):
    text = SHAPE | {"model_type": text_type, **more}
    outer = {"architectures": [architecture], "model_type": model_type}
    return outer | {"text_config": text, "vision_config": {}}


def speculator(name, *architectures, **more):
    verifier = {"name_or_path": name, "architectures": architectures}
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": 32000,
        "speculators_config": {
            "proposal_methods": [{"speculative_tokens": 3}],
            "verifier": verifier,
        },
        "transformer_layer_config": SHAPE | {"model_type": "llama", "num_hidden_layers": 1},
        **more,
    }


QWEN = model("Qwen3ForCausalLM", "qwen3")
LLAMA = model("LlamaForCausalLM", "llama")
MOE = model("Qwen3MoeForCausalLM", "qwen3_moe", num_experts=64)
DEEPSEEK = model("DeepseekV3ForCausalLM", "deepseek_v3", num_nextn_predict_layers=1)
GEMMA = multimodal("Gemma4ForConditionalGeneration", "gemma4", "gemma4_text")
SMALL = QWEN | {"num_hidden_layers": 4}
EAGLE3 = model("LlamaForCausalLMEagle3", "llama", num_hidden_layers=1, draft_vocab_size=32000)
_BLOCK = {"num_hidden_layers": 5, "target_layer_ids": [1, 9, 17], "mask_token_id": 4}
DSPARK = model("Qwen3DSparkModel", "qwen3", **_BLOCK, block_size=7, markov_rank=256)
MUSE = model("MuseGlimmerAssistantModel", "muse_glimmer_assistant", **_BLOCK, block_size=16)
DFLASH = model("DFlashDraftModel", "qwen3", num_hidden_layers=5, block_size=16) | {
    "num_target_layers": 24,
    "dflash_config": {"target_layer_ids": [1, 9, 17], "mask_token_id": 4},
}
ASSISTANT = multimodal(
    "Gemma4AssistantForCausalLM",
    "gemma4_assistant",
    "gemma4_text",
    num_hidden_layers=4,
    hidden_size_per_layer_input=0,
    vocab_size_per_layer_input=0,
) | {"backbone_hidden_size": 1024}


def save(folder, config, gib=1, name="mtp.weight"):
    """By default its one tensor counts as MTP weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensor = {"dtype": "BF16", "shape": [gib << 29], "data_offsets": [0, gib << 30]}
    header = json.dumps({name: tensor}).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    return str(folder)


def pair(root, target=QWEN, method=None, drafter=None, keys=None):
    """Args for an MI355X, with further `keys` by their dotted paths."""
    args = {"target": {"model": save(root / "big", target), "accelerator": "MI355X"}}
    if method:
        args["drafter"] = {"method": method}
    if drafter:
        args["drafter"]["model"] = save(root / "head", drafter)
    for key, value in (keys or {}).items():
        put(args, key, value)
    return args


def put(args, key, value):
    """None removes the key."""
    *parents, leaf = key.split(".")
    for parent in parents:
        args = args.setdefault(parent, {})
    if value is None:
        del args[leaf]
    else:
        args[leaf] = value
