"""The K that is served where a config gives none."""

import json
from pathlib import Path

import pytest

from drafting.checks.hub import Repository
from drafting.fleet.fleet import Fleet
from drafting.fleet.messages import Replica
from drafting.fleet.replica_state import ReplicaState
from serve.app import build
from serve.cli.check import as_served, check_file
from serve.config.default_k import with_fitting_k
from serve.config.deployed import as_deployed
from serve.config.validation import read_args
from tests.servers import write_config
from tests.shapes import DEEPSEEK, DFLASH, DSPARK, QWEN, pair
from tests.unit.test_checks import faults
from tests.unit.test_origin import root  # noqa: F401

THREE = DEEPSEEK | {"num_nextn_predict_layers": 3}
SHORT_BLOCK = DFLASH | {"block_size": 5}


@pytest.mark.parametrize(
    ("target", "method", "head", "k"),
    [
        (THREE, "mtp", None, 6),
        (DEEPSEEK | {"num_nextn_predict_layers": 4}, "mtp", None, 8),
        (QWEN, "mtp", THREE, 6),
        (QWEN, "dflash", SHORT_BLOCK, 4),
        (QWEN, "dspark", DSPARK | {"architectures": ["Qwen3OmniDSparkModel"], "block_size": 9}, 9),
    ],
)
def test_a_default_that_does_not_fit_gives_way(root, target, method, head, k):  # noqa: F811
    args = pair(root, target, method, head)
    assert faults(args) == []
    config = with_fitting_k(read_args(args)[0])
    assert config.drafter.max_k == config.lengths[-1] == k


@pytest.mark.parametrize(
    ("target", "method", "head", "keys"),
    [
        (DEEPSEEK, "mtp", None, {}),
        (DEEPSEEK | {"num_nextn_predict_layers": 7}, "mtp", None, {}),
        (THREE | {"architectures": ["MiMoV2FlashForCausalLM"]}, "mtp", None, {}),
        (QWEN, "dflash", DFLASH | {"block_size": 8}, {}),
        (QWEN, "dspark", DSPARK | {"block_size": 5}, {}),
        (THREE, "mtp", None, {"drafter.num_speculative_tokens": 3}),
        (THREE, "mtp", None, {"target.model": "org/out-of-reach"}),
    ],
)
def test_any_other_config_stays_the_same(root, target, method, head, keys):  # noqa: F811
    args = pair(root, target, method, head, keys)
    assert faults(args) == []
    config = read_args(args)[0]
    assert with_fitting_k(config) is config


def test_a_k_that_is_written_is_never_changed(root):  # noqa: F811
    (fault,) = faults(pair(root, THREE, "mtp", keys={"drafter.num_speculative_tokens": 5}))
    assert "is 5, which is no multiple of the 3 MTP modules; use 6" in fault
    assert faults(pair(root, THREE, "mtp", keys={"autotune.lengths": [0, 5]})) == []
    (fault,) = faults(pair(root, QWEN, "dflash", SHORT_BLOCK, {"autotune.lengths": [0, 7]}))
    assert "use 4 or less, in autotune.lengths too" in fault


def test_the_builder_serves_it_and_the_release_does_not_name_it(root, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PACELINE_CONFIG_CHECKED", "1")
    args = pair(root, THREE, "mtp")
    target = build(args)._bound_deployment
    assert target.init_args[0].engine_spec().speculation.max_k == 6
    (autotuner,) = target._deployment_config.deployment_actors
    assert json.loads(autotuner.init_args[0])["drafter"]["num_speculative_tokens"] == 6

    file = check_file(write_config(root, args), about_to_start=True)
    assert as_deployed(file.apps[0])["args"] == args
    assert as_served(file).apps[0].config.drafter.max_k == 6
    assert as_served(file, offline=True) == file


def test_the_hub_is_not_asked_about_a_model_of_modelscopes(root, monkeypatch):  # noqa: F811
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "true")
    monkeypatch.setattr(Repository, "download", lambda *_: pytest.fail("the hub was asked"))
    named = read_args(pair(root, THREE, "mtp", keys={"target.model": "org/big"}))[0]
    assert with_fitting_k(named) is named
    assert with_fitting_k(read_args(pair(root, THREE, "mtp"))[0]).drafter.max_k == 6


@pytest.mark.parametrize("is_folder", [True, False])
def test_files_that_may_not_be_read_leave_the_default(root, monkeypatch, is_folder):  # noqa: F811
    def denied(*_, **__):
        raise PermissionError

    keys = {} if is_folder else {"target.model": "org/big"}
    config, stat = read_args(pair(root, THREE, "mtp", keys=keys))[0], Path.stat
    with monkeypatch.context() as locked:  # no mode of a folder would stop root
        locked.setattr("huggingface_hub.try_to_load_from_cache", denied)
        locked.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        locked.setattr(Path, "read_bytes", denied)
        locked.setattr(Path, "stat", lambda p, **k: denied() if p.suffix else stat(p, **k))
        assert with_fitting_k(config) is config


def test_the_autotuner_takes_the_k_of_replicas_that_could_read_more(root):  # noqa: F811
    config = read_args(pair(root, QWEN, "dflash", SHORT_BLOCK))[0]
    fleet = Fleet(config.fleet_settings())
    replica = ReplicaState(Replica("a", "node", "gpu"), with_fitting_k(config).fleet_settings())
    fleet.report(replica.report())
    assert (fleet.status().max_k, fleet.status().lengths) == (4, [0, 1, 3, 4])
