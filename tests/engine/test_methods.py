"""Every method on real vLLM, on both model runners, while K changes at every step."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from drafting.engine.versions import release
from tests.engine.device import GPU, LONE_GPU
from tests.engine.scenario import CRAMPED, K_CYCLE, in_a_process
from tests.tiny import PAIRS, args_for

METHODS = [
    "draft_model",
    "separate",
    "ngram",
    "lookup",
    "native_mtp",
    "gemma4_mtp",
    "eagle3",
    "dflash",
    "dspark",
]
# `make test` runs each method on one runner. tests/newest adds two on V2, which GPUs use.
QUICK_ON_V1 = ("draft_model", "separate", "eagle3")
SLOW = {(method, "V2" if method in QUICK_ON_V1 else "V1") for method in METHODS}
SLOW |= {("lookup", "V2"), ("ngram", "V2")}
SLOW -= {("lookup", "V1")}
CASES = [
    pytest.param(method, runner, marks=[pytest.mark.extended] * ((method, runner) in SLOW))
    for method in METHODS
    for runner in ("V1", "V2")
    if (method, runner) != ("dspark", "V1")
]
CASES += [
    pytest.param("lookup", "async"),
    # Separate drafters rule out async scheduling. Every other method has it on a GPU.
    *(
        pytest.param(method, "async", marks=pytest.mark.extended)
        for method in METHODS
        if method not in ("lookup", "separate")
    ),
]
SAMPLED, SAMPLES = ("eagle3", "separate"), 1500


def run(args, runner="V1", samples=0, environ=None):
    return in_a_process("scenario", environ, args=args, runner=runner, samples=samples)


class Runs:
    """Starts the scenarios of the selected tests two at a time, and shares their results."""

    def __init__(self, models):
        self.models, self.pool, self.started = models, ThreadPoolExecutor(2), {}
        # pytest rewrites the environment between tests. A child that is inheriting it just then
        # fails to start, with "Bad address".
        self.run = partial(run, environ=os.environ.copy())

    def start(self, pair, runner):
        """The runs without speculation and with it."""
        target = PAIRS[pair][0]
        cramped = CRAMPED | ({"num_gpu_blocks_override": 16} if target == "gemma4" else {})
        if target not in self.started:
            plain = args_for(self.models, pair, speculate=False, **cramped)
            has_v1 = release().has_v1_runner and not GPU
            how = ("V1", SAMPLES * (target == "target")) if has_v1 else ("V2",)
            self.started[target] = self.pool.submit(self.run, plain, *how)
        if (pair, runner) not in self.started:
            samples = SAMPLES * (pair in SAMPLED and runner == "V1")
            args = args_for(self.models, pair, **cramped)
            self.started[pair, runner] = self.pool.submit(self.run, args, runner, samples)
        return self.started[target], self.started[pair, runner]

    def results(self, pair, runner):
        return [future.result() for future in self.start(pair, runner)]


@pytest.fixture(scope="module")
def runs(models, request):
    runs = Runs(models)
    for item in request.session.items:
        if item.module is request.module and hasattr(item, "callspec"):
            runs.start(**item.callspec.params)
    yield runs
    runs.pool.shutdown(cancel_futures=True)


class MethodChecks:
    def test_text_is_the_targets_own(self, runs, pair, runner):
        plain, paced = runs.results(pair, runner)
        assert paced["tokens"] == plain["tokens"]
        assert {int(k) for k in paced["verified_k"]} == set(K_CYCLE)
        assert paced["preemptions"] > 0
        assert paced["prefill_steps"] > len(paced["tokens"])

    def test_the_steps_times_add_up_to_the_runs(self, runs, pair, runner):
        assert 0.6 < runs.results(pair, runner)[1]["timed_share"] < 1.4

    def test_counts_agree_with_vllm(self, runs, pair, runner):
        _, paced = runs.results(pair, runner)
        _, drafted, _, accepted = paced["ours"]
        assert 0 < accepted < drafted
        assert paced["ours"] == paced["vllm"]
        tried, right = paced["first_drafts"]  # the drafter's own, whatever lookups did
        assert tried == 0 if pair == "lookup" else 0 < right <= tried, (tried, right)
        assert "set aside" not in paced["deliveries"]
        assert ("drafted" in paced["deliveries"]) == (pair == "separate")

    def test_every_source_gives_the_targets_text(self, runs, pair, runner):
        plain, paced = (run["mixed"] for run in runs.results(pair, runner))
        assert {n: r["tokens"] for n, r in paced.items()} == {
            n: r["tokens"] for n, r in plain.items()
        }
        assert paced["history"]["chunk"] > max(K_CYCLE) + 1 or pair == "lookup"
        assert paced["history"]["by_source"]["history"][1] > 15
        assert paced["prediction"]["by_source"]["prediction"][1] > 10
        assert paced["grammar again"]["by_source"]["history"][1] > 0

    def test_nothing_is_drafted_across_salts(self, runs, pair, runner):
        mixed = runs.results(pair, runner)[1]["mixed"]
        assert "history" in mixed["max_k 2"]["by_source"]  # the same prompt, under the same salt
        for name in ("another salt", "no salt", "no salt again"):
            assert "history" not in mixed[name]["by_source"]

    def test_a_requests_own_limit_caps_every_source(self, runs, pair, runner):
        mixed = runs.results(pair, runner)[1]["mixed"]
        assert mixed["max_k 2"]["chunk"] == 3
        assert (mixed["max_k 0"]["chunk"], mixed["max_k 0"]["by_source"]) == (1, {})


@pytest.mark.parametrize(("pair", "runner"), CASES)
class TestMethod(MethodChecks):
    pass


def standard_score(first, second):
    """A two-sample chi-squared over whole continuations, in standard deviations from its mean."""
    a, b = (Counter(map(tuple, samples)) for samples in (first, second))
    cells = [(a[o], b[o]) for o in a.keys() | b.keys() if a[o] + b[o] >= 10]
    cells.append((len(first) - sum(x for x, _ in cells), len(second) - sum(y for _, y in cells)))
    statistic = sum((x - y) ** 2 / (x + y) for x, y in cells if x + y)
    freedom = len(cells) - 1
    assert freedom > 15
    return (statistic - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize(("pair", "runner"), [(pair, "V1") for pair in SAMPLED])
def test_sampling_keeps_the_targets_distribution(runs, pair, runner):
    plain, paced = runs.results(pair, runner)
    for drafted, accepted in paced["sampled_drafts"]:  # the drafter's, and the history's
        assert 10 < 0.05 * drafted < accepted < drafted
    assert standard_score(plain["samples"], paced["samples"]) < 3.5

    # The test has the power to see a verifier that lets the likeliest drafts through too often.
    likeliest = Counter(map(tuple, paced["samples"])).most_common(1)[0][0]
    biased = [likeliest if n % 6 == 0 else s for n, s in enumerate(paced["samples"])]
    assert standard_score(plain["samples"], biased) > 3.5


@pytest.mark.extended
@pytest.mark.skipif(LONE_GPU, reason="it takes two GPUs")
@pytest.mark.parametrize(
    ("pair", "runner"), [("eagle3", "V1"), ("separate", "V1"), ("eagle3", "async")]
)
def test_tensor_parallel_target(runs, models, pair, runner):
    args = args_for(models, pair, **CRAMPED)
    if pair == "separate":
        args["drafter"]["model"] = str(models / "one-head")
    args["target"]["tensor_parallel_size"] = 2
    plain, _ = runs.results(pair, runner)
    paced = run(args, runner)
    assert paced["tokens"] == plain["tokens"]
    assert {int(k) for k in paced["verified_k"]} == set(K_CYCLE)
    assert paced["ours"] == paced["vllm"]


@pytest.mark.extended
@pytest.mark.parametrize(("pair", "runner"), [("draft_model", "V1")])
def test_compiled_models(runs, models, pair, runner):
    plain, eager = runs.results(pair, runner)
    compiled = run(args_for(models, pair, **CRAMPED, enforce_eager=False))
    assert compiled["tokens"] == plain["tokens"]
    assert compiled["ours"] == eager["ours"]
