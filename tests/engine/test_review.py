"""`paceline check` with vLLM's own configs of the models."""

import json
import os
import re
import subprocess

import pytest
import yaml

from drafting.checks.checkpoint import read_config
from drafting.checks.context import served_context
from drafting.engine.options import hf_overrides
from drafting.engine.process import VllmProcessError, ask_vllm
from drafting.engine.review import answer
from drafting.engine.versions import release
from drafting.errors import PacelineError
from serve.cli import check
from serve.cli.init import list_recipes
from serve.config.preflight import Subject
from serve.config.validation import read_args
from tests import shapes, tiny
from tests.servers import write_config
from tests.shapes import DFLASH, EAGLE3, MOE, QWEN, SMALL, model, multimodal, pair

ARGS, OWN = "target.engine_args.", "drafter.speculative_args."
RANKS = "target.tensor_parallel_size"
CUSTOM = model("NovelForCausalLM", "novel", auto_map={"AutoConfig": "novel.NovelConfig"})
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
MIXTRAL = model("MixtralForCausalLM", "mixtral")


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.fixture
def found(vllm_here, root, monkeypatch):
    """The faults of one level that `check` prints for these args."""

    def found(args, level="error", **app):
        printed = []
        monkeypatch.setattr(check, "print_faults", printed.extend)
        try:
            check.check_file(write_config(root, args, **app))
        except PacelineError:
            assert any(fault.level == "error" for fault in printed)
        return [fault for fault in printed if fault.level == level]

    return found


@pytest.mark.parametrize(
    ("models", "keys", "key", "told"),
    [
        (
            (QWEN, "draft_model", SMALL),
            {RANKS: 8, OWN + "draft_tensor_parallel_size": 3},
            OWN + "draft_tensor_parallel_size",
            "only 1 or the target's 8",
        ),
        (
            (QWEN, "ngram"),
            {OWN + "prompt_lookup_min": 6, OWN + "prompt_lookup_max": 2},
            OWN + "prompt_lookup_min",
            "above prompt_lookup_max (2)",
        ),
        ((QWEN, "dflash", DFLASH), {ARGS + "max_model_len": "32K"}, ARGS + "max_model_len", "8192"),
        ((CUSTOM | {"auto_map": {}},), {}, "target.model", "model type novel"),
        ((CUSTOM,), {}, "target.model", "trust_remote_code: true"),
        ((QWEN, "dflash", DFLASH | {"architectures": ["Odd"]}), {}, "drafter.model", "Odd"),
        ((MIXTRAL, "eagle3", EAGLE3), {}, "drafter.method", "gives no hidden states"),
        ((MIXTRAL, "dflash", DFLASH | {"hidden_size": 512}), {}, "drafter.method", "gives no"),
        ((QWEN, "mtp"), {}, "drafter.method", "no MTP for this architecture"),
        (
            (QWEN,),
            {ARGS + "enable_expert_parallel": True},
            ARGS + "enable_expert_parallel",
            "expert",
        ),
        ((QWEN,), {ARGS + "max_num_batched_tokens": 8}, ARGS + "max_num_batched_tokens", "(256)"),
        (
            (QWEN | {"quantization_config": {"quant_method": "fp8"}},),
            {ARGS + "quantization": "awq"},
            ARGS + "quantization",
            "does not match",
        ),
        (
            (QWEN, "draft_model", SMALL),
            {"drafter.placement": "separate", "drafter.engine_args.max_model_len": 9000},
            "drafter.engine_args.max_model_len",
            "the drafter's context of 8192",
        ),
        (
            (QWEN, "dspark", shapes.DSPARK | {"architectures": ["Qwen3ForCausalLM"]}),
            {},
            "drafter.model",
            "no DSpark of this architecture",
        ),
        (
            (QWEN, "dflash", DFLASH),
            {ARGS + "max_num_batched_tokens": 4, ARGS + "max_num_seqs": 2},
            ARGS + "max_num_batched_tokens",
            "no room for drafts",
        ),
        (
            (QWEN, "eagle3", EAGLE3),
            {ARGS + "watermark_config": {"key": 1}},
            ARGS + "watermark_config",
            "probabilistic",
        ),
        (
            (QWEN,),
            {ARGS + "max_model_len": 32768, ARGS + "hf_overrides": {"rope_scaling": YARN}},
            ARGS + "max_model_len",
            "raise max_position_embeddings",
        ),
        # Both Paceline and vLLM find each of the rest.
        ((QWEN, "eagle3", EAGLE3), {RANKS: 3}, RANKS, "cannot divide"),
        ((QWEN, "draft_model", SMALL | {"vocab_size": 99}), {}, "drafter.model", "vocabulary"),
        ((QWEN, "mtp", shapes.MUSE), {}, "drafter.model", "set method: dflash"),
        ((QWEN, "eagle3"), {}, "drafter.model", "is missing"),
        (
            (shapes.DEEPSEEK | {"num_nextn_predict_layers": 2}, "mtp"),
            {"drafter.num_speculative_tokens": 3},
            "drafter.num_speculative_tokens",
            "use 4",
        ),
    ],
)
def test_what_vllm_refuses_is_one_fault_at_our_key(found, root, models, keys, key, told):
    (fault,) = found(pair(root, *models, keys=keys))
    assert (fault.key, told in fault.message) == (key, True), fault
    line = (root / "config.yaml").read_text().splitlines()[fault.line - 1]
    assert line.split(":")[0].strip() == key.split(".")[-1] or told == "is missing"


def test_vllms_faults_come_at_once_with_the_others(found, root):
    keys = {ARGS + "max_model_len": 9000, ARGS + "dtyp": "auto", OWN + "dspark_draft_topk": 2}
    faults = found(pair(root, QWEN, "eagle3", EAGLE3 | {"hidden_size": 512}, keys))
    assert {fault.key for fault in faults} == {*keys, "drafter.model"}


def test_each_application_has_its_own_variables(found, root):
    args = pair(root, keys={ARGS + "max_model_len": 9000})
    env = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "VLLM_CACHE_ROOT": str(root / "theirs")}
    assert found(args, runtime_env={"env_vars": env}) == []
    assert len(found(args)) == 1
    assert not (root / "theirs").exists()


def test_device_masks_are_warned_of(found, root):
    env = {"HIP_VISIBLE_DEVICES": "0", "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1"}
    own = {"runtime_env": {"env_vars": {"CUDA_VISIBLE_DEVICES": "1"}}}
    app = {"deployments": [{"name": "Target", "ray_actor_options": own}]}
    warned = found(pair(root), "warning", runtime_env={"env_vars": env}, **app)
    assert [fault.key.split(".")[-1][:4] for fault in warned] == ["HIP_", "CUDA"]
    assert all("Ray sets the device masks" in fault.message for fault in warned)


@pytest.mark.parametrize(
    ("target", "overrides"),
    [
        (QWEN, {"max_position_embeddings": 32768}),
        (QWEN, json.dumps({"max_position_embeddings": 32768})),
        (QWEN, {"rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 1e6}}),
        (shapes.GEMMA, {"text_config": {"max_position_embeddings": 32768}}),
    ],
)
def test_a_context_is_extended_by_overrides(found, root, arguments, target, overrides):
    args = pair(root, target, "draft_model", SMALL, {ARGS + "hf_overrides": overrides})
    (fault,) = found(args)
    assert "context of 8192 tokens is shorter than the target's 32768" in fault.message
    # `paceline run` knows as much without vLLM.
    subject = Subject.read(read_args(args)[0], offline=False)
    spec = subject.config.engine_spec()
    changed = read_config(spec.model).overridden(hf_overrides(spec.engine_args))
    assert served_context(spec, changed) == answer(*subject.questions(), arguments).context


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"quantization_config": {"quant_method": "quark"}}, {"kv_cache_dtype": "fp8"}),
        ({"quantization_config": {"quant_method": "mxfp4"}}, {"moe_backend": "aiter"}),
        ({}, {"quantization": "fp8", "dtype": "float16", "attention_backend": "ROCM_AITER_FA"}),
        ({}, {"enable_sleep_mode": True, "tokenizer": "org/out-of-reach"}),
        ({}, {"enable_expert_parallel": True, "enable_eplb": True, "data_parallel_size": 2}),
        ({}, {"enable_lora": True, "max_num_seqs": 1024}),
        ({}, {"max_num_seqs": 4096}),
        ({}, {"chat_template": "/on/the/cluster.jinja", "hf_config_path": "org/out-of-reach"}),
        ({}, {"kda_prefill_backend": "fused"}),
    ],
)
def test_what_only_this_machine_lacks_is_no_error(found, root, changes, options):
    keys = {RANKS: 8, "target.engine_args": options}
    assert found(pair(root, MOE | changes, "eagle3", EAGLE3, keys)) == []
    unknown = EAGLE3 | {"architectures": ["Odd"]}
    assert len(found(pair(root, MOE | changes, "eagle3", unknown, keys))) == 1


def test_a_replica_names_the_key_of_a_template_that_it_lacks(arguments):
    with pytest.raises(PacelineError, match=r"engine_args\.chat_template: there is no such file"):
        arguments.parse({"model": "m", "chat_template": "/on/no/node.jinja"})


def test_overrides_of_any_shape_are_survived(found, root):
    found(pair(root, keys={ARGS + "hf_overrides": {"text_config": 3}}))


def test_an_architecture_may_come_with_the_replicas_packages(found, root):
    args = pair(root, CUSTOM | {"auto_map": {}})
    assert found(args, runtime_env={"pip": ["novel-plugin"]}) == []


@pytest.mark.parametrize("trusted", [False, True])
def test_a_models_own_code_runs_only_if_it_is_trusted(found, root, monkeypatch, trusted):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(root / "code"))
    args = pair(root, CUSTOM, keys={ARGS + "trust_remote_code": trusted})
    (root / "big/novel.py").write_text(f"open({str(root / 'ran')!r}, 'w').close()")
    found(args)
    assert (root / "ran").exists() == trusted


def test_a_folder_without_its_code_is_checked_all_the_same(found, root):
    keys = {ARGS + "trust_remote_code": True, ARGS + "max_model_len": 9000}
    args = pair(root, QWEN | {"auto_map": CUSTOM["auto_map"]}, keys=keys)
    (fault,) = found(args)
    assert "context of 8192" in fault.message
    assert "lacks novel.py" in found(args, "skipped")[0].message
    assert found(pair(root, CUSTOM, keys={ARGS + "trust_remote_code": True})) == []


def test_a_model_from_the_hub_is_built_from_the_cache(found, root, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(root))
    # Transformers' own class for this model type would refuse that width.
    lax = shapes.LLAMA | {"auto_map": CUSTOM["auto_map"], "hidden_size": 1000}
    for name, config in {"big": QWEN, "custom": CUSTOM, "lax": lax}.items():
        shapes.save(root / f"models--org--{name}/snapshots/{'a' * 40}", config)
    keys = {ARGS + "revision": "a" * 40, ARGS + "trust_remote_code": True}
    (fault,) = found(
        pair(root, keys=keys | {"target.model": "org/big", ARGS + "max_model_len": 9000})
    )
    assert "context of 8192" in fault.message
    assert found(pair(root, keys=keys | {"target.model": "org/custom"})) == []
    assert found(pair(root, keys=keys | {"target.model": "org/lax"})) == []


def test_folders_are_checked_whichever_cache_the_replicas_use(found, root):
    args = pair(root, QWEN, "eagle3", EAGLE3 | {"hidden_size": 512})
    elsewhere = {"env_vars": {"HF_HOME": "/on/the/cluster"}}
    assert len(found(args, runtime_env=elsewhere)) == 1
    args["target"]["model"] = "org/only-there"
    assert found(args, runtime_env=elsewhere) == []


FAMILIES = {
    "gemma-4": shapes.GEMMA,
    "qwen3-": QWEN,
    "llama": shapes.LLAMA,
    r"qwen3\..-27b": multimodal("Qwen3_5ForConditionalGeneration", "qwen3_5", "qwen3_5_text"),
    "qwen3": multimodal("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", "qwen3_5_moe_text"),
    "kimi": multimodal("KimiK25ForConditionalGeneration", "kimi_k25", "kimi_k2"),
    "minimax": multimodal("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", "minimax_m3"),
}
HEADS = {"eagle3": EAGLE3, "dflash": DFLASH, "dspark": shapes.DSPARK, "mtp": shapes.ASSISTANT}


@pytest.mark.parametrize("name", [name for name in list_recipes() if not name.startswith("cpu")])
def test_a_recipe_passes_with_checkpoints_of_its_architectures(found, root, name):
    (app,) = yaml.safe_load(list_recipes()[name].read_text())["applications"]
    args = app["args"]
    target = next(config for family, config in FAMILIES.items() if re.match(family, name))
    args["target"]["model"] = shapes.save(root / "big", target)
    if "model" in (drafter := args["drafter"]):
        drafter["model"] = shapes.save(root / "head", HEADS.get(drafter["method"], SMALL))
    assert found(args, runtime_env=app.get("runtime_env", {})) == []
    assert not [f for f in found(args, "skipped") if "vLLM cannot check" in f.message]


@pytest.mark.parametrize("name", tiny.PAIRS)
def test_the_pairs_that_serve_pass(found, models, name):
    hybrid = {"enable_prefix_caching": False} if name == "hybrid" else {}
    args = tiny.args_for(models, name, **hybrid)
    assert found(args) == found(args, "skipped") == []


def test_a_draft_model_on_a_cpu_takes_all_ranks(found, root):
    keys = {"target.accelerator": "cpu", RANKS: 2, OWN + "draft_tensor_parallel_size": 1}
    assert len(found(pair(root, QWEN, "draft_model", SMALL, keys))) == release().has_v1_runner


def test_one_process_answers_for_all_engines_and_none_before_a_start(root, monkeypatch, capsys):
    started, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: started.append(a[0]) or run(*a, **k))
    apart = {"drafter.placement": "separate", "drafter.engine_args.max_model_len": 9001}
    both = [
        pair(root, keys={ARGS + "max_model_len": 9000}),
        pair(root, QWEN, "draft_model", SMALL, apart),
    ]
    apps = [
        {"name": f"a{n}", "route_prefix": f"/{n}", "import_path": "serve.app:build", "args": args}
        for n, args in enumerate(both)
    ]
    (path := root / "two.yaml").write_text(yaml.safe_dump({"applications": apps}))
    file = check.check_file(path, about_to_start=True)
    assert started == []
    with pytest.raises(PacelineError, match="2 faults"):
        check.check_options(path, file)
    assert len(started) == 1
    assert re.findall(r"is (900\d), beyond", capsys.readouterr().err) == ["9000", "9001"]


def test_a_process_that_fails_gives_its_cause(root):
    (root / "asked.py").write_text("print('noise'); print(1 // int(input()))")
    path = {"PYTHONPATH": os.fspath(root)}
    assert ask_vllm("asked", 1, path) == 1
    with pytest.raises(VllmProcessError, match="ZeroDivisionError"):
        ask_vllm("asked", 0, path)
