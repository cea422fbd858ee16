"""Benchmark results as one self-contained page."""

from itertools import cycle
from pathlib import Path

import jinja2

from drafting.counts import Totals
from serve.bench.charts import Axis, Line, line_chart
from serve.bench.results import Arm, Level, Results, level_name
from serve.bench.summary import arm_lines, caveats, comparisons, rows
from serve.bench.verdict import verdict

# Okabe and Ito's palette, which stays distinct to colour-blind readers.
_OURS, _NO_SPECULATION = "#d55e00", "#212529"
_PEERS = ("#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#868e96")


def throughput_chart(results: Results) -> str:
    colours, lines = cycle(_PEERS), []
    for arm in results.arms:
        ours = arm is results.arms[0]
        colour = _OURS if ours else _NO_SPECULATION if arm.k == 0 else next(colours)
        levels = [level for level in results.levels if arm.at(level)]  # a run may have ended early
        points = [(_time_per_token_ms(arm, level), arm.rate(level)) for level in levels]
        labels = list(map(level_name, results.levels)) if ours else []
        lines.append(Line(arm.name, colour, points, labels, bold=ours))
    times, rates = zip(*(point for line in lines for point in line.points), strict=True)
    x = Axis.logarithmic("Time per token of one request (ms; left is better)", times)
    y = Axis.linear("Output tokens a second", max(rates))
    return line_chart("Throughput against latency", x, y, lines)


def _time_per_token_ms(arm: Arm, level: Level) -> float:
    phases = arm.at(level)
    tokens = sum(phase.output_tokens for phase in phases)
    return sum(phase.time_per_token_ms * phase.output_tokens for phase in phases) / tokens


def _k_chart(arm: Arm) -> str | None:
    points: list[tuple[float, float]] = []
    spans, start = [], 0.0
    for phase in arm.phases:
        for seconds, k in phase.k_over_time:
            points += [(start + seconds, (points[-1][1] if points else k)), (start + seconds, k)]
        name = phase.workload[:12] + f" x{phase.concurrency}" * (not phase.pace)
        # There is no room to name the bands of every repeat, and they come in the same order.
        spans.append((start, start + phase.seconds, "" if phase.repeat else name))
        start += phase.seconds
    if not points:
        return None
    points.append((start, points[-1][1]))
    x = Axis.linear("Seconds under load", start)
    y = Axis.linear("K in use", max(k for _, k in points) + 1, least_step=1)
    return line_chart("K over time", x, y, [Line(arm.name, _OURS, points, bold=True)], spans)


def render(results: Results) -> str:
    subject = results.arms[0]
    counted = sum((Totals(phase.by_k) for phase in subject.phases), Totals())
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return pages.get_template("report.html").render(
        results=results,
        verdict=verdict(results),
        arms=arm_lines(results),
        comparisons=comparisons(results),
        caveats=caveats(results),
        rows=rows(results),
        throughput=throughput_chart(results),
        heat={k: tally for k, tally in counted.by_k.items() if any(tally.drafted)},
        k_chart=_k_chart(subject),
    )
