import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.serve.exceptions import RayServeException

from cluster.placement.options import require_room
from drafting.engine.cpu.environment import cpu_environment
from drafting.engine.options import SOURCES_KEY, merge_dotted, paceline_options
from drafting.engine.versions import version_faults
from drafting.environment import CHECKED
from drafting.errors import PacelineError
from serve.app import build
from serve.config.file import read_config_file
from serve.config.validation import read_args
from tests.servers import ROOT

DEFAULT = (ROOT / "config.yaml").read_text()


def read(tmp_path, text):
    path = tmp_path / "config.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_config_file(path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + DEFAULT.replace("\n", "\r\n\r\n"),
        DEFAULT.encode("utf-16"),
        DEFAULT.replace("lookup:", "Lookup:").replace("history: shared", "History: SHARED"),
        DEFAULT.replace("target:", "Target:").replace("max_model_len", "--Max-Model-Len"),
        DEFAULT.replace("draft_model", "Draft-Model").replace(
            "accelerator: cpu", "ACCELERATOR: CPU"
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    file = read(tmp_path, text)
    assert file.faults == []
    assert file.apps[0].config == read(tmp_path, DEFAULT).apps[0].config


@pytest.mark.parametrize(
    ("old", "new", "key", "cure"),
    [
        ("method: draft_model", "method: egale3", "drafter.method", "'eagle3'"),
        ("replicas: 1", "replica: 1", "target.replica", "'replicas'"),
        ("replicas: 1", "replicas: yes", "target.replicas", "integer"),
        ("accelerator: cpu", "accelerator: MI335X", "target.accelerator", "did you mean 'MI3"),
        ("history: shared", "history: public", "drafter.lookup.history", "salted"),
        ("history: shared", "max_token: 9", "drafter.lookup.max_token", "'max_tokens'"),
        ("history: shared", "max_tokens: 65", "drafter.lookup.max_tokens", "64"),
        ("tokens: 7", "tokens: 100", "drafter.num_speculative_tokens", "64"),
        ("enabled: true", "lengths: [0, 9]", "autotune.lengths", "num_speculative_tokens"),
        ("max_model_len: 4096", "api_key: abc", "target.engine_args.api_key", "VLLM_API_KEY"),
        ("max_model_len: 4096", "port: 1", "target.engine_args.port", "http_options"),
        ("http_options:", "HTTP_options:", "HTTP_options", "'http_options'"),
        ("port: 8000", "prot: 8000", "http_options.prot", "'port'"),
        ("port: 8000", "port: high", "http_options.port", "integer"),
        ("- name: chat", "- nmae: chat", "applications.0.nmae", "'name'"),
        ("replicas: 1", "tensor_parallel_size: 2", "tensor_parallel_size", "twice"),
        ("replicas: 1", "Tensor-Parallel-Size: 2", "tensor_parallel_size", "again"),
        ("- name: chat", "- runtime_env: {env_var: {}}", "runtime_env.env_var", "'env_vars'"),
        ("- name: chat", "- deployments: [{name: target}]", "deployments.0.name", "'Target'"),
        (
            "- name: chat",
            "- deployments: [{name: Target, replicas: 2}]",
            "replicas",
            "num_replicas",
        ),
    ],
)
def test_a_fault_names_its_line_its_key_and_the_cure(tmp_path, old, new, key, cure):
    (fault,) = read(tmp_path, DEFAULT.replace(old, new)).faults
    assert fault.key.endswith(key)
    assert cure in fault.message
    assert fault.line == DEFAULT[: DEFAULT.index(old)].count("\n") + 1


@pytest.mark.parametrize(
    ("target", "drafter", "key"),
    [
        ({}, {"lookup": {"enabled": False}}, "drafter.lookup.enabled"),
        ({}, {"model": "m"}, "drafter.model"),
        ({}, {"speculative_args": {"prompt_lookup_min": 2}}, "drafter.speculative_args"),
        ({"pipeline_parallel_size": 2}, {}, "drafter.method"),
    ],
)
def test_what_lookup_alone_rules_out(target, drafter, key):
    target = {"model": "m", "accelerator": "MI355X", **target}
    _, faults = read_args({"target": target, "drafter": {"method": "lookup", **drafter}})
    assert [fault.key for fault in faults] == [key]


@pytest.mark.parametrize(
    ("args", "chooses"),
    [
        ({}, True),
        ({"draft_sample_method": "probabilistic"}, False),
        ({"rejection_sample_method": "synthetic"}, False),
        ({"enable_adaptive_verification": True}, False),
    ],
)
def test_drafts_are_exchanged_only_where_verification_stays_exact(args, chooses):
    drafter = {"method": "eagle3", "model": "d", "speculative_args": args}
    config, _ = read_args({"target": {"model": "m", "accelerator": "MI355X"}, "drafter": drafter})
    options = merge_dotted(paceline_options(config.engine_spec()))
    assert (SOURCES_KEY in options.get("additional_config", {})) == chooses
    assert config.drafter.lookup.history == "salted"


def test_every_fault_is_told_at_once():
    config, faults = read_args(
        {
            "target": {"model": "m", "accelerator": "cpu", "replicas": 0, "colour": "red"},
            "drafter": {"method": "EAGLE-3", "placement": "Separate"},
        }
    )
    keys = {"target.replicas", "target.colour", "drafter.model", "drafter.placement"}
    assert {fault.key for fault in faults} == keys
    assert "hidden states" in faults[-1].message
    assert config.drafter.method == "eagle3"


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("a:\n\tb: 1", "line 2"),
        ("", "paceline init"),
        (b"a: caf\xe9", "UTF-8"),
        ("#" * (2 << 20), "limit of 1 MiB"),
        ("a: &a [*a]", "not usable YAML"),
    ],
    ids=range(5),
)
def test_unreadable_files(tmp_path, text, told):
    with pytest.raises(PacelineError, match=told):
        read(tmp_path, text)


KEYS = ["target", "drafter", "autotune", "model", "accelerator", "method", "lengths"]
junk = st.recursive(
    st.none() | st.integers() | st.sampled_from(["cpu", "ngram", ""]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(KEYS) | st.integers(), inner, max_size=4)
    ),
)


@given(junk)
def test_any_args_give_a_config_or_faults(args):
    config, faults = read_args(args)
    assert config or faults


GPU_TARGET = {"model": "m", "accelerator": "MI355X", "tensor_parallel_size": 4, "replicas": 2}


def test_a_gpu_target_asks_for_its_gpus_on_one_node(monkeypatch):
    monkeypatch.setenv(CHECKED, "1")
    deployment = build({"target": GPU_TARGET})._bound_deployment
    assert (deployment.name, deployment.num_replicas) == ("Target", 2)
    assert deployment.ray_actor_options["num_gpus"] == 4
    assert deployment.ray_actor_options["accelerator_type"] == "AMD-Instinct-MI355X-OAM"
    spec = read_args({"target": GPU_TARGET})[0].engine_spec()
    assert paceline_options(spec)["distributed_executor_backend"] == "mp"


def test_an_override_that_would_drop_the_gpus_is_refused(tmp_path):
    override = "- deployments: [{name: Target, ray_actor_options: {num_cpus: 8}}]"
    text = DEFAULT.replace("- name: chat", override)
    assert read(tmp_path, text).faults == []
    (fault,) = read(tmp_path, text.replace("accelerator: cpu", "accelerator: MI355X")).faults
    assert "num_gpus" in fault.message


def test_gpus_spread_too_thin_are_refused():
    demand = read_args({"target": GPU_TARGET})[0].demands()
    label = {"CPU": 8, "accelerator_type:AMD-Instinct-MI355X-OAM": 1}
    require_room(demand, [{"GPU": 8, **label}])
    with pytest.raises(PacelineError, match="2 x 4 MI355X"):
        require_room(demand, [{"GPU": 3, **label}] * 3 + [{"GPU": 8}])


def test_separate_drafters_take_shares_of_the_gpus_that_are_left(monkeypatch):
    monkeypatch.setenv(CHECKED, "1")
    drafter = {"method": "draft_model", "model": "d", "placement": "separate", "num_gpus": 0.25}
    args = {"target": GPU_TARGET, "drafter": drafter | {"replicas": 4}}
    deployment = build(args)._bound_deployment.init_args[1]._bound_deployment
    assert (deployment.name, deployment.num_replicas) == ("Drafter", 4)
    assert deployment.ray_actor_options["num_gpus"] == 0.25
    node = {"CPU": 8, "accelerator_type:AMD-Instinct-MI355X-OAM": 1}
    require_room(read_args(args)[0].demands(), [node | {"GPU": 9}])
    with pytest.raises(PacelineError, match=r"drafter\.accelerator"):
        require_room(read_args(args)[0].demands(), [node | {"GPU": 8}])


def test_plain_serve_run_gets_the_same_errors():
    with pytest.raises(RayServeException, match=r"target\.accelerator: is missing"):
        build({"target": {"model": "m"}})


def test_another_vllm_is_refused_unless_overridden(monkeypatch):
    assert version_faults("0.32.0+rocm721") == []
    (fault,) = version_faults("0.33.0")
    assert fault.level == "error"
    assert "PACELINE_ALLOW_ANY_VLLM=1" in fault.message
    monkeypatch.setenv("PACELINE_ALLOW_ANY_VLLM", "1")
    assert version_faults("0.33.0")[0].level == "warning"


def test_cores_are_divided_among_replicas_and_ranks():
    bind = "VLLM_CPU_OMP_THREADS_BIND"
    assert cpu_environment({}, {}, [0, 1])["OMP_NUM_THREADS"] == "2"
    assert cpu_environment({}, {}, [0, 1], slot=1, slots=3)["OMP_NUM_THREADS"] == "1"
    assert cpu_environment({}, {}, [0, 1], devices=2)[bind] == "0|1"
    assert cpu_environment({}, {}, list(range(12)), slot=1, slots=2)[bind] == "7,8,9,10,11"
    assert not {bind, "OMP_NUM_THREADS"} & cpu_environment({}, {bind: "1"}, [0, 1]).keys()


def test_dotted_options_join_their_parent():
    options = {"a": '{"b": 1}', "a.c.d": 2}
    assert merge_dotted(options) == {"a": {"b": 1, "c": {"d": 2}}}
