"""The part of a scenario in which every source drafts, at lengths beyond K."""

from types import SimpleNamespace

import numpy as np

from drafting.engine.options import TALLY_HEADER
from drafting.engine.scheduling.wishes import Wishes
from drafting.prices import Prices

SALT, GRAMMAR = "ours", "[a-m]{60}"


def play(engine, requests):
    """For each request: its tokens, its largest chunk, and its counts by source."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    scheduler, found, live = engine.engine_core.engine_core.scheduler, {}, {}
    for name, (prompt, length, salt, wishes) in requests.items():
        headers = SimpleNamespace(trace_headers={TALLY_HEADER: ""})
        wishes.send_with(headers)
        grammar = StructuredOutputsParams(regex=GRAMMAR) if "grammar" in name else None
        params = SamplingParams(
            temperature=0, max_tokens=length, ignore_eos=True, structured_outputs=grammar
        )
        prompt = {"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {})
        engine.add_request(name, prompt, params, trace_headers=headers.trace_headers)
        live[name] = list(scheduler.requests.values())[-1]
        found[name] = {"tokens": [], "chunk": 0}
    while engine.has_unfinished_requests():
        for output in engine.step():
            so_far, tokens = found[output.request_id], list(output.outputs[0].token_ids)
            so_far["chunk"] = max(so_far["chunk"], len(tokens) - len(so_far["tokens"]))
            so_far["tokens"] = tokens
    for name, request in live.items():
        found[name]["by_source"] = request.paceline.by_source
    return found


def edited(answer):
    """With a token replaced, two dropped, and three put in."""
    tokens = [*answer[:9], 501, *answer[10:20], *answer[22:33], 502, 503, 504, *answer[33:]]
    return np.array(tokens, dtype=np.int32).tobytes()


def every_source(engine, plan, prompts, answers):
    """`answers` are already in the history of `SALT`."""
    plan.prices, plan.largest_k = Prices.flat(token=0.001, drafter_pass=0.01), 4
    engine.engine_core.engine_core.scheduler.exchange(plan)
    first = {
        "history": (prompts[0], 48, SALT, Wishes()),
        "grammar": (prompts[0], 10, "grammar", Wishes()),
        "another salt": (prompts[0], 6, "theirs", Wishes()),
        "no salt": (prompts[0], 6, None, Wishes()),
    }
    second = {
        "prediction": (prompts[1], 48, None, Wishes(prediction=edited(answers[1]))),
        "grammar again": first["grammar"],
        "max_k 2": (prompts[0], 14, SALT, Wishes(max_k=2)),
        "max_k 0": (prompts[0], 6, SALT, Wishes(max_k=0)),
        "no salt again": first["no salt"],
    }
    return play(engine, first) | play(engine, second)
