"""A config is changed as `paceline check` says, and must then pass."""

import copy
import re

import pytest
import yaml

from drafting.engine.options import OWNED_OPTIONS, OWNED_SPECULATIVE_OPTIONS, RETIRED_OPTIONS
from tests import shapes
from tests.engine.test_review import ARGS, CUSTOM, OWN, RANKS, found, root  # noqa: F401
from tests.shapes import DFLASH, EAGLE3, QWEN, SMALL, pair, put

# ruff: noqa: F811

K = "drafter.num_speculative_tokens"
HEAD, SIBLING = (QWEN, "eagle3", EAGLE3), (QWEN, "draft_model", SMALL)


def cures(key, message, value):
    """Each choice that a message offers, as changes by key."""
    parent = key.rpartition(".")[0]
    cure = message.partition("; ")[2] or message
    if name := re.search(r"did you mean '(.+)'", cure):
        is_value = message.startswith("is ")
        yield {key: name[1]} if is_value else {key: None, f"{parent}.{name[1]}": value}
    if "remove it" in cure:
        yield {key: None}
    if numbers := re.search(r"use (\d+(?: or \d+)*)", cure):
        yield from ({key: int(number)} for number in numbers[1].split(" or "))
    if word := re.match(r"use (colocated|mtp|ngram|TRITON_ATTN)(?:, and remove (.+))?", cure):
        others = word[2].split(", ") if word[2] else ()
        yield {key: word[1]} | {f"{parent}.{other}": None for other in others}
    for home in re.findall(r"set ([\w.]+) instead", cure):
        yield {key: None, home: value}
    for settings in re.findall(r"set ([\w.]+(?::| to) \w+(?: and \w+: \w+)?)", cure):
        pairs = re.findall(r"([\w.]+)(?::| to) (\w+)", settings)
        yield {(k if "." in k else f"{parent}.{k}"): yaml.safe_load(v) for k, v in pairs}
    if "set that" in cure:
        yield {"drafter.placement": "separate"}


@pytest.mark.parametrize(
    ("models", "keys"),
    [
        (HEAD, {ARGS + "max_model_lne": 4096}),
        (HEAD, {ARGS + "tensor_paralel_size": 2}),
        (HEAD, {ARGS + "scheduler_clas": "mine"}),
        (HEAD, {ARGS + "uds": "/socket"}),
        (HEAD, {ARGS + "num_speculative_tokens": 3}),
        (HEAD, {ARGS + "num_speculative_token": 3}),
        (HEAD, {ARGS + "speculative_draft_tensor_parallel_size": 1}),
        (HEAD, {ARGS + "speculative_disable_by_batch_size": 8}),
        ((QWEN, "ngram"), {ARGS + "ngram_prompt_lookup_max": 3}),
        (HEAD, {ARGS + "max_model_len": 9000}),
        (HEAD, {ARGS + "attention_backend": "FLASHINFER"}),
        (HEAD, {ARGS + "enable_expert_parallel": True}),
        (HEAD, {OWN + "num_speculative_token": 3}),
        (HEAD, {OWN + "tensor_parallel_size": 1}),
        (HEAD, {OWN + "max_model_len": 9000}),
        (HEAD, {RANKS: 4, OWN + "draft_tensor_parallel_size": 2}),
        (HEAD, {"drafter.replicas": 2}),
        (HEAD, {"drafter.placement": "separate", "drafter.replicas": 2, "drafter.num_gpus": 0.5}),
        (HEAD, {"drafter.method": "egale3"}),
        (HEAD, {"drafter.method": "draft_model", "drafter.placement": "separate"}),
        (HEAD, {"drafter.method": "lookup"}),
        (HEAD, {"target.accelerator": "AMD-Instinct-MI355X"}),
        (SIBLING, {"drafter.replicas": 2}),
        (SIBLING, {"drafter.replicas": 2, "target.pipeline_parallel_size": 2}),
        (SIBLING, {"drafter.placement": "separate", "drafter.speculative_args": {"revision": "a"}}),
        (SIBLING, {ARGS + "hf_overrides": {"max_position_embeddings": 9000}}),
        ((QWEN, "draft_model", SMALL | {"vocab_size": 262208}), {}),
        (
            (QWEN, "draft_model", SMALL | {"num_attention_heads": 4, "num_key_value_heads": 4}),
            {RANKS: 3},
        ),
        ((QWEN, "dflash", DFLASH), {K: 16}),
        ((shapes.DEEPSEEK | {"num_nextn_predict_layers": 3}, "mtp"), {K: 4}),
        ((shapes.DEEPSEEK, "deepseek_mtp"), {}),
        ((QWEN, "ngram_gpu"), {}),
        ((CUSTOM,), {}),
    ],
)
def test_every_cure_ends_the_fault_and_brings_no_other(found, root, models, keys):
    args = pair(root, *models, keys=keys)
    (fault,) = found(args)
    choices = list(cures(fault.key, fault.message, keys.get(fault.key)))
    assert choices, fault
    for changes in choices:
        cured = copy.deepcopy(args)
        for key, value in changes.items():
            put(cured, key, value)
        assert found(cured) == [], (fault, changes)


@pytest.mark.parametrize(("gib", "told"), [(700, "use 4 GPUs"), (2000, "use 4 with a larger")])
def test_more_gpus_are_only_offered_if_the_heads_divide_among_them(found, root, gib, told):
    args = pair(root)
    shapes.save(root / "big", QWEN | {"num_attention_heads": 4, "num_key_value_heads": 4}, gib)
    (fault,) = found(args)
    assert told in fault.message
    args["target"] |= {"tensor_parallel_size": 4, "pipeline_parallel_size": 1 + ("larger" in told)}
    assert found(args) == []


@pytest.mark.parametrize(("ranks", "told"), [(4, "10 key/value heads"), (5, "padded vocabulary")])
def test_the_vocabulary_must_divide_among_the_ranks_too(found, root, ranks, told):
    heads = {"hidden_size": 1280, "num_attention_heads": 40, "num_key_value_heads": 10}
    (fault,) = found(pair(root, QWEN | heads, keys={RANKS: ranks}))
    assert told in fault.message
    assert fault.message.endswith("use 1 or 2")


def test_what_another_method_would_meet_is_told_with_it(found, root):
    args = pair(root, QWEN, "eagle3", SMALL | {"max_position_embeddings": 4096})
    put(args, ARGS + "max_model_len", 8000)
    faults = found(args)
    assert len(faults) == 2
    for fault in faults:
        (changes,) = cures(fault.key, fault.message, None)
        for key, value in changes.items():
            put(args, key, value)
    assert found(args) == []


def test_a_short_context_hides_none_of_vllms_refusals(found, root):
    drafter = SMALL | {"max_position_embeddings": 4096, "model_type": "novel"}
    short, unknown = found(pair(root, QWEN, "draft_model", drafter, {ARGS + "max_model_len": 8000}))
    assert "shorter than" in short.message
    assert "model type novel" in unknown.message


@pytest.mark.parametrize("method", ["eagle", "EAGLE-2", "medusa", "mlp_speculator", "suffix"])
def test_vllms_other_methods_are_not_taken_for_slips(found, root, method):
    (fault,) = found(pair(root, QWEN, method, EAGLE3))
    assert "not supported" in fault.message
    assert ("EAGLE-1 and 2 are not" in fault.message) == method.lower().startswith("eagle")


def test_old_flags_point_to_the_drafter(found, root):
    faults = found(pair(root, keys={ARGS + key: 1 for key in RETIRED_OPTIONS}))
    assert [fault.key for fault in faults] == [ARGS + key for key in RETIRED_OPTIONS]
    assert all("drafter" in f.message and "speculative_config" not in f.message for f in faults)


def test_no_slip_is_corrected_to_an_option_that_is_refused(arguments):
    for owned in OWNED_OPTIONS:
        (fault,) = arguments.faults({f"{owned}x": 1})
        assert not set(re.findall(r"'(\w+)'", fault.message)) & OWNED_OPTIONS.keys()
    for owned in (*OWNED_SPECULATIVE_OPTIONS, "draft_model_config"):
        (fault,) = arguments.faults({"speculative_config": {f"{owned}x": 1}})
        assert f"'{owned}'" not in fault.message


def test_what_is_sent_to_http_options_exists_there():
    from ray.serve.schema import HTTPOptionsSchema

    sent = {key for key, cure in OWNED_OPTIONS.items() if "http_options" in cure}
    assert {"host", "port"} <= sent <= HTTPOptionsSchema.model_fields.keys()
