"""Options through vLLM's own parser."""

import re
import shutil

import pytest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from drafting.engine.drafter.options import drafter_options
from drafting.engine.options import SCHEDULER, paceline_options
from drafting.engine.process import option_faults
from drafting.engine.versions import release
from serve.cli.check import check_file
from serve.cli.init import list_recipes
from serve.config.file import read_config_file
from tests.engine.test_gpu_path import gpu_config
from tests.servers import ROOT, paceline, write_config
from tests.tiny import PAIRS, args_for


@pytest.mark.parametrize(
    "path", [ROOT / "config.yaml", *list_recipes().values()], ids=lambda p: p.stem
)
@pytest.mark.usefixtures("vllm_here")
def test_recipes_pass_the_offline_check_and_vllms_parser(path, arguments):
    config = check_file(path, offline=True).apps[0].config
    parsed = arguments.parse(paceline_options(config.engine_spec()))
    assert parsed.model == config.target.model
    if config.drafter_spec():
        assert arguments.parse(drafter_options(config.drafter_spec())).model == config.drafter.model
    assert parsed.speculative_config["num_speculative_tokens"] == config.drafter.max_k
    assert parsed.speculative_config.items() >= config.drafter.speculative_args.items()


def test_the_recipes_parsers_are_in_vllms_registries():
    apps = [read_config_file(path).apps[0] for path in list_recipes().values()]
    for option, find in (
        ("tool_call_parser", ToolParserManager.get_tool_parser),
        ("reasoning_parser", ReasoningParserManager.get_reasoning_parser),
    ):
        names = {app.config.target.engine_args.get(option) for app in apps} - {None}
        assert len(names) >= 4
        assert all(isinstance(find(name), type) for name in names)


@pytest.mark.parametrize("pair", ["eagle3", "dflash", "dspark", "gemma4_mtp", "draft_model"])
def test_vllm_treats_a_drafter_with_few_positions_as_check_says(models, tmp_path_factory, pair):
    if pair == "dspark" and release().has_v1_runner:
        pytest.skip("on a CPU, this vLLM refuses DSpark as it builds the config")
    shelf = shutil.copytree(models, tmp_path_factory.mktemp("shelf") / "models")
    method, path = (
        args_for(shelf, pair)["drafter"]["method"],
        shelf / PAIRS[pair][2] / "config.json",
    )
    path.write_text(re.sub(r'(max_position_embeddings": )\d+', r"\g<1>1024", path.read_text()))
    config = gpu_config(shelf, pair, max_model_len=2048)[2]
    positions = config.speculative_config.draft_model_config.hf_text_config.max_position_embeddings
    stretched = method in release().stretched_drafters
    assert positions == (2048 if stretched else 1024)
    shortened = release().shortens_context_to_drafter and not stretched
    assert config.model_config.max_model_len == (1024 if shortened else 2048)


def test_every_shape_of_option_arrives(arguments):
    parsed = arguments.parse(
        {
            "enable_prefix_caching": False,
            "served_model_name": ["a", "b"],
            "allowed_origins": ["http://a"],
            "middleware": ["a.b", "c.d"],
            "max_model_len": "4K",
            "hf_overrides": {"Key": 1},
            "hf_overrides.other": [2],
            "dtype": "Float32",
        }
    )
    assert parsed.enable_prefix_caching is False
    assert (parsed.served_model_name, parsed.allowed_origins) == (["a", "b"], ["http://a"])
    assert parsed.middleware == ["a.b", "c.d"]
    assert (parsed.max_model_len, parsed.dtype) == (4096, "float32")
    assert parsed.hf_overrides == {"Key": 1, "other": [2]}


@pytest.mark.parametrize(
    ("options", "key", "told"),
    [
        ({"max_model_lne": 1}, "max_model_lne", "'max_model_len'"),
        ({"max_model": 1}, "max_model", "'max_model_len'"),
        ({"dtype": "flaot32"}, "dtype", "'float32'"),
        ({"tool_call_parser": "qwen3xml"}, "tool_call_parser", "'qwen3_xml'"),
        ({"max_num_seqs": "many"}, "max_num_seqs", "many"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization", "1"),
        ({"enforce_eager": "sure"}, "enforce_eager", "true or false"),
        ({"compilation_config": {"mdoe": 1}}, "compilation_config", "mdoe"),
        ({"enable_auto_tool_choice": True}, "engine_args", "tool-call-parser"),
        ({"lora_modules": ["a=b"]}, "lora_modules", "enable_lora"),
        ({"speculative_config": {"prompt_lookup_mx": 2}}, "lookup_mx", "'prompt_lookup_max'"),
        ({"speculative_config": {"prompt_lookup_max": 0}}, "args.prompt_lookup_max", "1"),
    ],
)
def test_wrong_options(arguments, options, key, told):
    (fault,) = arguments.faults(options)
    assert fault.key.endswith(key)
    assert told in fault.message


@pytest.mark.extended
def test_a_vllm_that_needs_the_plugin_says_when_it_is_left_out(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    found = option_faults({"scheduler_cls": SCHEDULER})
    expected = [True] * release().takes_custom_methods
    assert ["add paceline to VLLM_PLUGINS" in fault.message for fault in found] == expected


@pytest.mark.extended
def test_run_refuses_every_fault_before_it_starts_anything(models, tmp_path):
    args = args_for(models, "eagle3", max_model_lne=5)
    args["target"]["replica"] = 2
    args["drafter"]["method"] = "dflash"
    done = paceline("run", write_config(tmp_path, args))
    assert done.returncode == 1
    for told in ("'max_model_len'", "'replicas'", "set method: eagle3", "3 faults"):
        assert told in done.stderr
    assert "Traceback" not in done.stderr
    assert "Starting" not in done.stdout
