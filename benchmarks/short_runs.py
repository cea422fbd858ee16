"""A cold tuner in a short benchmark on a CPU, where the drafter idles at K=0 and then catches up.

The engine is a formula, but steps reach the tuner through the real recorder and `Fleet`, and a plan
reaches the recorder a step after it was made.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from drafting import Plan, Step
from drafting.engine.scheduling.recorder import Recorder
from drafting.fleet import Fleet
from drafting.fleet.messages import Replica, Report, Settings

LENGTHS = tuple(range(8))
REPLICA = Replica("only", "node", "cpu")
REQUESTS_BY_STREAMS = {1: 6, 8: 24, 32: 64}
ANSWER_TOKENS, PROMPT_TOKENS, TOKEN_BUDGET = (48, 96), (40, 120), 512
CHANCE, DRAFTER_SHARE = 0.75, 0.08


@dataclass(frozen=True)
class Cpu:
    step_seconds: float
    token_seconds: float
    pass_seconds: float
    free_tokens: int = 0

    def seconds(self, tokens: int, passes: int, drafter_tokens: int) -> float:
        charged = max(tokens - self.free_tokens, 0) + DRAFTER_SHARE * drafter_tokens
        return self.step_seconds + self.token_seconds * charged + self.pass_seconds * passes


SLOW, BF16 = Cpu(0.33, 0.03, 0.035, free_tokens=4), Cpu(0.1, 0.003, 0.007)
CPUS = {"slow": SLOW, "BF16": BF16}


@dataclass
class _Request:
    prompt: int
    accepts: list[bool]
    """For each token of the answer, whether the drafter guesses it. It is alike for every K."""
    made: int = 0
    context: int = 0
    skipped: int = 0

    def decode(self, k: int) -> int:
        accepted = [*self.accepts[self.made : self.made + k], False].index(False)
        self.made += accepted + 1
        self.context += accepted + 1
        return accepted


class Engine:
    def __init__(self, cpu: Cpu, fixed_k: int | None, seed: int) -> None:
        self._cpu, self._seed, self._rng = cpu, seed, np.random.default_rng(seed)
        self._now, self._tuned = 0.0, fixed_k is None
        self._fleet = Fleet(Settings(lengths=LENGTHS, tuning=True), lambda: self._now)
        self._plan = self._report([]) if fixed_k is None else Plan.fixed(fixed_k)
        self._k = self._plan.best(1)
        self._recorder = Recorder(self._k, lambda: self._now)
        self._recorder.follow(Plan.from_wire(self._plan.to_wire()))
        self.ks: list[int] = []

    def _report(self, steps: list[Step]) -> Plan:
        reply = self._fleet.report(Report(REPLICA, steps))
        if reply.backup.memories:
            self.learned = reply.backup.memories[REPLICA.hardware]
        return reply.plan

    def serve(self, streams: int, requests: int) -> float:
        """The seconds, noise aside, to answer `requests` requests, `streams` at a time."""
        rng = np.random.default_rng([self._seed, streams])
        waiting = [
            _Request(prompt, (rng.random(rng.integers(*ANSWER_TOKENS)) < CHANCE).tolist())
            for prompt in rng.integers(*PROMPT_TOKENS, requests).tolist()
        ]
        running, seconds = [], 0.0
        while waiting or running:
            while waiting and len(running) < streams:
                running.append(waiting.pop())
            seconds += self._step(running)
            running = [request for request in running if request.made < len(request.accepts)]
            if self._tuned:
                self._recorder.follow(Plan.from_wire(self._plan.to_wire()))
                self._plan = self._report(self._recorder.take())
        return seconds

    def _step(self, running: list[_Request]) -> float:
        decoding = [request for request in running if not request.prompt]
        scheduled, verified = list(decoding), len(decoding) * (self._k + 1)
        accepted, prefill = [request.decode(self._k) for request in decoding], 0
        for request in running:
            if read := min(request.prompt, TOKEN_BUDGET - verified - prefill):
                request.prompt -= read
                request.context += read
                request.skipped += read
                prefill += read
                scheduled.append(request)
        k, drafter_tokens = self._recorder.plan.choose(len(scheduled)), 0
        for request in scheduled:
            drafter_tokens += request.skipped if k else 0
            request.skipped = 0 if k else request.skipped + 1
        seconds = self._cpu.seconds(verified + prefill, k, drafter_tokens)
        self._recorder.scheduled(k)
        self._now += seconds * self._rng.lognormal(0, 0.06)
        context = sum(request.context for request in decoding)
        self._recorder.finished(accepted, [self._k] * len(decoding), prefill, context)
        self._k = k
        self.ks.append(k)
        return seconds


def score(cpu: Cpu, seeds: Iterable[int]) -> dict[int, list[float]]:
    """By streams and seed, the speed of a tuner that meets the loads in turn, as a share of the
    speed of the fixed K that does best over all seeds."""
    loads, tuned, fixed = REQUESTS_BY_STREAMS.items(), [], []
    for seed in seeds:
        engine = Engine(cpu, None, seed)
        tuned.append([engine.serve(*load) for load in loads])
        fixed.append([[Engine(cpu, k, seed).serve(*load) for k in LENGTHS] for load in loads])
    best = np.array(fixed)[:, range(len(loads)), np.sum(fixed, axis=0).argmin(axis=1)]
    return dict(zip(REQUESTS_BY_STREAMS, (best / tuned).T.tolist(), strict=True))
