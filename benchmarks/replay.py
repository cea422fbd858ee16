"""Replay published GPU sweeps through the real tuner: `python -m benchmarks.replay [CSV]`."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as in the Autotuner actor

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks import full_server, graphs, short_runs
from benchmarks.sweeps import PUBLISHED, Phase, Sweep, load
from drafting import Plan, Step, Tuner
from drafting.engine.graphs.plan import Graphs
from drafting.fleet.tuners import STEPS_A_PLAN

CPU_RUNS = 10
SCENARIOS = {
    "steady": [Phase(6000, 32)],
    "shifting": [
        Phase(1500, 32),
        Phase(1000, 32, health=0.25),
        Phase(1500, 4),
        Phase(2000, 256),
        Phase(1000, 256, health=0.25),
        Phase(1000, 32),
    ],
    "contexts": [Phase(1500, 32, context=n) for n in (1000, 50_000, 8000, 50_000, 1000)],
}


class AcceptanceOnly:
    """The peer that ignores cost: it drafts one token more than is being accepted."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = [k for k in lengths if k]
        self.accepted = float(self.lengths[0])

    def plan(self) -> Plan:
        return Plan.fixed(min(self.lengths, key=lambda k: abs(k - self.accepted - 1)))

    def observe(self, steps: Sequence[Step]) -> None:
        self.accepted += 0.5 * (fmean(fmean(step.accepted) for step in steps) - self.accepted)


def rates(
    policy: Tuner | AcceptanceOnly, sweep: Sweep, phases: list[Phase], seed: int
) -> Iterator[float]:
    """Each phase's tokens a second.

    The policy sees noisy steps. The score uses the expected tokens and time of the K that it chose,
    so that luck in the draws neither helps nor hurts.
    """
    rng = np.random.default_rng(seed)
    for phase in phases:
        used = dict.fromkeys(sweep.lengths, 0)
        for _ in range(phase.steps // STEPS_A_PLAN):
            plan = policy.plan()
            steps = [sweep.step(plan.choose(phase.batch), phase, rng) for _ in range(STEPS_A_PLAN)]
            policy.observe(steps)
            for step in steps:
                used[step.k] += 1
        tokens = sum(n * sweep.tokens(k, phase) for k, n in used.items())
        seconds = sum(n * sweep.seconds(k, phase) for k, n in used.items())
        yield tokens / seconds


def replay(policy: Tuner | AcceptanceOnly, sweep: Sweep, phases: list[Phase], seed: int) -> float:
    """The mean over phases of tokens a second, as a share of the phase's best K."""
    best = (max(sweep.rate(k, phase) for k in sweep.lengths) for phase in phases)
    found = rates(policy, sweep, phases, seed)
    return fmean(rate / top for rate, top in zip(found, best, strict=True))


def best_fixed(sweep: Sweep, phases: list[Phase]) -> float:
    """The score of the single K that does best over all phases, chosen with hindsight."""
    best = [max(sweep.rate(k, phase) for k in sweep.lengths) for phase in phases]
    return max(
        fmean(sweep.rate(k, phase) / top for phase, top in zip(phases, best, strict=True))
        for k in sweep.lengths
    )


def score(scenario: str, sweep: Sweep, seed: int) -> dict[str, float]:
    if scenario == "full server":
        prompts = full_server.PROMPT_COSTS[seed % len(full_server.PROMPT_COSTS)]
        return {"Paceline": full_server.score(sweep, prompts, seed)}
    if scenario == "every K loses":
        scenario, sweep = "steady", sweep.losing()
    phases = SCENARIOS[scenario]
    return {
        "Paceline": replay(Tuner(sweep.lengths), sweep, phases, seed),
        "best fixed K": best_fixed(sweep, phases),
        "acceptance only": replay(AcceptanceOnly(sweep.lengths), sweep, phases, seed),
    }


def graph_shares(pair: tuple[Sweep, Graphs], seed: int) -> dict[str, float]:
    """The mean over phases of tokens a second with a recipe's graphs, as a share of each peer's."""
    phases, arms = graphs.every_load(seed), graphs.arms(*pair)
    found = {name: np.array([*rates(*arm, phases, seed)]) for name, arm in arms.items()}
    ours = found.pop("planned")
    return {name: float((ours / theirs).mean()) for name, theirs in found.items()}


def graph_table(pool: ProcessPoolExecutor, sweeps: list[Sweep]) -> Table:
    pairs = list(graphs.with_recipes(sweeps))
    table = Table("Peer", "Mean", "95% interval", "Worst", "Worst sweep")
    table.title = f"{len(pairs)} sweeps with their recipes' graphs: share of the peer's tok/s"
    rows = list(pool.map(graph_shares, pairs, range(len(pairs))))
    for peer in rows[0] if len(rows) > 1 else ():
        shares = [row[peer] for row in rows]
        mean, doubt = fmean(shares), 1.96 * stdev(shares) / len(shares) ** 0.5
        interval, least = f"{mean - doubt:.3f} to {mean + doubt:.3f}", min(shares)
        worst = pairs[shares.index(least)][0].name
        table.add_row(peer, f"{mean:.3f}", interval, f"{least:.3f}", worst)
    return table


def main() -> None:
    sweeps = load(Path(sys.argv[1]) if len(sys.argv) > 1 else PUBLISHED)
    table = Table("Scenario", "Policy", "Mean", "Worst", "Worst sweep")
    table.title = f"A replay of {len(sweeps)} published sweeps: share of the best K's tok/s"
    cpus = Table("CPU", "Streams", "Mean", "Worst")
    cpus.title = f"{CPU_RUNS} short runs on a simulated CPU: share of the best K's tok/s"
    with ProcessPoolExecutor() as pool:
        for name in (*SCENARIOS, "every K loses", "full server"):
            rows = list(pool.map(partial(score, name), sweeps, range(len(sweeps))))
            for policy in rows[0]:
                scores = [row[policy] for row in rows]
                worst = sweeps[scores.index(min(scores))].name
                table.add_row(name, policy, f"{fmean(scores):.3f}", f"{min(scores):.3f}", worst)
        runs = pool.map(partial(short_runs.score, seeds=range(CPU_RUNS)), short_runs.CPUS.values())
        for name, by_streams in zip(short_runs.CPUS, runs, strict=True):
            for streams, scores in by_streams.items():
                cpus.add_row(name, str(streams), f"{fmean(scores):.3f}", f"{min(scores):.3f}")
        with_graphs = graph_table(pool, sweeps)
    Console().print(table, cpus, with_graphs)


if __name__ == "__main__":
    main()
