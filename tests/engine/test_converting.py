"""Commands and `ray.serve.llm` configs become configs, through vLLM's own parser."""

import json
import textwrap

import pytest
import yaml

from drafting.engine.arguments import Arguments
from drafting.engine.flag_parser import FlagParser
from drafting.engine.options import paceline_options
from drafting.engine.support import flags
from drafting.engine.support.old_flags import MOVED, OLD_OPTIONS
from drafting.engine.versions import vllm_release
from drafting.errors import PacelineError
from serve.config.file import read_config_file
from serve.config.from_vllm import convert, servers
from tests.servers import paceline


@pytest.fixture(scope="module")
def parser():
    return FlagParser()


@pytest.fixture(scope="module")
def arguments():
    return Arguments()


@pytest.fixture(autouse=True)
def _in_this_process(parser, monkeypatch, tmp_path):
    def ask(_module, question):
        return json.loads(json.dumps(parser.answer(json.loads(json.dumps(question)))))

    monkeypatch.setattr(servers, "ask_vllm", ask)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sound(arguments, tmp_path):
    """Converts, and proves that Ray, Paceline and vLLM's parser take the result."""

    def convert_and_check(command, accelerator=None):
        text, notes = convert(command, accelerator)
        (tmp_path / "out.yaml").write_text(text)
        file = read_config_file(tmp_path / "out.yaml")
        assert file.faults == []
        for app in file.apps:
            assert arguments.faults(paceline_options(app.config.engine_spec())) == []
        assert not any("refuses" in note for note in notes)
        return file.document, "\n".join(notes)

    return convert_and_check


def args_of(document):
    return document["applications"][0]["args"]


def checkpoint(folder, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))


COMMAND = """
# from the wiki
export VLLM_ROCM_USE_AITER=1; HF_TOKEN=hf_secret HIP_VISIBLE_DEVICES=0,1 \\
vllm serve Qwen/Qwen3-8B -tp 2 --port=9000 --trust-remote-code --no-enable-prefix-caching \\\r
  --api-key secret --served-model-name a 7 --attention-config.backend TRITON_ATTN -O3 \\
  --max-model-len -1 --speculative-config '{"model": "z-lab/Qwen3-8B-DFlash-b16",
  "num_speculative_tokens": 7, "attention_backend": "TRITON_ATTN"}' 2>&1 | tee log
"""


def test_a_vllm_command_line_becomes_a_config():
    text, notes = convert(COMMAND, None)
    document = yaml.safe_load(text)
    (app,) = document["applications"]
    assert document["http_options"] == {"host": "127.0.0.1", "port": 9000}
    assert app["runtime_env"] == {"env_vars": {"VLLM_ROCM_USE_AITER": "1"}}
    assert app["args"] == {
        "target": {
            "model": "Qwen/Qwen3-8B",
            "accelerator": "MI355X",
            "tensor_parallel_size": 2,
            "engine_args": {
                "trust_remote_code": True,
                "enable_prefix_caching": False,
                "served_model_name": ["a", "7"],
                "attention_config": {"backend": "TRITON_ATTN"},
                "optimization_level": 3,
                "max_model_len": -1,
            },
        },
        "drafter": {
            "method": "dflash",
            "model": "z-lab/Qwen3-8B-DFlash-b16",
            "num_speculative_tokens": 7,
            "speculative_args": {"attention_backend": "TRITON_ATTN"},
        },
    }
    assert "secret" not in text + str(notes)
    assert len(notes) == 3


def test_comments_and_later_lines_of_a_script_are_no_arguments():
    text, _ = convert("vllm serve m --served-model-name a # prod\necho done", "cpu")
    assert yaml.safe_load(text)["applications"][0]["args"]["target"]["engine_args"] == {
        "served_model_name": "a"
    }


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("ls -l", "no `vllm serve`"),
        ("vllm serve --port 1", "no model"),
        ("vllm serve $MODEL", r"\$MODEL is a shell variable"),
        ("vllm serve $(pwd)/m", "shell variable or command"),
        ("vllm serve m --seed 1 --seed 2", "seed once"),
        ("vllm serve m --seed '1", "quotes"),
        ("vllm serve m --speculative-config {method:mtp}", "not JSON"),
        ("""vllm serve m -sc '{"method": "medusa"}'""", r"drafter\.method"),
    ],
)
def test_command_lines_that_cannot_be_converted(command, told):
    with pytest.raises(PacelineError, match=told):
        convert(command, None)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("m --max-model 32k --gpu-mem .9", {"max_model_len": 32000, "gpu_memory_utilization": 0.9}),
        ("--seed 1 --trust-remote-code m", {"seed": 1, "trust_remote_code": True}),
        ("--MAX_NUM_SEQS=8 --model m --max-num-seqs 8", {"max_num_seqs": 8}),
        ("m -q fp8 -dp 2 --revision 1e5", {"quantization": "fp8", "data_parallel_size": 2,
                                           "revision": "1e5"}),
        ("m --enable-chunked-prefill False", {"enable_chunked_prefill": False}),
        ("m -cc.custom_ops+=all -cc '{\"mode\": 3}'",
         {"compilation_config": {"mode": 3, "custom_ops": ["all"]}}),
        ("m --quantization None --tokenizer None", {"tokenizer": "None"}),
        ("m --middleware a.b --middleware c.d", {"middleware": ["a.b", "c.d"]}),
        ("m --chat-template '{{ messages }}'", {"chat_template": "{{ messages }}"}),
    ],
)  # fmt: skip
def test_options_are_read_as_vllm_reads_them(sound, words, expected):
    target = args_of(sound(f"vllm serve {words}")[0])["target"]
    assert (target["model"], target["engine_args"]) == ("m", expected)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--swap-space 4 --device cuda --enable-reasoning --task generate", {}),
        ("--disable-async-output --swap 4 --no-enable-lora-bias", {}),
        ("--task embed", {"runner": "pooling", "convert": "embed"}),
        ("--guided-decoding-backend xgrammar",
         {"structured_outputs_config": {"backend": "xgrammar"}}),
        ("--disable-mm-preprocessor-cache --limit-mm-per-prompt image=2,video=0",
         {"mm_processor_cache_gb": 0, "limit_mm_per_prompt": {"image": 2, "video": 0}}),
        ("""-O '{"level": 3, "full_cuda_graph": true, "use_inductor": true}'""",
         {"compilation_config": {"mode": 3, "cudagraph_mode": "FULL"}}),
        ("--attention_config.use_fp4_indexer_cache=True",
         {"attention_config": {"indexer_kv_dtype": "mxfp4"}}),
        ("-ac.use_fp4_indexer_cache False", {"attention_config": {}}),
        ("-O.pass_config.enable_noop true",
         {"compilation_config": {"pass_config": {"eliminate_noops": True}}}),
    ],
)  # fmt: skip
def test_options_of_earlier_releases_are_rewritten_or_left_out_with_a_note(sound, words, expected):
    document, notes = sound(f"vllm serve m {words}")
    assert args_of(document)["target"]["engine_args"] == expected
    assert "no longer has" in notes


def test_the_tables_of_options_agree_with_this_vllm(parser):
    known = {action.dest for action in parser._parser._actions}
    assert not known & set(OLD_OPTIONS)
    assert {new.partition(".")[0] for new in MOVED.values()} <= known
    assert {*flags.RAYS_OPTIONS, *flags.SHORT_FLAGS.values()} <= known
    for release, own in flags.ONLY_IN.items():
        assert known & set(own) == (set(own) if release == vllm_release() else set())


def test_rope_scaling_keeps_the_models_own_base(sound, tmp_path):
    command = """vllm serve m --rope-scaling '{"rope_type": "yarn", "factor": 4}'"""
    assert "add the rope_theta" in sound(command)[1]
    checkpoint(tmp_path / "m", rope_theta=1e6)
    assert args_of(sound(command)[0])["target"]["engine_args"] == {
        "hf_overrides": {"rope_parameters": {"rope_type": "yarn", "factor": 4, "rope_theta": 1e6}}
    }


def test_what_check_would_refuse_here_is_written_with_a_warning():
    other = next(own[0] for release, own in flags.ONLY_IN.items() if release != vllm_release())
    text, notes = convert(f"VLLM_NO_SUCH=1 vllm serve m --dtype fp7 --{other}", None)
    assert args_of(yaml.safe_load(text))["target"]["engine_args"] == {"dtype": "fp7", other: True}
    for told in ("engine_args.dtype: is 'fp7'", f"{other}: only vLLM", "not read VLLM_NO_SUCH"):
        assert told in "\n".join(notes)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("--tensor-paralel-size 2", "did you mean --tensor-parallel-size"),
        ("--tp 2", "did you mean -tp"),
        ("--frobnicate", "no option --frobnicate; remove it"),
        ("--max 2", "ambiguous.*write it in full"),
        ("--seed", "--seed has no value"),
        ("-cc.mode", "-cc.mode has no value"),
        ("--seed 1 2", "'2' belongs to no option"),
        ("--num-speculative-tokens 3", "without a drafter"),
        ("--speculative-model a -sc.model b", "keep one"),
        ("-sc.method eagle -sc.model head", "EAGLE-1 and 2 are not supported"),
        ("--speculative-model o/EAGLE-chat", "EAGLE-1 and 2 are not supported"),
    ],
)
def test_options_that_no_release_takes_are_refused_with_a_cure(words, told):
    with pytest.raises(PacelineError, match=told):
        convert(f"vllm serve m {words}", None)


def test_a_file_of_options_lies_under_the_command_line(sound, tmp_path):
    (tmp_path / "o.yaml").write_text(
        "model: other\ntensor-parallel: 4\nmax_model_len: 64\nno-enable-prefix-caching: true\n"
        "trust-remote-code: false\nserved-model-name: [a, b]\nport: 9\napi-key: secret\n"
        """speculative-config: '{"method": "mtp"}'\nswap-space: 4\n"""
    )
    document, notes = sound("vllm serve m --max-model-len 128 --config o.yaml")
    assert document["http_options"]["port"] == 9
    assert args_of(document)["drafter"] == {"method": "mtp"}
    assert args_of(document)["target"] == {
        "model": "m",
        "accelerator": "MI355X",
        "tensor_parallel_size": 4,
        "engine_args": {
            "max_model_len": 128,
            "enable_prefix_caching": False,
            "trust_remote_code": False,
            "served_model_name": ["a", "b"],
        },
    }
    assert "secret" not in notes


@pytest.mark.parametrize(
    ("words", "stages", "engine_args"),
    [
        ("-tp 2 -pp 2", None, {"pipeline_parallel_size": 2}),
        ("-tp 8 -pp 2", 2, {}),
        ("-pp 2 --nnodes $NODES", 2, {}),
        ("-tp 2 -pp 2 --distributed-executor-backend ray", 2, {}),
        ("-pp 2 --nnodes 2 --node-rank 0 --master-addr 127.0.0.1 --api-server-count 2", 2, {}),
    ],
)
def test_stages_that_spanned_nodes_still_do(sound, words, stages, engine_args):
    target = args_of(sound(f"vllm serve m {words}")[0])["target"]
    assert (target.get("pipeline_parallel_size"), target["engine_args"]) == (stages, engine_args)


@pytest.mark.parametrize(
    ("words", "method", "model", "further"),
    [
        ("--speculative-model d --speculative-draft-tensor-parallel-size 1", "draft_model", "d",
         {"draft_tensor_parallel_size": 1}),
        ("--speculative_model [ngram] --ngram_prompt_lookup_max 4", "ngram", None,
         {"prompt_lookup_max": 4}),
        ("--speculative-model o/EAGLE3-m --speculative-disable-by-batch-size 8", "eagle3",
         "o/EAGLE3-m", None),
        ("--speculative-model d --speculative-method eagle3 -spec-draft-tp 1", "eagle3", "d",
         {"draft_tensor_parallel_size": 1}),
        ("--spec-model head", "dflash", "head", None),
        ("-sc.method deepseek_mtp", "mtp", None, None),
        ("-sc.method ngram_gpu -sc.disable_by_batch_size 4", "ngram", None, None),
        ("-sc.method suffix -sc.suffix_decoding_max_tree_depth 8", "lookup", None, None),
    ],
)  # fmt: skip
def test_speculation_in_any_spelling_becomes_the_drafter(
    sound, tmp_path, words, method, model, further
):
    checkpoint(tmp_path / "head", architectures=["DFlashDraftModel"])
    args = args_of(sound(f"vllm serve m {words} --num-speculative-tokens 4")[0])
    given = {"method": method, "model": model, "speculative_args": further}
    assert args["drafter"] == {k: v for k, v in given.items() if v} | {"num_speculative_tokens": 4}
    assert args["target"]["engine_args"] == {}


@pytest.mark.parametrize(
    ("kind", "words"),
    [("eagle3", ""), ("dflash", "-sc.num_speculative_tokens 2"), ("dflash2", "-sc.method mtp")],
)
def test_a_speculators_checkpoint_drafts_for_its_verifier_as_in_vllm(sound, tmp_path, kind, words):
    from vllm.transformers_utils.config import maybe_override_with_speculators

    checkpoint(
        tmp_path / "s",
        speculators_model_type=kind,
        transformer_layer_config={},
        speculators_config={
            "verifier": {"name_or_path": "o/target"},
            "proposal_methods": [{"speculative_tokens": 3}],
        },
    )
    key, _, value = words.removeprefix("-sc.").partition(" ")
    given = {key: yaml.safe_load(value)} if key else None
    target, _, drafter = maybe_override_with_speculators("s", None, False, None, given)
    args = args_of(sound(f"vllm serve s {words}")[0])
    assert (args["target"]["model"], args["drafter"]) == (target, drafter)
    assert args["target"]["engine_args"] == {"served_model_name": "s"}


@pytest.mark.parametrize(
    ("layers", "drafter"), [(1, {"method": "mtp"}), (0, {"method": "draft_model", "model": "m"})]
)
def test_a_target_named_as_its_own_drafter_uses_its_mtp_layers(sound, tmp_path, layers, drafter):
    checkpoint(tmp_path / "m", num_nextn_predict_layers=layers)
    assert args_of(sound("vllm serve m -sc.model m")[0])["drafter"] == drafter


def test_a_model_out_of_reach_is_converted_with_a_note(sound):
    document, notes = sound("vllm serve o/unseen")
    assert args_of(document)["target"]["model"] == "o/unseen"
    assert "o/unseen cannot be read from here" in notes


RAY_LLM = """\
http_options: {port: 9000}
applications:
  - name: llms
    route_prefix: /api
    import_path: ray.serve.llm:build_openai_app
    runtime_env: {env_vars: {A: app, B: app}, pip: [x]}
    args:
      ingress_deployment_config: {num_replicas: 2}
      llm_configs:
        - model_loading_config: {model_id: Big.1, model_source: o/big, tokenizer_source: o/t}
          accelerator_type: AMD-Instinct-MI300X-OAM
          runtime_env: {env_vars: {B: 1, HF_TOKEN: secret}}
          lora_config: {dynamic_lora_loading_path: "s3://b"}
          engine_kwargs:
            tensor_parallel_size: 2
            enforce_eager: false
            swap_space: 4
            speculative_config: {method: ngram, num_speculative_tokens: 3}
          deployment_config:
            max_ongoing_requests: 64
            autoscaling_config: {min_replicas: 0, max_replicas: 4, target_ongoing_requests: 8}
        - models/small.yaml
  - {name: other, route_prefix: /other, import_path: "other:app"}
"""
SMALL = "model_loading_config: {model_id: o/small}\ndeployment_config: {num_replicas: 2}\n"


@pytest.mark.parametrize("in_ray_service", [False, True])
def test_ray_serve_llms_models_become_applications_behind_a_gateway(
    sound, tmp_path, in_ray_service
):
    service = "kind: RayService\nspec:\n  serveConfigV2: |\n" + textwrap.indent(RAY_LLM, "    ")
    (tmp_path / "old/models").mkdir(parents=True)
    (tmp_path / "old/models/small.yaml").write_text(SMALL)
    (tmp_path / "old/serve.yaml").write_text(service if in_ray_service else RAY_LLM)
    document, notes = sound("old/serve.yaml")
    gateway, big, small, other = document["applications"]
    assert document["http_options"] == {"port": 9000}
    assert other == yaml.safe_load(RAY_LLM)["applications"][1]
    assert gateway == {
        "name": "llms",
        "route_prefix": "/api",
        "import_path": "serve.app:gateway",
        "args": {"applications": ["big-1", "small"]},
    }
    assert big["runtime_env"] == {"pip": ["x"], "env_vars": {"A": "app", "B": "1"}}
    assert big["args"] == {
        "target": {
            "model": "o/big",
            "accelerator": "AMD-Instinct-MI300X-OAM",
            "tensor_parallel_size": 2,
            "replicas": {"min": 1, "max": 4},
            "engine_args": {
                "enforce_eager": False,
                "served_model_name": "Big.1",
                "tokenizer": "o/t",
            },
        },
        "drafter": {"method": "ngram", "num_speculative_tokens": 3},
    }
    assert (small["args"]["target"]["model"], small["args"]["target"]["replicas"]) == ("o/small", 2)
    assert small["runtime_env"]["env_vars"] == {"A": "app", "B": "app"}
    for left_out in (
        *("ingress_deployment_config", "lora_config", "max_ongoing_requests", "HF_TOKEN"),
        *("target_ongoing_requests", "min_replicas", "swap_space"),
    ):
        assert left_out in notes


def test_stages_of_ray_serve_llm_may_still_span_nodes(sound):
    sizes = "engine_kwargs: {tensor_parallel_size: 4, pipeline_parallel_size: 2}"
    target = args_of(sound(SMALL + sizes)[0])["target"]
    assert (target["pipeline_parallel_size"], target["engine_args"]) == (2, {})


def test_the_keys_of_ray_serve_llms_first_releases_convert(sound):
    document, _ = sound(SMALL + "llm_engine: VLLMEngine\ntensor_parallelism: {degree: 4}")
    assert args_of(document)["target"]["tensor_parallel_size"] == 4


APPLICATION = "applications: [args: {llm_configs: [model_loading_config: {model_id: m}]}]"


def test_an_anyscale_service_keeps_its_variables_and_loses_its_own_keys(sound):
    document, notes = sound(f"name: s\nimage_uri: i\nenv_vars: {{A: '1'}}\n{APPLICATION}")
    assert document["applications"][0]["runtime_env"] == {"env_vars": {"A": "1"}}
    assert "left out name, image_uri" in notes


@pytest.mark.parametrize("above", ["", "spec:\n"])
def test_an_excerpt_of_a_ray_service_converts(sound, above):
    document, _ = sound(f"{above}  serveConfigV2: |\n    {APPLICATION}")
    assert args_of(document)["target"]["model"] == "m"


def test_one_model_needs_no_gateway(sound):
    (app,) = sound(SMALL + "accelerator_type: L4", "MI300X")[0]["applications"]
    assert (app["import_path"], app["args"]["target"]["accelerator"]) == (
        "serve.app:build",
        "MI300X",
    )


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("llm_configs: []", "list 1 to 256 models"),
        ("llm_configs: [7]", "a model's config, or its file's name"),
        ("llm_configs: [none.yaml]", "cannot read none.yaml"),
        ("model_loading_config: {}", "model_id is missing"),
        (SMALL + "engine_kwargs: [1]", "engine_kwargs is"),
        (SMALL + "engine_kwargs: {max_modl_len: 1}", "did you mean --max-model-len"),
        (SMALL + "accelerator_type: Z9", "target.accelerator"),
        ("import_path: ray.serve.llm:build_pd_openai_app\nargs: {decode_config: {}}", "prefill"),
        ("services: {}", "neither a ray.serve.llm config"),
    ],
)
def test_ray_serve_llm_configs_that_cannot_be_converted(text, told):
    with pytest.raises(PacelineError, match=told):
        convert(text, None)


def test_the_command_asks_vllm_in_a_process_of_its_own(tmp_path):
    checkpoint(tmp_path / "m")
    command = "docker run vllm/vllm-openai-rocm --max-num-se 8 m"
    done = paceline("init", "--from-vllm", command, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    (app,) = read_config_file(tmp_path / "config.yaml").apps
    assert app.config.target.engine_args == {"max_num_seqs": 8}
