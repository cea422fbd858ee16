"""A server under continuous batching, where nearly every step holds a prompt."""

from dataclasses import dataclass

import numpy as np

from benchmarks.sweeps import Phase, Sweep, noise
from drafting import Step, Tuner
from drafting.fleet.tuners import STEPS_A_PLAN

STREAMS, STEPS, TOKEN_BUDGET = 256, 3000, 8192
ANSWER_TOKENS, PROMPT_TOKENS = (48, 144), (32, 512)


@dataclass(frozen=True)
class Prompts:
    """What prompts add to a step."""

    token_seconds: float
    exponent: float = 1.0
    drafter_surcharge: float = 0.0
    """At K>0, as a share."""

    def seconds(self, tokens: int, k: int) -> float:
        surcharge = 1 + self.drafter_surcharge * (k > 0)
        return self.token_seconds * 1000 * (tokens / 1000) ** self.exponent * surcharge


# From about a twentieth of a step at K=0 to most of it. The sweeps take them in turn.
PROMPT_COSTS = (Prompts(2e-6), Prompts(2e-5, 0.85), Prompts(6e-5, 1, 0.08), Prompts(2e-4, 1.1))


def serve(policy: Tuner | int, sweep: Sweep, prompts: Prompts, steps: int, seed: int) -> float:
    """Tokens a second, by each step's expected tokens and time. An int is a fixed K."""
    rng = np.random.default_rng(seed)
    left = np.ceil(rng.random(STREAMS) * rng.integers(*ANSWER_TOKENS, STREAMS)).astype(int)
    prompt, context = np.zeros(STREAMS, dtype=int), rng.integers(*PROMPT_TOKENS, STREAMS)
    tokens = seconds = 0.0
    previous = None
    for _ in range(steps // STEPS_A_PLAN):
        plan, made = policy.plan() if isinstance(policy, Tuner) else None, []
        for _ in range(STEPS_A_PLAN):
            k = plan.choose(STREAMS) if plan else policy
            decoding = prompt == 0
            phase = Phase(1, int(decoding.sum()))
            room = max(TOKEN_BUDGET - phase.batch * (k + 1), 0)
            read = np.diff(np.minimum(prompt.cumsum(), room), prepend=0)
            prefill, cached = int(read.sum()), int(context[decoding].sum())
            time = sweep.seconds(k, phase) + prompts.seconds(prefill, k)
            accepted = sweep.accept(k, phase, rng)
            counts = accepted.tobytes(), None, prefill, cached
            made.append(Step(k, time * noise(rng), *counts, mixed=previous not in (None, k)))
            tokens, seconds, previous = tokens + sweep.tokens(k, phase), seconds + time, k

            prompt -= read
            left[decoding] -= accepted + 1
            context[decoding] += accepted + 1
            done = left <= 0
            left[done] = rng.integers(*ANSWER_TOKENS, done.sum())
            prompt[done] = context[done] = rng.integers(*PROMPT_TOKENS, done.sum())
        if plan:
            policy.observe(made)
    return tokens / seconds


def score(sweep: Sweep, prompts: Prompts, seed: int) -> float:
    """A cold tuner's tokens a second, as a share of the best fixed K's."""
    likely = sorted(sweep.lengths, key=lambda k: serve(k, sweep, prompts, 150, seed))[-2:]
    best = max(serve(k, sweep, prompts, STEPS, seed) for k in likely)
    return serve(Tuner(sweep.lengths), sweep, prompts, STEPS, seed) / best
