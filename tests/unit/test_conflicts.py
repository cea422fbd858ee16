"""Options that vLLM would refuse together only once a replica has started."""

import pytest

from tests.shapes import EAGLE3, QWEN, pair, put
from tests.unit.test_checks import faults
from tests.unit.test_origin import root  # noqa: F401

ARGS, OWN = "target.engine_args.", "drafter.speculative_args."
TRIMS = OWN + "enable_adaptive_verification"


@pytest.mark.parametrize(
    ("key", "others"),
    [
        (ARGS + "kv_sharing_fast_prefill", {}),
        (TRIMS, {ARGS + "enable_lora": True}),
        (TRIMS, {ARGS + "enforce_eager": True}),
        (TRIMS, {ARGS + "return_sampling_mask": True}),
        (TRIMS, {ARGS + "compilation_config.cudagraph_mode": "PIECEWISE"}),
        (OWN + "disable_padded_drafter_batch", {ARGS + "async_scheduling": True}),
        (OWN + "use_local_argmax_reduction", {OWN + "draft_sample_method": "probabilistic"}),
    ],
)
def test_a_conflict_is_one_fault_that_its_cure_ends(root, key, others):  # noqa: F811
    args = pair(root, QWEN, "eagle3", EAGLE3, others | {key: True})
    (fault,) = faults(args, offline=True)
    assert fault.startswith(key)
    assert fault.endswith("remove it")
    put(args, key, None)
    assert faults(args) == []


@pytest.mark.parametrize(
    ("method", "head", "keys", "errors"),
    [
        (None, None, {ARGS + "per_request_spec_decode_metrics": "summary"}, 1),
        ("ngram", None, {ARGS + "per_request_spec_decode_metrics": "summary"}, 0),
        ("ngram", None, {ARGS + "kv_sharing_fast_prefill": True}, 0),
        ("eagle3", EAGLE3, {TRIMS: True}, 0),
        ("eagle3", EAGLE3, {TRIMS: True, ARGS + "compilation_config": [1]}, 0),
    ],
)
def test_only_a_conflict_is_refused(root, method, head, keys, errors):  # noqa: F811
    assert len(faults(pair(root, QWEN, method, head, keys))) == errors
