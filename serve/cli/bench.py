"""`paceline bench`."""

import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich import box
from rich.table import Table

from drafting.errors import PacelineError
from drafting.step import MAX_K
from serve.bench import arms, summary
from serve.bench.comparison import Comparison
from serve.bench.load import Load
from serve.bench.peer_args import check_peer_args, read_peer_args
from serve.bench.results import Results, read_results, write_results
from serve.cli.check import check_file
from serve.cli.shared.output import err, out, say

_POSITIONS_SHOWN = 15


@dataclass(frozen=True)
class Peers:
    """The options that only a comparison takes, as they were typed."""

    k: str | None
    args: Sequence[str]
    one_at_a_time: bool
    ngram: str | None = None


def numbers(option: str, text: str, least: int, most: int) -> list[int]:
    words = re.split(r"[,\s]+", text.strip(", "))
    if not all(word.isdecimal() and least <= int(word[:9]) <= most for word in words):
        raise PacelineError(
            f"{option} is {text!r}; list whole numbers from {least} to {most}, with commas"
        )
    return [int(word) for word in words]


def bench(subject: str, load: Load, peers: Peers, json: Path | None, report: Path | None) -> None:
    path = Path(subject)
    for option, output in (("--json", json), ("--report", report)):
        if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
            raise PacelineError(
                f"{option}: cannot write {output}; name a file in an existing folder"
            )
        if output and output.resolve() == path.resolve():
            raise PacelineError(f"{option} would overwrite {subject}; name another file")
    for number in (signal.SIGTERM, signal.SIGHUP):  # as for Ctrl-C, so that the servers are ended
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)

    is_url = not path.exists() and re.match(r"https?://|[\w.\[\]:-]+:\d+(/|$)", subject)
    given = {"--k": peers.k, "--peer-arg": peers.args, "--one-at-a-time": peers.one_at_a_time}
    for option, value in (given | {"--ngram-k": peers.ngram}).items():
        if value and (is_url or path.suffix.lower() == ".json"):
            raise PacelineError(
                f"{option} is for starting plain vLLM; give a config, or leave it out"
            )
    comparison = Comparison(load, partial(_save, path=json), err.print)
    if is_url:
        results = comparison.of_endpoint(subject)
    elif path.suffix.lower() == ".json":
        results = read_results(path)
    else:
        results = _compare(path, peers, comparison)
    _save(results, json)

    _print(results)
    if report:
        from serve.bench.report import render

        report.write_text(render(results), encoding="utf-8")


def _compare(path: Path, peers: Peers, comparison: Comparison) -> Results:
    peer_args = read_peer_args(peers.args)
    file = check_file(path)
    app, *others = file.apps
    config = app.config
    if others or config.demands()[0].replicas > 1:
        raise PacelineError(
            "plain vLLM is one engine, so a comparison needs one application with "
            "target.replicas: 1; to measure a fleet, start it and give its URL"
        )
    largest = config.drafter.max_k if config.drafter else 0
    default = sorted({0, largest, *(n for n in (1, 3, 5, 7, 11) if n < largest)})
    fixed = [] if peers.ngram else [0] if config.drafter_spec() else default
    if peers.k:
        fixed = numbers("--k", peers.k, 0, largest)
    copies = numbers("--ngram-k", peers.ngram, 1, MAX_K) if peers.ngram else []
    check_peer_args(config.engine_spec(), peer_args)

    # On a GPU an engine takes the whole device.
    on_cpu = all(demand.accelerator.is_cpu for demand in config.demands())
    devices = f"{config.engine_spec().devices} x {config.accelerator.name}"
    with arms.variants(file, app) as variants:
        contenders = [arms.paceline(path, app), *variants]
        contenders += (arms.plain(app, n, peer_args) for n in dict.fromkeys(fixed))
        contenders += (arms.plain(app, n, peer_args, ngram=True) for n in dict.fromkeys(copies))
        together = on_cpu and not peers.one_at_a_time
        return comparison.of_arms(contenders, together, {"accelerator": devices})


def _save(results: Results, path: Path | None) -> None:
    if path:
        write_results(results, path)


def _print(results: Results) -> None:
    out.print(results_table(results))
    say(f"Benchmarked on {summary.machine_line(results)}")
    for line in summary.arm_lines(results):
        say(f"  {line}")
    for heading, lines in summary.comparisons(results).items():
        say("\n  ".join([f"\n{heading}:", *lines]))
    say("\n".join(["", *summary.caveats(results)]))


def results_table(results: Results) -> Table:
    table = Table("Workload", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Streams", justify="right")
    table.add_column("Arm")
    for heading in ("tok/s", "TTFT ms", "ms a token", "Accepted length"):
        table.add_column(heading, justify="right")
    table.add_column("% by position")
    for section in summary.rows(results):
        for row in section:
            shares = row.tally.acceptance_by_position
            table.add_row(
                row.workload,
                str(row.concurrency),
                row.arm,
                f"{row.output_tokens_per_second:,.1f}",
                f"{row.ttft_ms:,.0f}",
                f"{row.time_per_token_ms:,.1f}",
                f"{row.tally.mean_accepted_length:.2f}" if shares else "",
                " ".join(f"{100 * share:.0f}" for share in shares[:_POSITIONS_SHOWN]),
            )
        table.add_section()
    return table
