"""The ratios and rows drawn from results, which the terminal and the report both show."""

from dataclasses import dataclass
from statistics import fmean, median

from drafting.counts import Tally
from serve.bench.intervals import Estimate, estimate
from serve.bench.results import Arm, Phase, Results


@dataclass(frozen=True)
class Row:
    """One arm on one workload at one level, over all repeats."""

    workload: str
    concurrency: int
    arm: str
    output_tokens_per_second: float
    ttft_ms: float
    time_per_token_ms: float
    tally: Tally
    ratio: str | None


def ratio(
    ours: Arm, peer: Arm, level: int | None = None, workload: str | None = None
) -> Estimate | None:
    """Our speed over the peer's, from the turns that both took."""
    samples = [
        ((a.workload, a.concurrency), a.output_tokens_per_second / b.output_tokens_per_second)
        for a, b in ours.pairs(peer)
        if level in (None, a.concurrency) and workload in (None, a.workload)
    ]
    return estimate(samples) if samples else None


def _at_level(ours: Arm, peers: list[Arm], level: int) -> list[str]:
    ratios = [(peer, found) for peer in peers if (found := ratio(ours, peer, level))]

    def over_the_best(what: str, among: list[tuple[Arm, Estimate]]) -> str:
        # Not by tok/s: peers of different groups had other prompts, at another time.
        peer, found = min(among, key=lambda pair: pair[1].value)
        return f"{found.text()} over the best {what} ({peer.name})"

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
        speed = estimate((p.workload, p.output_tokens_per_second) for p in ours.at(level))
        alone = [speed.text("{:,.1f}", " tok/s", "turn")]
        found[f"At {level} stream{'s' * (level > 1)}"] = _at_level(ours, peers, level) or alone
    if peers and len({(phase.workload, phase.concurrency) for phase in ours.phases}) > 1:
        found["Over all phases"] = [
            f"{overall.text()} over {peer.name}" for peer in peers if (overall := ratio(ours, peer))
        ]
    return found


def caveats(results: Results) -> list[str]:
    ours, *peers = results.arms
    lines = ["Figures are geometric means, with 95% intervals."]
    if rates := [phase.hit_rate for phase in ours.phases if phase.hit_rate is not None]:
        lines.append(f"The drafters foresaw {fmean(rates):.0%} of rounds.")
    if any(peer.alternated for peer in peers):
        lines.append(f"Peers took turns with {ours.name}, and arms that waited were paused.")
    if later := [peer.name for peer in peers if not peer.alternated]:
        how = f"{' and '.join(later)} ran after {ours.name}"
        if len(later) == len(peers):
            how = "The arms ran one after another"
        lines.append(f"{how}, not in turns, so those intervals miss drift in the machine's speed.")
    if results.reused_prompts:
        cache = "was kept from" if results.salted else "may have been helped by"
        lines.append(
            f"{results.reused_prompts} of {ours.name}'s {sum(p.requests for p in ours.phases)} "
            f"requests repeated a prompt, which {cache} the prefix cache. Give more with --prompts."
        )
    if not results.finished:
        lines.append("The run ended early: these are the turns that it completed.")
    return lines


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
    for workload, level in dict.fromkeys((p.workload, p.concurrency) for p in ours.phases):
        section = []
        for arm in results.arms:
            if phases := [phase for phase in arm.at(level) if phase.workload == workload]:
                found = None if arm is ours else ratio(ours, arm, level, workload)
                section.append(_row(arm.name, phases, found))
        sections.append(section)
    return sections


def _row(arm: str, phases: list[Phase], found: Estimate | None) -> Row:
    tokens = [phase.output_tokens for phase in phases]
    return Row(
        phases[0].workload,
        phases[0].concurrency,
        arm,
        sum(tokens) / sum(phase.seconds for phase in phases),
        median(phase.ttft_ms for phase in phases),
        fmean([phase.time_per_token_ms for phase in phases], tokens),
        sum((tally for phase in phases for tally in phase.by_k.values()), Tally()),
        found.text() if found else None,
    )
