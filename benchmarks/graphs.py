"""What a recipe's graphs cost in the replay: batches are padded, and large ones have fewer K."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from benchmarks.sweeps import Phase, Sweep
from drafting import Tuner
from drafting.engine.graphs.plan import Graphs, plan_graphs
from serve.cli.init import list_recipes
from serve.config.file import read_config_file

SEQS, PHASE_STEPS = 1024, 300


@dataclass(frozen=True)
class Padded(Sweep):
    """A step costs as much as if all the requests of its graph were real."""

    batches: dict[int, list[int]] = field(default_factory=dict)
    """For each K, the sizes of its graphs. Beyond them a step is taken to be twice as slow."""

    def seconds(self, k: int, phase: Phase) -> float:
        sizes = self.batches[k]
        if phase.batch > sizes[-1]:
            return 2 * super().seconds(k, phase)
        return super().seconds(k, replace(phase, batch=sizes[bisect_left(sizes, phase.batch)]))


def every_load(seed: int) -> list[Phase]:
    """Up to a full server and down again, at one random batch size in each doubling."""
    rng, doublings = np.random.default_rng(seed), range(SEQS.bit_length() - 1)
    octaves = *doublings, *reversed(doublings)
    return [Phase(PHASE_STEPS, int(2 ** (octave + rng.random()))) for octave in octaves]


@cache
def dense_batches(k: int) -> list[int]:
    """Every K at every batch size, at most an eighth apart in tokens: what no budget limits."""
    sizes, size = {1, 2, 4}, 8
    while size < SEQS * (k + 1):
        sizes.add(size)
        size += max(8, size // 64 * 8)
    return sorted({SEQS, *(math.ceil(size / (k + 1)) for size in sizes)})


def with_recipes(sweeps: Sequence[Sweep]) -> Iterator[tuple[Sweep, Graphs]]:
    """Each sweep that has a recipe, at the K values that both have, with that recipe's graphs."""
    for path in list_recipes().values():
        spec = read_config_file(path).apps[0].config.engine_spec()
        spec = replace(spec, engine_args={**spec.engine_args, "max_num_seqs": SEQS})
        if not (graphs := plan_graphs(spec)) or not spec.speculation:
            continue
        for sweep in sweeps:
            model, method, *_ = sweep.name.split()
            if model == spec.model and method.endswith(spec.speculation.method):
                cost = {k: cost for k, cost in sweep.cost.items() if k in graphs.reach}
                yield replace(sweep, cost=cost), graphs


def arms(sweep: Sweep, graphs: Graphs) -> dict[str, tuple[Tuner, Sweep]]:
    def padded(sizes: Callable[[int], list[int]]) -> Padded:
        return Padded(**vars(sweep), batches={k: sizes(k) for k in sweep.lengths})

    within = Tuner(sweep.lengths)
    within.keep_within({k: most for k, most in graphs.reach.items() if most < SEQS})
    return {
        "planned": (within, padded(graphs.batches)),
        "graphs for every K": (Tuner(sweep.lengths), padded(dense_batches)),
        "no padding": (Tuner(sweep.lengths), sweep),
    }
