"""Spends twice plain vLLM's number of graphs where they gain the most.

Padding a large batch costs more than taking a neighbouring K does. So large batches have graphs for
fewer K values, at sizes close together, and the tuner offers only those there.
"""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec

from drafting.engine.graphs import sizes
from drafting.engine.graphs.sizes import COPY_WIDTHS, PLAIN_TOKENS
from drafting.engine.versions import release, uses_v2_runner
from drafting.methods import METHODS
from drafting.plan import band_of
from drafting.spec import DEFAULT_TOKENS_A_STEP, EngineSpec, Speculation

GRAPHS_KEY = "paceline_graphs"
"""In vLLM's `additional_config`."""
TIMES_PLAIN = 2

Drafter = Literal["none", "passes", "block"]
"""What a drafter has graphs for: nothing, a first pass and one-token passes, or a whole block."""

# Each limit is the top of one of the tuner's bands.
_EVERY_K_BATCH = 9
_KEPT = ((7, 156), (4, 313), (2, sys.maxsize))
"""Beyond that batch size there are 0 and the K on offer nearest to each of these, to its limit."""
_DENSITIES = [quarter / 4 for quarter in range(40, 3, -1)]
_LEAST_UNTHINNED_DENSITY = 7
_DOUBLING_BATCH = 64
"""Up to here a one-token pass only reads its weights, so its sizes double."""


@dataclass(frozen=True)
class Graphs:
    reach: dict[int, int]
    """For each K, the largest batch that has a graph."""
    copy_reach: dict[int, int]
    """The same for drafts beyond K, where the model can take them."""
    prompt_tokens: int
    """The largest piecewise graph."""
    drafter: Drafter
    density: float

    @classmethod
    def of(cls, vllm_config: Any) -> "Graphs | None":
        """None where vLLM plans them."""
        found = vllm_config.additional_config.get(GRAPHS_KEY)
        return msgspec.convert(found, cls, str_keys=True) if found else None

    def lengths(self, batch_size: int) -> list[int]:
        """The K values that have a full graph for this batch, smallest first."""
        return sorted(k for k, most in self.reach.items() if batch_size <= most)

    def batches(self, width: int) -> list[int]:
        """The sizes of the full graphs that verify drafts of this length."""
        if width in self.reach:
            return sizes.batch_sizes(width + 1, self.reach[width], self.density)
        return sizes.copy_batch_sizes(self.most_copying(width))

    def most_copying(self, width: int) -> int:
        """A short `max_model_len` narrows the longest copy, which keeps its reach."""
        return max((n for w, n in self.copy_reach.items() if w >= width), default=0)

    def drafter_batches(self) -> list[int]:
        """The sizes of its blocks or of its one-token passes, which every K shares."""
        block, k = self.drafter == "block", max(self.reach)
        most = max((n for k, n in self.reach.items() if k > (0 if block else 1)), default=0)
        if self.drafter == "none" or not most:
            return []
        ladder = sizes.batch_sizes(k + 1 if block else 1, most, self.density)
        return [
            n for n in ladder if block or n > _DOUBLING_BATCH or n.bit_count() == 1 or n == most
        ]

    def fused_batches(self, k: int) -> list[int]:
        """Some attention backends capture all the one-token passes of a K as one graph."""
        ladder, most = self.drafter_batches(), self.reach.get(k, 0) * (k > 1)
        return [n for n, below in zip(ladder, [0, *ladder], strict=False) if below < most]

    def target_tokens(self) -> list[int]:
        """The tokens of each full graph."""
        return [n * (w + 1) for w in (*self.reach, *self.copy_reach) for n in self.batches(w)]

    def most_tokens(self) -> int:
        """Of any graph. A draft model's first pass has one token more for each request."""
        blocks = max(self.drafter_batches(), default=0) * (max(self.reach) + 1)
        reaches = (self.reach | self.copy_reach).items()
        widest = max(most * (width + 1 + (self.drafter == "passes")) for width, most in reaches)
        return max(self.prompt_tokens, widest, blocks * (self.drafter == "block"))

    def drafter_graphs(self, first_passes: list[int]) -> list[tuple[int, int]]:
        """The tokens and passes of each. A first pass has one for each of the target's graphs."""
        if self.drafter == "passes":
            fused = [(n, k - 1) for k in self.reach for n in self.fused_batches(k)]
            return [(tokens, 1) for tokens in first_passes] + fused
        return [(n * (max(self.reach) + 1), 1) for n in self.drafter_batches()]

    def count(self) -> tuple[int, int]:
        """The most for the target and for its drafter, full and piecewise."""
        target = sizes.token_sizes(self.prompt_tokens) + self.target_tokens()
        return len(target), len(self.drafter_graphs(target))


def limited_reach(vllm_config: Any) -> tuple[tuple[int, int], ...]:
    """Each K whose graphs stop short of a full batch, with its largest batch."""
    graphs, seqs = Graphs.of(vllm_config), vllm_config.scheduler_config.max_num_seqs
    if not graphs or not uses_v2_runner(vllm_config):
        return ()
    return tuple((k, most) for k, most in graphs.reach.items() if most < seqs)


def is_sized_by_user(spec: EngineSpec) -> bool:
    """In one of vLLM's several spellings."""
    return "cudagraph_capture_" in str(spec.engine_args)


def lengths_in_use(spec: EngineSpec, drafter: Speculation) -> list[int]:
    """The largest K is in use even when not on offer: the self-test runs it, and a pin may."""
    copies = spec.whole_number("data_parallel_size", 1)
    if spec.stages > 1 or (copies > 1 and release(spec.on_cpu).holds_k_on_dense_ranks):
        lengths, rests = {drafter.max_k}, drafter.separate
    else:
        lengths = {*drafter.lengths, drafter.max_k}
        rests = drafter.separate or bool(drafter.copy_tokens and len(drafter.lengths) > 1)
    return sorted(lengths | ({0} if rests else set()))


def copy_widths(spec: EngineSpec) -> list[int]:
    """The lengths beyond K, as far as shows without the model. A hybrid or MLA model has none."""
    drafter = spec.speculation
    if not drafter or spec.why_vllm_drafts_alone:
        return []
    if spec.stages > 1 or spec.engine_args.get("enable_lora"):
        return []
    longest = drafter.copy_tokens
    return sorted({w for w in (*COPY_WIDTHS, longest) if drafter.max_k < w <= longest})


def plan_graphs(spec: EngineSpec) -> Graphs | None:
    """None where vLLM plans them: on a CPU, without a drafter, and wherever the user's own worker,
    own sizes or adaptive verification decide."""
    drafter = spec.speculation
    if spec.on_cpu or not drafter or is_sized_by_user(spec) or spec.engine_args.get("worker_cls"):
        return None
    if drafter.speculative_args.get("enable_adaptive_verification") or spec.engine_args.get(
        "enforce_eager"
    ):
        return None
    whole = _everything(spec, drafter)
    if not whole.reach:  # a step has no room for any K on offer
        return None
    thinned = replace(whole, reach=_thinned(whole.reach, spec, drafter))
    choices = [replace(whole, density=d) for d in _DENSITIES if d >= _LEAST_UNTHINNED_DENSITY]
    choices += (replace(thinned, density=density) for density in _DENSITIES)
    plain_target, plain_own = _plain_count(spec, drafter.max_k, whole.drafter)

    def fits(graphs: Graphs) -> bool:
        target, own = graphs.count()
        together = target + own <= TIMES_PLAIN * (plain_target + plain_own)
        return together and target <= TIMES_PLAIN * plain_target

    return next(filter(fits, choices), choices[-1])


def tokens_a_step(spec: EngineSpec) -> int:
    """Where vLLM chooses fewer, the worker leaves out the graphs beyond them."""
    default = max(DEFAULT_TOKENS_A_STEP, spec.least_tokens_a_step)
    return spec.whole_number("max_num_batched_tokens", default)


def _everything(spec: EngineSpec, drafter: Speculation) -> Graphs:
    """Every K, as far as vLLM's scheduler has room for it."""
    kind, max_k, seqs, tokens = (
        _kind(drafter),
        drafter.max_k,
        spec.max_num_seqs,
        tokens_a_step(spec),
    )
    slots = int(drafter.method == "draft_model" and not drafter.separate)
    if kind == "block" and release().blocks_take_slots:
        slots = max_k - (drafter.method == "dspark")
    block = (max_k + 1) * (kind == "block")
    needs = {k: max(k + 1 + slots, block * bool(k)) for k in lengths_in_use(spec, drafter)}
    reach = {k: min(seqs, tokens // need) for k, need in needs.items() if need <= tokens}
    widths = copy_widths(spec)
    room = min(tokens, PLAIN_TOKENS)
    copies = {w: min(seqs, room // (w + 1), tokens // (w + 1 + slots)) for w in widths}
    copies = {width: most for width, most in copies.items() if most}
    return Graphs(reach, copies, min(room, 2 * seqs * (max_k + 1)), kind, 0)


def _kind(drafter: Speculation) -> Drafter:
    method = METHODS[drafter.method]
    if drafter.separate or method.model == "none":
        return "none"
    if drafter.method == "draft_model" and not release().graphs_draft_models:
        return "none"
    return "passes" if method.anchor_slots is None else "block"


def _thinned(reach: dict[int, int], spec: EngineSpec, drafter: Speculation) -> dict[int, int]:
    seqs, limits = spec.max_num_seqs, dict.fromkeys(reach, _EVERY_K_BATCH)
    if drafter.method == "lookup":  # its lengths are those of copies
        limits = {k: max(_EVERY_K_BATCH, PLAIN_TOKENS // (k + 1)) for k in reach}
    offered = [k for k in reach if k and k in (drafter.offered or drafter.lengths)]
    for wanted, limit in _KEPT if offered else ():
        limits[min(offered, key=lambda k: (abs(k - wanted), -k))] = limit
    limits[0] = seqs
    if spec.whole_number("data_parallel_size", 1) > 1:  # K may be held
        limits[drafter.max_k] = seqs
    return {k: min(_whole_bands(most, seqs), limits[k]) for k, most in reach.items()}


def _whole_bands(most: int, seqs: int) -> int:
    """The tuner chooses for all of a band or none of it."""
    return next(n for n in range(most, 0, -1) if n == seqs or band_of(n) != band_of(n + 1))


def _plain_count(spec: EngineSpec, k: int, drafter: Drafter) -> tuple[int, int]:
    """No more than vLLM alone captures at this K, on any release, for a target and its drafter."""
    seqs, query = spec.max_num_seqs, k + 1
    most = min(2 * seqs * query, PLAIN_TOKENS, tokens_a_step(spec))
    ladder = sizes.plain_sizes(most)

    def full(query: int) -> int:
        batches = {math.ceil(size / query) for size in ladder}
        return sum(batch <= min(seqs, most // query) for batch in batches)

    target = len(ladder) + full(query)
    own = {"none": 0, "block": full(query), "passes": target + full(1) * (k > 1)}
    return target, own[drafter]
