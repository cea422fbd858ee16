"""What one GPU captures as it starts, and whether custom all-reduce has room for it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from drafting.engine.graphs.plan import is_sized_by_user, plan_graphs
from drafting.engine.graphs.sizes import token_sizes
from drafting.engine.graphs.unplanned import compilation_settings, unplanned_tokens
from drafting.engine.versions import NEWEST, release
from drafting.errors import Fault
from drafting.spec import EngineSpec

if TYPE_CHECKING:
    from drafting.checks.checkpoint import Checkpoint

TABLE_CALLS = 65_536
"""Each captured call of vLLM's custom all-reduce takes a row of one table, for good."""
_LARGEST_CALL_BYTES = 8 << 20


@dataclass(frozen=True)
class Census:
    """The tokens of each graph. A hybrid or MLA model has none for copies, and some attention
    backends fuse no passes, so an engine may have fewer."""

    piecewise: list[int]
    full: list[int]
    drafter: list[tuple[int, int]] | None
    """With the passes that each holds. None where vLLM plans them."""

    @property
    def target(self) -> int:
        return len(self.piecewise) + len(self.full)

    def __str__(self) -> str:
        if not self.drafter:
            uncounted = ", besides its drafter's" * (self.drafter is None)
            return f"at most {self.target} graphs for the target{uncounted}"
        own = len(self.drafter)
        return (
            f"at most {self.target + own} graphs: {self.target} for the target and {own} for its "
            "drafter"
        )


def take_census(spec: EngineSpec) -> Census | None:
    """None without graphs, and for settings that vLLM's parser is left to refuse."""
    with contextlib.suppress(TypeError, ValueError, IndexError):
        return _census(spec)
    return None


def _census(spec: EngineSpec) -> Census | None:
    settings = compilation_settings(spec)
    mode = str(settings.get("cudagraph_mode", "FULL_AND_PIECEWISE")).upper()
    off = settings.get("enforce_eager") or settings.get("optimization_level") == 0
    if spec.on_cpu or off or mode in ("NONE", "0"):
        return None
    graphs, cases = plan_graphs(spec), _lora_cases(spec)
    piecewise, full = (
        (token_sizes(graphs.prompt_tokens), graphs.target_tokens())
        if graphs
        else unplanned_tokens(spec)
    )
    separate = mode not in ("PIECEWISE", "FULL", "1", "2")
    piecewise, full = piecewise * (mode != "FULL_DECODE_ONLY"), full * separate
    own: list[tuple[int, int]] | None = None if spec.speculation else []
    if graphs:
        own = graphs.drafter_graphs(piecewise + full)
    return Census(piecewise * cases, full * cases, own)


def _lora_cases(spec: EngineSpec) -> int:
    """Each of the target's graphs is captured without adapters, and for some numbers of them."""
    if not spec.engine_args.get("enable_lora"):
        return 1
    if not spec.engine_args.get("specialize_active_lora"):
        return 2
    return 2 + spec.whole_number("max_loras", 1).bit_length()


def graph_faults(spec: EngineSpec) -> Iterator[Fault]:
    drafter = spec.speculation
    if not drafter or drafter.method != "draft_model" or drafter.separate:
        return
    # With another vocabulary vLLM takes its V1 runner, which has piecewise graphs for it.
    on_v2 = not drafter.speculative_args.get("use_heterogeneous_vocab")
    if on_v2 and not release().graphs_draft_models and take_census(spec):
        can_part = spec.stages == 1 and not drafter.speculative_args
        yield Fault(
            "drafter.placement",
            "this vLLM runs a colocated draft model without graphs, so each of its passes waits "
            f"for Python; install vLLM {NEWEST}" + ", or set it to `separate`" * can_part,
            "warning",
        )


def all_reduce_calls(census: Census, hidden_size: int, layers: int, drafter_layers: int) -> int:
    """A pass reduces its embeddings, and twice in each layer. To measure their memory, vLLM first
    makes a throwaway capture of all but the target's full graphs."""

    def calls(graphs: list[tuple[int, int]], layers: int) -> int:
        passes = sum(n for tokens, n in graphs if 2 * tokens * hidden_size < _LARGEST_CALL_BYTES)
        return passes * (2 * layers + 1)

    target = [(tokens, 1) for tokens in 2 * census.piecewise + census.full]
    return calls(target, layers) + 2 * calls(census.drafter or [], drafter_layers)


def all_reduce_faults(
    spec: EngineSpec, target: "Checkpoint", drafter: "Checkpoint | None"
) -> Iterator[Fault]:
    if spec.tensor_parallel_size == 1 or spec.engine_args.get("disable_custom_all_reduce"):
        return
    hidden, layers = target.number("hidden_size"), target.number("num_hidden_layers")
    if not hidden or not layers or not (census := take_census(spec)):
        return
    own = (drafter and drafter.number("num_hidden_layers")) or 1
    calls = all_reduce_calls(census, hidden, -(-layers // spec.stages), own)
    if calls <= TABLE_CALLS:
        return
    fewer = "lower max_num_seqs"
    if is_sized_by_user(spec):
        fewer = "remove or shorten the graph capture sizes"
    elif spec.engine_args.get("specialize_active_lora"):
        fewer = "remove specialize_active_lora"
    yield Fault(
        "target.engine_args",
        f"{census.target} graphs of {layers} layers capture about {calls:,} all-reduce calls, and "
        f"vLLM's custom all-reduce holds {TABLE_CALLS:,}; {fewer}, or set "
        "disable_custom_all_reduce: true",
    )
