"""The defaults for AMD GPUs, against vLLM's own ROCm platform."""

import pkgutil
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm

from drafting.engine.arguments import Arguments
from drafting.engine.drafter.options import drafter_options
from drafting.engine.options import GPU_WORKER, paceline_options, plain_options
from drafting.engine.rocm import ATTENTION, LOCAL_ARGMAX, ROCM_KEY, ROCM_WORKER
from drafting.engine.workers.rocm import PLAIN_HEADS, reduce_argmax_locally
from serve.bench import arms
from serve.config import Config
from serve.config.file import read_config_file
from tests.engine.scenario import CRAMPED, in_a_process
from tests.engine.test_gpu_path import gpu_config
from tests.servers import write_config
from tests.tiny import args_for

ROCM, TRITON, UNIFIED = "ROCM_ATTN", "TRITON_ATTN", "ROCM_AITER_UNIFIED_ATTN"
KEY = f"additional_config.{ROCM_KEY}"


def on(accelerator, models, pair, speculative_args=None, **engine_args):
    args = args_for(models, pair, **engine_args)
    args["target"]["accelerator"] = accelerator
    if speculative_args:
        args["drafter"]["speculative_args"] = speculative_args
    return args


def spec_of(args):
    return Config.model_validate(args).engine_spec()


@pytest.mark.parametrize(
    ("engine_args", "speculative_args", "left_to_us"),
    [
        ({}, {}, [ATTENTION, LOCAL_ARGMAX]),
        ({"attention_backend": TRITON}, {}, [ATTENTION, LOCAL_ARGMAX]),  # DFlash does not inherit
        ({"attention_backend": "auto"}, {}, [LOCAL_ARGMAX]),
        ({"attention_config": {"backend": "AUTO"}}, {}, [LOCAL_ARGMAX]),
        ({"attention_config": '{"backend": "auto"}'}, {}, [LOCAL_ARGMAX]),
        ({"attention_config.backend": "auto"}, {}, [LOCAL_ARGMAX]),
        ({}, {"attention_backend": "auto"}, [LOCAL_ARGMAX]),
        ({}, {"use_local_argmax_reduction": False}, [ATTENTION]),
        ({"attention_backend": "auto"}, {"use_local_argmax_reduction": True}, None),
        ({"worker_cls": "my.Worker"}, {}, None),
    ],
)
def test_a_users_choice_wins_and_peers_get_the_same(
    models, engine_args, speculative_args, left_to_us
):
    spec = spec_of(on("MI355X", models, "dflash", speculative_args, **engine_args))
    ours, own = paceline_options(spec), engine_args.get("worker_cls")
    assert (ours.get(KEY), ours["worker_cls"]) == (left_to_us, own or GPU_WORKER)
    for k in (0, 3):
        peer = plain_options(spec, k)
        assert peer.get(KEY) == left_to_us
        assert peer.get("worker_cls") == (ROCM_WORKER if left_to_us else own)
    assert Arguments().parse(peer).additional_config.get(ROCM_KEY) == left_to_us


@pytest.mark.parametrize("k", [0, 3])
def test_a_benchmark_says_which_peers_have_our_backends(models, tmp_path, k):
    path = write_config(tmp_path, on("MI355X", models, "eagle3"))
    (app,) = read_config_file(path).apps
    ours = "Paceline's attention backends for AMD"
    assert ours in arms.paceline(path, app).has
    assert ours in arms.plain(app, k, {}).has
    stock = arms.plain(app, k, {"attention_backend": "auto"})
    assert ours not in stock.has
    assert f'"{ATTENTION}"' not in " ".join(stock.launch().command)
    assert f'"{ATTENTION}"' in " ".join(arms.plain(app, k, {}).launch().command)


@pytest.mark.parametrize(
    ("accelerator", "speculate"), [("H100", True), ("cpu", True), ("MI355X", False)]
)
def test_other_engines_are_left_alone(models, accelerator, speculate):
    spec = spec_of(on(accelerator, models, "eagle3", speculate=speculate))
    assert KEY not in paceline_options(spec)
    assert not {KEY, "worker_cls"} & plain_options(spec, 3).keys()


@pytest.mark.parametrize(("accelerator", "ranked"), [("MI300X", True), ("H100", False)])
def test_a_separate_drafter_goes_by_its_own_accelerator(models, accelerator, ranked):
    args = on("MI355X", models, "separate")
    args["drafter"]["accelerator"] = accelerator
    options = drafter_options(Config.model_validate(args).drafter_spec())
    assert (ATTENTION in options.get(KEY, ())) == ranked
    assert (options.get("worker_cls") == ROCM_WORKER) == ranked


@cache
def choices(arch):
    return in_a_process("as_rocm", job="choices", arch=arch)


INSTINCT = ["gfx950", pytest.param("gfx942", marks=pytest.mark.extended)]


@pytest.mark.parametrize("arch", INSTINCT)
@pytest.mark.parametrize(("aiter", "causal"), [("off", TRITON), ("on", UNIFIED)])
def test_layers_leave_rocm_attn_for_a_kernel_that_suits_them(arch, aiter, causal):
    found = choices(arch)[aiter]
    for layer in ("plain", "wide", "windowed", "block of 128", "fp8"):
        assert found[layer] == [ROCM, causal], layer  # vLLM's own choice, and then ours
    assert found["non-causal"] == [ROCM, TRITON]
    for layer in ("named", "e5m2", "encoder"):
        assert found[layer] == [ROCM, ROCM], layer
    for layer in ("sinks", "MLA"):
        assert found[layer][0] == found[layer][1] not in (ROCM, None), layer


@pytest.mark.parametrize("arch", INSTINCT)
def test_no_layer_loses_its_backend_and_only_rocm_attn_is_replaced(arch):
    for aiter, better in (("off", {TRITON}), ("on", {TRITON, UNIFIED})):
        changed = {
            (theirs, ours) for theirs, ours in choices(arch)[aiter]["grid"] if theirs != ours
        }
        assert changed == {(ROCM, name) for name in better}


@pytest.mark.extended
def test_older_gpus_keep_vllms_choice():
    grid = choices("gfx90a")["on"]["grid"]
    assert [ROCM, ROCM] in grid
    assert all(theirs == ours for theirs, ours in grid)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("pair", "plain"), [("dflash", False), ("dflash", True), ("dspark", False), ("eagle3", False)]
)
def test_target_and_drafter_run_on_tritons_kernel(models, pair, plain):
    args = on("MI355X", models, pair, **CRAMPED)
    usual = in_a_process("as_rocm", job="serve", args=args, plain=plain)
    found = in_a_process("as_rocm", job="serve", args=args, plain=plain, on_rocm=True)
    assert found["target"] == found["drafter"] == [TRITON] != usual["target"]
    assert found["tokens"] == usual["tokens"]
    assert found["accepted"] == usual["accepted"]
    assert found["accepted"][0] > 0


@pytest.mark.extended
@pytest.mark.parametrize("pair", ["eagle3", "dflash", "draft_model"])
def test_ranks_draft_the_same_by_local_argmax(models, pair):
    def run(**speculative_args):
        args = on("MI355X", models, pair, speculative_args, **CRAMPED)
        args["target"]["tensor_parallel_size"] = 2
        return in_a_process("as_rocm", job="serve", args=args)

    local, gathered = run(), run(use_local_argmax_reduction=False)
    assert local["local_argmaxes"] > gathered["local_argmaxes"] == 0
    assert (local["tokens"], local["accepted"]) == (gathered["tokens"], gathered["accepted"])
    assert local["accepted"][0] > 0


def model_class(name):
    (path,) = (
        path
        for path in (Path(vllm.__file__).parent / "model_executor/models").glob("*.py")
        if re.search(rf"^class {name}\(", path.read_text(), re.M)
    )
    return pkgutil.resolve_name(f"vllm.model_executor.models.{path.stem}:{name}")


@pytest.fixture(scope="module")
def eagle3_config(models):
    return gpu_config(models)[2]


def uses_local_argmax(config, name="Eagle3LlamaForCausalLM", ranks=2, drafted_vocabulary=8):
    model = object.__new__(model_class(name))
    vars(model)["lm_head"] = SimpleNamespace(tp_size=ranks, org_vocab_size=8)
    vars(model)["logits_processor"] = SimpleNamespace(scale=1, org_vocab_size=drafted_vocabulary)
    speculator = SimpleNamespace(model=model, use_local_argmax_reduction=False)
    runner = SimpleNamespace(speculator=speculator)
    reduce_argmax_locally(SimpleNamespace(vllm_config=config, model_runner=runner))
    assert hasattr(model, "get_top_tokens") or not speculator.use_local_argmax_reduction
    return speculator.use_local_argmax_reduction


def test_local_argmax_is_used_only_where_it_drafts_the_same(eagle3_config, monkeypatch):
    assert all(uses_local_argmax(eagle3_config, name) for name in PLAIN_HEADS)
    for name in ("Gemma4MTP", "MiMoMTP"):
        assert not uses_local_argmax(eagle3_config, name)
    assert not uses_local_argmax(eagle3_config, ranks=1)
    assert not uses_local_argmax(eagle3_config, drafted_vocabulary=6)
    speculation = eagle3_config.speculative_config
    for owner, key, value in (
        (speculation, "draft_sample_method", "probabilistic"),
        (speculation, "enable_adaptive_verification", True),
        (speculation, "method", "dspark"),
        (eagle3_config, "lora_config", True),
    ):
        with monkeypatch.context() as changed:
            changed.setitem(vars(owner), key, value)
            assert not uses_local_argmax(eagle3_config), key
