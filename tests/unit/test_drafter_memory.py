"""Drafters that share a GPU size their caches without measuring it."""

import re

import pytest

from drafting.checks.checkpoint import Checkpoint
from drafting.engine.drafter import memory
from drafting.spec import DrafterSpec
from tests.unit.test_checks import faults, on_gpu

GIB = 1 << 30
DEVICE = 288 * GIB
SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
ONE_B = Checkpoint("1B", SHAPE, {"weights": 5 * GIB // 2}, None, {})


def spec(share, **engine_args):
    return DrafterSpec("1B", False, share, engine_args)


@pytest.mark.parametrize("sharing", [2, 4, 10, 20])
def test_the_caches_and_weights_of_all_neighbours_fit_with_room_to_work(sharing):
    cache = memory.cache_bytes(spec(1 / sharing), ONE_B, DEVICE)
    spare = memory.USABLE * DEVICE / sharing - cache - ONE_B.tensors["weights"]
    assert cache > 0
    assert spare / GIB == pytest.approx(6.95, abs=0.01)


def test_the_users_own_settings_decide():
    usual = memory.cache_bytes(spec(0.5), ONE_B, DEVICE)
    assert memory.cache_bytes(spec(0.5, dtype="float32"), ONE_B, DEVICE) == usual - 5 * GIB // 2
    assert memory.cache_bytes(spec(0.5, max_num_seqs=64), ONE_B, DEVICE) > usual
    assert memory.cache_bytes(spec(0.5, gpu_memory_utilization=0.25), None, DEVICE) == 36 * GIB
    assert memory.needs_a_size(spec(0.5))
    for alone in spec(1), spec(0.5, kv_cache_memory_bytes="4G"), DrafterSpec("1B", True, 0.5):
        assert not memory.needs_a_size(alone)


def test_check_refuses_too_small_a_share_and_names_one_that_is_enough(models):
    args = on_gpu(models, "separate")
    args["drafter"] |= {"num_gpus": 0.01, "engine_args": {}}
    (fault,) = faults(args)
    assert fault.startswith("drafter.num_gpus: it gives the drafter 1.7 GiB")
    args["drafter"]["num_gpus"] = float(re.search(r"at least ([\d.]+),", fault)[1])
    assert faults(args) == []


def test_a_drafter_that_no_share_would_hold_is_told_to_be_smaller():
    (fault,) = memory.share_faults(spec(0.5, gpu_memory_utilization=0.5), ONE_B, 8 * GIB)
    assert fault.key == "drafter.engine_args.gpu_memory_utilization"
    assert str(fault).endswith("; choose a smaller drafter")
