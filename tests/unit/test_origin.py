"""Whether a head is known for what it is, and for the target that it was trained for."""

import pytest

from tests import shapes
from tests.shapes import DFLASH, EAGLE3, LLAMA, MOE, QWEN, pair, speculator
from tests.unit.test_checks import faults

KIMI = shapes.multimodal(
    "KimiK25ForConditionalGeneration",
    "kimi_k25",
    "kimi_k2",
    architectures=["DeepseekV3ForCausalLM"],
)
COUNTS_ITS_TAPS = shapes.DSPARK | {"num_target_layers": 3}


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.mark.parametrize(
    ("target", "method", "head", "told"),
    [
        (QWEN | {"num_hidden_layers": 36}, "dflash", DFLASH, "for 24 target layers, and the"),
        (QWEN | {"num_hidden_layers": 20}, "dflash", DFLASH, "the target has 20"),
        (QWEN, "dspark", COUNTS_ITS_TAPS | {"target_num_hidden_layers": 93}, "for 93 target"),
        (MOE, "eagle3", speculator("/gone", "Qwen3ForCausalLM"), "for a Qwen3ForCausalLM"),
        (QWEN, "eagle3", speculator("org/Llama-8B", "LlamaForCausalLM"), "for a LlamaForCausalLM"),
        (QWEN, "mtp", shapes.ASSISTANT, "for a gemma4"),
        (QWEN | {"hidden_size": 64, "vocab_size": 99}, "dflash", DFLASH, "hidden size"),
        (QWEN, "mtp", shapes.MUSE, "set method: dflash"),
    ],
)
def test_a_head_of_another_model_is_one_fault(root, target, method, head, told):
    (fault,) = faults(pair(root, target, method, head))
    assert fault.startswith("drafter.model: ")
    assert told in fault


@pytest.mark.parametrize(
    ("target", "method", "head"),
    [
        (QWEN, "dflash", shapes.MUSE),
        (QWEN, "dspark", COUNTS_ITS_TAPS),
        (QWEN, "dspark", COUNTS_ITS_TAPS | {"target_num_hidden_layers": 24}),
        (QWEN, "eagle3", speculator("/gone")),
        (QWEN, "eagle3", speculator("org/Qwen3", "LlamaForCausalLM")),  # a trainer's placeholder
        (KIMI, "eagle3", speculator("/gone", "DeepseekV3ForCausalLM")),
        (shapes.GEMMA, "eagle3", speculator("/gone", "Gemma4ForCausalLM")),
        (shapes.GEMMA, "mtp", shapes.ASSISTANT),
        (QWEN, "eagle3", LLAMA | {"eagle_aux_hidden_state_layer_ids": [2, 12, 21]}),
    ],
)
def test_a_head_passes_with_its_own_target(root, target, method, head):
    args = pair(root, target, method, head)
    assert faults(args) == faults(args, "warning") == []


def test_a_verifier_that_can_be_read_is_compared_itself(root):
    head = speculator(shapes.save(root / "verifier", QWEN), "Qwen3ForCausalLM")
    assert faults(pair(root, QWEN, "eagle3", head)) == []
    (fault,) = faults(pair(root, QWEN | {"num_hidden_layers": 64}, "eagle3", head))
    assert "for 24 target layers, and the target has 64" in fault


@pytest.mark.parametrize(
    ("head", "told"),
    [
        (speculator("org/Tuned-14B", "Qwen3ForCausalLM"), "another size"),
        (speculator("org/Qwen3-64B-pruned", "Qwen3ForCausalLM"), "another size"),
        (speculator("org/Qwen3-VL-32B", "Qwen3VLForConditionalGeneration"), "for a Qwen3VL"),
        (EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [1, 11, 21]}, "suit a target of 24"),
        (EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [2, 20, 37]}, "suit a target of 40"),
    ],
)
def test_a_mere_sign_of_another_target_is_a_warning(root, head, told):
    target = shapes.save(root / "Qwen3-32B", QWEN | {"num_hidden_layers": 64})
    args = pair(root, QWEN, "eagle3", head, {"target.model": target})
    assert faults(args) == []
    assert told in faults(args, "warning")[0]


@pytest.mark.parametrize(
    ("target", "name", "head", "is_refused"),
    [
        ("Qwen3-32B", "head", speculator("org/Qwen3-14B", "Qwen3ForCausalLM"), True),
        ("Qwen3-32B-FP8", "Qwen3-14B_eagle3", EAGLE3, True),
        ("gpt-oss-120b", "EAGLE3-gpt-oss-20b-bf16", EAGLE3, True),
        ("Qwen3-8B", "qwen3_8b_eagle3", EAGLE3, False),
        ("Qwen3-1.7B", "qwen3_1_7b_eagle3", EAGLE3, False),
        ("Qwen3-8B", "Qwen3-0.4B-eagle3-for-8B", EAGLE3, False),
        ("Qwen3-8B", "Qwen3-0.4B", speculator("org/Qwen3-8B", "Qwen3ForCausalLM"), False),
        ("Qwen3-8B", "Qwen3-0.4B", EAGLE3 | {"target_num_hidden_layers": 24}, False),
    ],
)
def test_a_name_tells_the_size_where_no_config_does(root, target, name, head, is_refused):
    keys = {
        "target.model": shapes.save(root / target, QWEN),
        "drafter.model": shapes.save(root / name, head),
    }
    found = faults(pair(root, QWEN, "eagle3", keys=keys))
    assert ["another size of this model" in fault for fault in found] == [True] * is_refused


QWEN2 = shapes.model("Qwen2ForCausalLM", "qwen2")
NEXT = shapes.model("Qwen3NextForCausalLM", "qwen3_next")
LLAMA4 = shapes.multimodal("Llama4ForConditionalGeneration", "llama4", "llama4_text")
WIDE = {"hidden_size": 5120}
OF_14B = QWEN | WIDE | {"num_hidden_layers": 40, "intermediate_size": 17408}
OF_32B = QWEN | WIDE | {"num_hidden_layers": 64, "intermediate_size": 25600}
OF_30B = MOE | WIDE | {"num_experts": 128, "moe_intermediate_size": 640, "intermediate_size": 64}


@pytest.mark.parametrize(
    ("folder", "target", "name", "head", "told"),
    [
        ("Qwen2.5-14B-Instruct", QWEN2, "Qwen3-14B_eagle3", EAGLE3, "series"),
        ("model", QWEN, "Qwen2.5-14B-Instruct_EAGLE3", EAGLE3, "series"),
        ("Qwen3-Coder-Next", NEXT, "Qwen3-Coder-30B-A3B-DFlash", DFLASH, "series"),
        ("model", MOE, "Qwen3-Coder-Next-DFlash", DFLASH, "series"),
        ("Llama-4-Maverick-17B-128E", LLAMA4, "EAGLE3-Llama-4-Scout-17B-16E", EAGLE3, "series"),
        ("Qwen3-Coder-30B-A3B", MOE, "Qwen3-1.7B_eagle3", EAGLE3, "size"),
        ("Qwen_Qwen3-32B", QWEN, "Qwen3-14B_eagle3", EAGLE3, "size"),
        ("models--Qwen--Qwen3-32B/snapshots/9216db5", QWEN, "Qwen3-14B_eagle3", EAGLE3, "size"),
        ("model", OF_32B, "Qwen3-14B_eagle3", EAGLE3 | WIDE, "size"),
        ("model", OF_14B, "Qwen3-32B_eagle3", EAGLE3 | WIDE, "size"),
        ("model", OF_30B, "Qwen3-8B_eagle3", EAGLE3 | WIDE, "size"),
        ("model", OF_14B, "Qwen3-14B_eagle3", EAGLE3 | WIDE, None),
        ("model", OF_30B, "qwen3_30b_moe_eagle3", EAGLE3 | WIDE, None),
        ("model", OF_30B | {"moe_intermediate_size": None}, "Qwen3-30B", EAGLE3 | WIDE, None),
        ("model", QWEN, "Qwen3-8B_eagle3", EAGLE3, None),
        ("model", OF_14B, "Qwen3-eagle3-0.4B", EAGLE3 | WIDE, None),
        ("R1-Distill-Qwen-32B", QWEN2, "R1-Distill-Qwen-32B-eagle3", EAGLE3, None),
        ("Qwen3-Next-80B-A3B", NEXT, "qwen3-80b-eagle3", EAGLE3, None),
        ("Qwen3-VL-2B", QWEN, "Qwen3-1.7B_eagle3", EAGLE3, None),
        ("Qwen3-4B-2507", QWEN, "qwen-2507-eagle3", EAGLE3, None),
    ],
)
def test_a_heads_name_is_held_against_the_target(root, folder, target, name, head, told):
    keys = {
        "target.model": shapes.save(root / folder, target),
        "drafter.model": shapes.save(root / name, head),
    }
    found = faults(
        pair(root, QWEN, "eagle3" if "draft_vocab_size" in head else "dflash", keys=keys)
    )
    assert [f"another {told} of" in fault for fault in found] == [True] * bool(told)


@pytest.mark.parametrize(
    ("changes", "told"), [({"hidden_size": 512}, "hidden size"), ({"vocab_size": 99}, "vocabulary")]
)
def test_mtp_weights_of_another_model_are_refused(root, changes, told):
    (fault,) = faults(pair(root, shapes.DEEPSEEK, "mtp", shapes.DEEPSEEK | changes))
    assert told in fault


def test_a_target_may_be_named_as_its_own_mtp(root):
    assert faults(pair(root, NEXT, "mtp", keys={"drafter.model": str(root / "big")})) == []


def test_dspark_stages_are_not_taken_for_mtp(root):
    inside = shapes.DEEPSEEK | {"dspark_block_size": 5, "dspark_target_layer_ids": [21, 22, 23]}
    args = pair(root, inside, "mtp")
    folder = shapes.save(root / "big", inside, name="mtp.2.markov_head.markov_w1.weight")
    (fault,) = faults(args)
    assert f"set method: dspark and model: {folder}" in fault
    assert faults(args | {"drafter": {"method": "dspark", "model": folder}}) == []


@pytest.mark.parametrize("head", [DFLASH | {"hidden_size": 512}, QWEN | {"vocab_size": 99}])
def test_another_method_is_no_cure_for_another_models_checkpoint(root, head):
    (fault,) = faults(pair(root, QWEN, "eagle3", head))
    assert "does not suit this target" in fault
    assert "set method" not in fault


@pytest.mark.parametrize(
    ("head", "target", "method"),
    [
        (speculator("org/big", "Qwen3ForCausalLM"), "org/big", "eagle3"),
        (DFLASH, "the model that it was trained for", "dflash"),
        (shapes.ASSISTANT, "the model that it was trained for", "mtp"),
    ],
)
def test_a_head_is_no_target(root, head, target, method):
    (fault,) = faults(pair(root, head))
    assert f"set target.model to {target}, and write `drafter: {{method: {method}, " in fault


def test_a_target_with_a_drafter_inside_is_no_head(root):
    inside = {"dspark_block_size": 5, "dspark_target_layer_ids": [21, 22, 23]}
    assert faults(pair(root, shapes.DEEPSEEK | inside, "mtp")) == []
