import pytest
import yaml

from benchmarks import sweeps
from drafting.errors import PacelineError
from serve.cli.init import init, list_recipes
from serve.config.file import read_config_file
from serve.config.from_vllm import convert
from tests.servers import paceline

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


def test_there_is_a_recipe_for_each_published_pair_with_its_k():
    published = {}
    for sweep in sweeps.load():
        target, method, _ = sweep.name.split()
        by_rate = max(sweep.lengths, key=lambda k, s=sweep: s.rate(k, sweeps.Phase(1, 32)))
        k = by_rate if method in ("dflash", "dspark") else sweep.lengths[-1]
        published.setdefault((target, "mtp" if "mtp" in method else method), set()).add(k)
    configs = [read_config_file(path).apps[0].config for path in list_recipes().values()]
    on_gpus = {
        (c.target.model, c.drafter.method): c
        for c in configs
        if not c.accelerator.is_cpu and not c.drafter_spec()
    }
    assert len(on_gpus) == 21
    assert on_gpus.keys() == published.keys()
    for pair, config in on_gpus.items():
        assert config.target.accelerator == "MI355X"
        assert config.drafter.max_k == max(published[pair]), pair


def test_a_recipe_moves_to_mi300x_in_one_line(tmp_path):
    init(tmp_path / "c.yaml", "Qwen3-8B-DFlash", None, "mi300x", force=False)
    original = list_recipes()["qwen3-8b-dflash"].read_text().splitlines()
    changed = set((tmp_path / "c.yaml").read_text().splitlines()) - set(original)
    assert [line.strip() for line in changed] == ["accelerator: MI300X"]


def test_init_overwrites_nothing_and_suggests_recipes(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    for words, told in ((["init"], "--force"), (["init", "--recipe", "qwen3-8b-dflsh"], "dflash'")):
        done = paceline(*words, cwd=tmp_path)
        assert done.returncode == 1
        assert told in done.stderr
        assert "Traceback" not in done.stderr
    assert (tmp_path / "config.yaml").read_text() == "mine"
