"""`paceline bench`."""

import asyncio
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from pathlib import Path

from rich import box
from rich.table import Table

from drafting.faults import PacelineError
from serve.bench import arms, machine
from serve.bench.load import Load, measure
from serve.bench.results import Arm, Phase, Results, read_results
from serve.cli.check import check_file
from serve.cli.output import err, out, say

_Contender = tuple[str, int | None, AbstractContextManager[str]]


def numbers(option: str, text: str, least: int, most: int) -> list[int]:
    words = re.split(r"[,\s]+", text.strip(", "))
    if not all(word.isdecimal() and least <= int(word[:9]) <= most for word in words):
        raise PacelineError(
            f"{option} is {text!r}; list whole numbers from {least} to {most}, with commas"
        )
    return [int(word) for word in words]


def bench(subject: str, load: Load, k: str | None, json: Path | None, report: Path | None) -> None:
    path = Path(subject)
    for option, output in (("--json", json), ("--report", report)):
        if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
            raise PacelineError(
                f"{option}: cannot write {output}; name a file in an existing folder"
            )
        if output and output.resolve() == path.resolve():
            raise PacelineError(f"{option} would overwrite {subject}; name another file")
    # As for Ctrl-C, so that the server in hand is stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    is_url = not path.exists() and re.match(r"https?://|[\w.\[\]:-]+:\d+(/|$)", subject)
    if k and (is_url or path.suffix.lower() == ".json"):
        raise PacelineError("--k is for starting plain vLLM; give a config, or leave it out")
    if is_url:
        results = _run([("endpoint", None, nullcontext(subject))], load, {}, json)
    elif path.suffix.lower() == ".json":
        results = read_results(path)
        _save(results, json)
    else:
        results = _compare(path, k, load, json)

    out.print(results_table(results))
    for line in results.comparisons():
        say(line)
    if report:
        from serve.bench.report import render

        report.write_text(render(results), encoding="utf-8")


def _compare(path: Path, k: str | None, load: Load, json: Path | None) -> Results:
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
    fixed = numbers("--k", k, 0, largest) if k else [0] if config.drafter_spec() else default

    def contenders() -> Iterator[_Contender]:
        yield "Paceline", None, arms.paceline(path, app)
        if config.drafter_spec():
            yield "overlap off", None, arms.variant(file, app, "drafter", overlap=False)
            own = ("placement", "replicas", "accelerator", "num_gpus", "engine_args", "overlap")
            yield "colocated", None, arms.variant(file, app, "drafter", **dict.fromkeys(own))
            yield "K=0", None, arms.variant(file, app, "autotune", enabled=True, lengths=[0])
        for n in dict.fromkeys(fixed):
            yield f"vLLM K={n}" if n else "vLLM, no speculation", n, arms.plain_vllm(app, n)

    devices = f"{config.engine_spec().devices} x {config.accelerator.name}"
    return _run(list(contenders()), load, {"accelerator": devices}, json)


def _run(
    contenders: list[_Contender], load: Load, hardware: dict[str, str], json: Path | None
) -> Results:
    measured: list[Arm] = []
    for name, k, serving in contenders:
        err.print(f"Measuring {name}")
        began = time.monotonic()
        with serving as url:
            start_seconds = time.monotonic() - began if hardware else None
            model, phases = asyncio.run(measure(url, load, _print_progress))
        measured.append(Arm(name=name, k=k, start_seconds=start_seconds, phases=phases))
        results = Results(
            format="paceline-bench",
            version=1,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            model=model,
            max_tokens=load.max_tokens,
            versions=machine.versions(),
            hardware=machine.hardware() | hardware,
            arms=measured,
        )
        _save(results, json)  # after each arm, so that a later failure loses nothing
    return results


def _save(results: Results, path: Path | None) -> None:
    if path:
        path.write_text(results.model_dump_json() + "\n", encoding="utf-8")


def _print_progress(phase: Phase) -> None:
    err.print(
        f"  {phase.workload} x {phase.concurrency}: {phase.output_tokens_per_second:.1f} tok/s"
    )


def results_table(results: Results) -> Table:
    table = Table("Workload", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Streams", justify="right")
    table.add_column("Arm")
    for heading in ("tok/s", "TTFT ms", "ms a token", "Accepted length"):
        table.add_column(heading, justify="right")
    table.add_column("% by position")
    for phases in zip(*(arm.phases for arm in results.arms), strict=False):
        for arm, phase in zip(results.arms, phases, strict=True):
            table.add_row(
                phase.workload,
                str(phase.concurrency),
                arm.name,
                f"{phase.output_tokens_per_second:,.1f}",
                f"{phase.ttft_ms:,.0f}",
                f"{phase.time_per_token_ms:,.1f}",
                f"{phase.mean_accepted_length:.2f}" if phase.mean_accepted_length else "",
                " ".join(f"{100 * share:.0f}" for share in phase.acceptance_by_position),
            )
        table.add_section()
    return table
