"""Batches whose drafts would differ in length, on a V2 runner: what it ran, and what users got."""

import json
import sys
from types import SimpleNamespace

from drafting import Plan
from drafting.counts import Totals
from drafting.engine.options import TALLY_HEADER
from drafting.engine.patches.apply import override
from drafting.engine.scheduling.wishes import Wishes
from tests.engine import scenario
from tests.engine.mixed_requests import parameters

K = 3
GRAMMAR = {"structured_outputs": {"regex": "[a-m]{60}"}}
GREEDY, SEEDED = {"temperature": 0}, {"temperature": 0.9, "seed": 5}
# One seeded request takes its whole batch off vLLM's own kernel. This goes through its sampling.
UNSEEDED = {"temperature": 0.9, "top_k": 1}
KINDS = {"free": ({}, None), "missed": ({}, None), "grammar": (GRAMMAR, None)}
KINDS |= {"max_k 1": ({}, 1), "max_k 0": ({}, 0)}


def play(engine, scheduler, kinds, sampling):
    """For each request: its tokens, and its rounds, drafts and accepted drafts."""
    live, tokens = {}, {}
    for name in kinds:
        more, max_k = KINDS[name]
        headers = SimpleNamespace(trace_headers={TALLY_HEADER: ""})
        Wishes(max_k=max_k).send_with(headers)
        params = parameters(sampling | more | {"max_tokens": 10, "ignore_eos": True})
        prompt = {"prompt_token_ids": scenario.prompts()[0]}
        engine.add_request(name, prompt, params, trace_headers=headers.trace_headers)
        live[name] = list(scheduler.requests.values())[-1]
    while engine.has_unfinished_requests():
        tokens |= {out.request_id: list(out.outputs[0].token_ids) for out in engine.step()}
    return {
        name: {"tokens": tokens[name], "tally": json.loads(live[name].paceline.to_text())}
        for name in kinds
    }


def watch_shapes():
    """Collects each decode step's tokens a request, as the runner tells its graphs: None where
    they differ, and no full graph fits."""
    from vllm.v1.worker.gpu import model_runner

    shapes = []

    def watching(own):
        def uniform(requests, tokens, longest, decodes):
            found = own(requests, tokens, longest, decodes)
            shapes.extend([found] * bool(decodes))
            return found

        return uniform

    override(model_runner, "get_uniform_decode_token_count", watching)
    return shapes


def lose_drafts(remote):
    """Those of one request never arrive."""

    def losing(collect):
        return lambda: {name: d for name, d in collect().items() if not name.startswith("missed")}

    override(remote, "collect", losing)


def main(args, runner):
    engine, scheduler = scenario.start_restless(args, runner)
    drafters = [scheduler.drafter_process.endpoint] if hasattr(scheduler, "remote") else []
    if drafters:
        lose_drafts(scheduler.remote)
    shapes, result = watch_shapes(), {}
    scheduler.exchange(Plan.fixed(0), drafters)
    plain = {"greedy": GREEDY, "seeded": SEEDED}
    result["plain"] = {n: play(engine, scheduler, ["free", "grammar"], s) for n, s in plain.items()}
    scheduler.exchange(Plan.fixed(K), drafters)
    shapes.clear()
    for name, sampling in (plain | {"unseeded": UNSEEDED}).items():
        result[name] = play(engine, scheduler, KINDS, sampling)
    result["shapes"] = shapes.copy()
    shapes.clear()
    play(engine, scheduler, ["max_k 1", "max_k 0"], GREEDY)
    result["capped_shapes"] = shapes
    overall = Totals.of(scheduler.exchange(None)).overall
    rounds, drafts, _, accepted = scenario.vllm_counts(engine)
    result["ours"] = overall.drafted[0], sum(overall.drafted), sum(overall.accepted)
    result["vllm"] = rounds, drafts, accepted
    print("\n" + scenario.RESULT + json.dumps(result), flush=True)
    engine.engine_core.shutdown()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
