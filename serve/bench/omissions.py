"""How what a benchmark sends differs from what its files hold."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from serve.bench.bodies import Endpoint
from serve.bench.load import Load, Replay
from serve.bench.prompts import KEPT_MIB
from serve.bench.traffic.request import Request

_SHOWN = 12


def _listed(names: Iterable[str]) -> str:
    found = [repr(name[:48])[1:-1] for name in sorted(set(names))]
    return ", ".join(found[:_SHOWN]) + f" and {len(found) - _SHOWN} more" * (len(found) > _SHOWN)


def _sent(load: Load) -> Collection[Request]:
    return {r.place: r for turn in load.turns() for r in turn.requests}.values()


def has_made_up_text(load: Load) -> bool:
    return any(request.lengths for turn in load.turns() for request in turn.requests)


def file_notes(load: Load) -> Iterator[str]:
    """It reads all that will be sent, so a bad line shows before any server starts."""
    sent = _sent(load)

    def some(count: int) -> str:
        return f"{count:,} of {len(sent):,} requests"

    if ignored := [name for request in sent for name in request.ignored]:
        yield f"Ignored in the files: {_listed(ignored)}."
    for workload in load.workloads:
        if workload.is_partly_used:
            yield f"Only the first {KEPT_MIB} MiB of {workload.name} were used."
        if workload.in_milliseconds and isinstance(load, Replay):
            yield (
                f"The times of {workload.name} were read as milliseconds, as in Mooncake's "
                "traces. If they are seconds, divide --speed by 1,000."
            )
        firsts = {why: place for place, why in reversed(workload.skipped.items())}
        for why, count in Counter(workload.skipped.values()).items():
            yield f"Skipped {count:,} of the records, which have {why}. The first: {firsts[why]}."
    if isinstance(load, Replay):
        for name in sorted(load.cut):
            count = len({r.place for t in load.turns() if t.workload == name for r in t.requests})
            yield (
                f"{name} is longer than a phase, so each repeat replays its next stretch: "
                f"{count:,} requests in all. --duration and --requests set a stretch's length."
            )
    elif any(request.seconds is not None for request in sent):
        yield "Timestamps were ignored. To replay, give only logs, and no --concurrency or --rate."
    if unlimited := sum(request.logged and not request.limit for request in sent):
        yield f"{some(unlimited)} had no max_tokens, and got --max-tokens {load.max_tokens}."
    if cut := sum(load.caps and (request.limit or 0) > load.max_tokens for request in sent):
        yield f"{some(cut)} asked for more than --max-tokens {load.max_tokens}, and were cut to it."
    if whole := sum(request.body.get("stream") is False for request in sent):
        yield f"{some(whole)} had `stream: false`, and were streamed to time their first token."
    if traced := sum(bool(request.lengths) for request in sent):
        yield (
            f"{some(traced)} have only lengths, so their text is made up. The load is the "
            "trace's, but acceptance is not that of its real text."
        )


def model_notes(load: Load, endpoint: Endpoint) -> Iterator[str]:
    named = [request.body["model"] for request in _sent(load) if request.body.get("model")]
    if absent := [str(name) for name in named if name not in endpoint.models]:
        yield f"Requests for {_listed(absent)}, which is not served, went to {endpoint.model}."
