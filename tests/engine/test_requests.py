"""Mixed batches of any requests, while K changes, against plain vLLM without a drafter.

`BATCHES=300 pytest -m extended tests/engine/test_requests.py -k V1` makes a long run.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine import mixed_requests
from tests.engine.scenario import CRAMPED, in_a_process
from tests.engine.test_methods import METHODS
from tests.tiny import PAIRS, args_for

OPTIONS = {
    "": ({}, {}),
    "lora": ({"enable_lora": True, "max_loras": 2}, {}),
    "hybrid": (
        {"dtype": "bfloat16", "num_gpu_blocks_override": None, "block_size": None}
        | {"enable_prefix_caching": False},
        {},
    ),
    "sampled drafts": ({}, {"draft_sample_method": "probabilistic"}),
}


def case(pair, runner, options="", quick=False):
    """Triton's interpreter makes the V2 runner slow."""
    batches = (12 if runner.startswith("V1") else 1) * (1 if quick else 3)
    batches = batches if quick else int(os.environ.get("BATCHES", batches))
    marks = [pytest.mark.extended] * (not quick)
    return pytest.param(pair, runner, options, batches, marks=marks)


CASES = [
    case("draft_model", "V1", quick=True),
    case("eagle3", "async", quick=True),
    *(case(pair, "V1") for pair in METHODS if pair != "dspark"),
    case("eagle3", "V1 async"),
    *(case(pair, "V2") for pair in ("separate", "dflash")),
    *(case(pair, "async") for pair in ("eagle3", "lookup")),
    *(case(pair, "V1", "lora") for pair in ("draft_model", "eagle3", "native_mtp", "dflash")),
    *(case(pair, "async", "lora") for pair in ("eagle3", "dflash")),
    *(case("eagle3", runner, "sampled drafts") for runner in ("V1", "async")),
]


@functools.cache
def without_a_drafter(models, target, runner, options, batches):
    pair = next(pair for pair in PAIRS if PAIRS[pair][0] == target)
    engine_args = mixed_requests.ENGINE_ARGS | OPTIONS[options][0]
    if options == "lora":  # on a CPU it gives its last slot's adapter to requests that want none
        engine_args["max_loras"] += 1
    args = args_for(models, pair, speculate=False, **engine_args)
    return in_a_process("mixed_requests", args=args, runner=runner, numbers=[*range(batches)])


def with_a_drafter(models, pair, runner, options, batches):
    engine_args, speculative_args = OPTIONS[options]
    blocks = {"num_gpu_blocks_override": 16} if pair == "gemma4_mtp" else {}
    args = args_for(models, pair, **CRAMPED | blocks | mixed_requests.ENGINE_ARGS | engine_args)
    if speculative_args:
        args["drafter"]["speculative_args"] = speculative_args
    return in_a_process("mixed_requests", args=args, runner=runner, numbers=[*range(batches)])


def nearly(value):
    if isinstance(value, dict):
        return {key: nearly(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [nearly(inner) for inner in value]
    return pytest.approx(value, abs=2e-3) if isinstance(value, float) else value


def up_to_the_failure(got, wanted):
    """A choice fails where its grammar and its other rules leave no token. The last step's drafts
    may go on from there, but vLLM's server sends an error in the place of that step's output."""
    got = dict(got)
    for name, choice in wanted.items():
        if name.isdigit() and choice["end"][0] == "error":
            parts = ("tokens", "text", "logprobs")
            got[name] = got[name] | {part: got[name][part][: len(choice[part])] for part in parts}
    return got


def check_requests(models, pair, runner, options, batches):
    plain_runner = "V1" if runner.startswith("V1") else "V2"
    with ThreadPoolExecutor(1) as pool:
        paced = pool.submit(with_a_drafter, models, pair, runner, options, batches)
        plain = without_a_drafter(models, PAIRS[pair][0], plain_runner, options, batches)
    paced = paced.result()
    assert not any("refused" in got for got in plain["batches"][0])
    for number in range(batches):
        requests = mixed_requests.batch(number)
        expected, rounds = plain["batches"][number], paced["batches"][number]
        for request, wanted, *found in zip(requests, expected, *rounds, strict=True):
            for got in found:
                if "refused" in wanted:
                    assert "refused" in got, (number, request)
                elif request[1]["temperature"] and "seed" not in request[1]:
                    assert got.keys() == wanted.keys(), (number, request)
                    assert got["0"]["end"][0], (number, request)
                else:
                    assert up_to_the_failure(got, wanted) == nearly(wanted), (number, request)
    drafted, accepted = paced["counts"]
    assert 10 * batches < accepted < drafted or options == "sampled drafts"
    assert accepted > 0


@pytest.mark.parametrize(("pair", "runner", "options", "batches"), CASES)
def test_each_request_gets_what_it_gets_without_a_drafter(models, pair, runner, options, batches):
    check_requests(models, pair, runner, options, batches)


@pytest.mark.extended
def test_a_hybrid_model_on_a_cpu(models):
    """Its kernels need bfloat16, in which near ties change one answer in about fifty."""
    job = models, "hybrid", "V1", "hybrid", 12
    plain, paced = without_a_drafter(*job)["batches"], with_a_drafter(*job)["batches"]
    same = []
    for number, (expected, rounds) in enumerate(zip(plain, paced, strict=True)):
        requests = mixed_requests.batch(number)
        for (_, sampling), wanted, *found in zip(requests, expected, *rounds, strict=True):
            if "0" not in wanted or (sampling["temperature"] and "seed" not in sampling):
                continue
            for got in (choices["0"] for choices in found):
                same.append(got["tokens"] == wanted["0"]["tokens"])
                if sampling.get("logprobs") == 1:  # it starts from no other request's state
                    first = [max(c["logprobs"][0].values()) for c in (got, wanted["0"])]
                    assert first[0] == pytest.approx(first[1], abs=0.1), (number, sampling)
    assert sum(same) > 0.9 * len(same) > 50


def test_requests_draw_on_every_sampling_parameter():
    from vllm import SamplingParams

    public = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert public == mixed_requests.FIELDS.keys()


@pytest.mark.parametrize(
    ("sampling", "waits"),
    [
        ({"temperature": 0, "seed": 1}, False),
        ({"temperature": 1}, False),
        ({"temperature": 1, "seed": 0}, True),
        ({"temperature": 0, "min_tokens": 2}, True),
    ],
)
def test_an_async_v1_step_waits_for_the_last_only_if_a_token_depends_on_it(sampling, waits):
    from vllm import SamplingParams

    from drafting.engine.sampling.v1 import depends_on_length

    assert depends_on_length(SamplingParams(**sampling)) == waits
