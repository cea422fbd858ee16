"""The ratios and rows drawn from results, which the terminal and the report both show."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean, median

from drafting.counts import Tally
from serve.bench.intervals import Estimate, estimate
from serve.bench.results import Arm, Level, Phase, Results, Spread, level_name

_LATE_MS = 100
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Row:
    """One arm on one workload at one level, over all repeats."""

    workload: str
    level: Level
    arm: str
    requests: int
    output_tokens_per_second: float
    ttft_ms: float
    time_per_token_ms: float
    ttfts_ms: Spread | None
    times_per_token_ms: Spread | None
    tally: Tally
    ratio: str | None

    def percentiles(self) -> list[str]:
        """p50, p95 and p99 of the time to the first token, and then of the time per token."""
        return [
            f"{getattr(spread, name):,.{digits}f}" if spread else ""
            for spread, digits in ((self.ttfts_ms, 0), (self.times_per_token_ms, 1))
            for name in ("p50", "p95", "p99")
        ]


def ratio(
    ours: Arm, peer: Arm, level: Level | None = None, workload: str | None = None
) -> Estimate | None:
    """Our speed over the peer's, from the turns that both took."""
    samples = [
        ((a.workload, a.level), a.speed / b.speed)
        for a, b in ours.pairs(peer)
        if level in (None, a.level) and workload in (None, a.workload)
    ]
    return estimate(samples) if samples else None


def _at_level(results: Results, level: Level) -> list[str]:
    ours, *peers = results.arms
    ratios = [(peer, found) for peer in peers if (found := ratio(ours, peer, level))]

    def over_the_best(what: str, among: list[tuple[Arm, Estimate]]) -> str:
        # Not by tok/s: peers of different groups had other prompts, at another time.
        peer, found = min(among, key=lambda pair: pair[1].value)
        return f"{found.text()} over the best {what} ({peer.name})"

    if results.kind != "vllm":
        return [f"{ours.name} is {found.text()} over {peer.name}" for peer, found in ratios]
    lines = [f"{found.text()} over {peer.name}" for peer, found in ratios if not peer.k]
    if fixed := [pair for pair in ratios if pair[0].k]:
        lines.append(over_the_best("fixed K", fixed))
        if without := [pair for pair in ratios if pair[0].k == 0]:
            lines.append(over_the_best("hand-tuned vLLM", without + fixed))
    return lines


def comparisons(results: Results) -> dict[str, list[str]]:
    """Lines under their headings. With no peer, they give the subject's own speed."""
    ours, *peers = results.arms
    found = {}
    for level in results.levels:
        speed = estimate((p.workload, p.speed) for p in ours.at(level))
        alone = [speed.text("{:,.1f}", " tok/s" + " a request" * isinstance(level, str), "turn")]
        found[f"At {level_name(level)}"] = _at_level(results, level) or alone
    if peers and len({(phase.workload, phase.level) for phase in ours.phases}) > 1:
        who = f"{ours.name} is " * (results.kind != "vllm")
        found["Over all phases"] = [
            f"{who}{overall.text()} over {peer.name}"
            for peer in peers
            if (overall := ratio(ours, peer))
        ]
    return found


def caveats(results: Results) -> list[str]:
    ours, *peers = results.arms
    lines = ["Figures are geometric means, with 95% intervals."]
    if any(phase.pace for phase in ours.phases):
        lines.append(
            "Arrivals set an open loop's tok/s, so speed here is what a request gets: its tokens "
            "over the time from when it was due to its end."
        )
    if rates := [phase.hit_rate for phase in ours.phases if phase.hit_rate is not None]:
        lines.append(f"The drafters foresaw {fmean(rates):.0%} of rounds.")
    if results.kind == "pins":
        lines.append(
            "The arms took turns on one deployment. At a pin of 0 its drafter stays loaded."
        )
    elif any(peer.alternated for peer in peers):
        paused = ", and arms that waited were paused" * (ours.start_seconds is not None)
        lines.append(f"Peers took turns with {ours.name}{paused}.")
    if later := [peer.name for peer in peers if not peer.alternated]:
        how = f"{' and '.join(later)} ran after {ours.name}"
        if len(later) == len(peers):
            how = "The arms ran one after another"
        lines.append(f"{how}, not in turns, so those intervals miss drift in the machine's speed.")
    if results.reused_prompts:
        sent = sum(p.requests + sum(r.count for r in p.refused) for p in ours.phases)
        cache = "was kept from" if results.salted else "may have been helped by"
        lines.append(
            f"{results.reused_prompts} of {ours.name}'s {sent} "
            f"requests repeated a prompt, which {cache} the prefix cache. Give more with --prompts."
        )
    lines += (line for arm in results.arms for line in _troubles(arm))
    if not results.finished:
        lines.append("The run ended early: these are the turns that it completed.")
    return lines + results.notes


def _troubles(arm: Arm) -> Iterator[str]:
    refused = [refusals for phase in arm.phases for refusals in phase.refused]
    for status in dict.fromkeys(refusals.status for refusals in refused):
        these = [refusals for refusals in refused if refusals.status == status]
        count = sum(refusals.count for refusals in these)
        yield f"{arm.name} refused {count:,} requests with {status}. The first: {these[0].first}"
    if (late := max(phase.late_ms for phase in arm.phases)) > _LATE_MS:
        yield (
            f"The benchmark sent to {arm.name} up to {late:,.0f} ms late, which counts as "
            "latency. Run it on a machine that is less busy."
        )
    accepted = sum((Counter(phase.accepted_by_source) for phase in arm.phases), Counter[str]())
    if (share := accepted["history"] / max(accepted.total(), 1)) >= _NOTABLE_SHARE:
        yield (
            f"{share:.0%} of {arm.name}'s accepted drafts came from past answers. Clients get "
            "those only with a cache_salt, a tenant's key, or `history: shared`."
        )


def machine_line(results: Results) -> str:
    units = {"cores": " cores", "memory_gib": " GiB"}
    return ", ".join(value + units.get(key, "") for key, value in results.hardware.items())


def arm_lines(results: Results) -> list[str]:
    lines = []
    for arm in results.arms:
        parts = [", ".join(arm.has)] if arm.has else []
        if arm.start_seconds is not None:
            memory = f" with {arm.memory_gib:.1f} GiB of RAM" if arm.memory_gib else ""
            parts.append(f"ready after {arm.start_seconds:.0f} s{memory}")
        if parts:
            lines.append(f"{arm.name}: {'; '.join(parts)}")
    return lines


def rows(results: Results) -> list[list[Row]]:
    """A section for each workload and level, with a row for each arm."""
    ours, sections = results.arms[0], []
    for workload, level in dict.fromkeys((p.workload, p.level) for p in ours.phases):
        section = []
        for arm in results.arms:
            if phases := [phase for phase in arm.at(level) if phase.workload == workload]:
                found = None if arm is ours else ratio(ours, arm, level, workload)
                section.append(_row(arm.name, phases, found))
        sections.append(section)
    return sections


def _pooled(spreads: Iterable[Spread | None]) -> Spread | None:
    return Spread.of([value for spread in spreads if spread for value in spread.each])


def _row(arm: str, phases: list[Phase], found: Estimate | None) -> Row:
    tokens = [phase.output_tokens for phase in phases]
    ttfts = _pooled(phase.ttfts_ms for phase in phases)
    return Row(
        phases[0].workload,
        phases[0].level,
        arm,
        sum(phase.requests for phase in phases),
        sum(tokens) / sum(phase.seconds for phase in phases),
        ttfts.p50 if ttfts else median(phase.ttft_ms for phase in phases),
        fmean([phase.time_per_token_ms for phase in phases], tokens),
        ttfts,
        _pooled(phase.times_per_token_ms for phase in phases),
        sum((tally for phase in phases for tally in phase.by_k.values()), Tally()),
        found.text() if found else None,
    )
