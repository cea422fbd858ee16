"""`paceline bench`."""

import os
import re
import resource
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from drafting.errors import PacelineError
from drafting.step import MAX_K
from serve.bench import arms, summary
from serve.bench.choices import Choices, numbers, words
from serve.bench.comparison import Comparison
from serve.bench.interrupts import interrupts
from serve.bench.peer_args import check_peer_args, read_peer_args
from serve.bench.results import Results, read_results, write_results
from serve.bench.tables import latency_table, results_table
from serve.bench.verdict import verdict
from serve.cli.check import as_served, check_file
from serve.cli.shared.output import err, out, say
from serve.config.file import App


@dataclass(frozen=True)
class Peers:
    """The options that only a comparison takes, as they were typed."""

    k: str | None
    args: Sequence[str]
    one_at_a_time: bool
    ngram: str | None = None


def bench(
    subjects: Sequence[str], choices: Choices, peers: Peers, json: Path | None, report: Path | None
) -> None:
    _check_outputs({"--json": json, "--report": report}, [*map(Path, subjects), *choices.prompts])
    kind = _kind_of(subjects, peers)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each stream is a socket
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    if kind == "results":
        results = read_results(Path(subjects[0]))
    else:
        tell = partial(err.print, soft_wrap=True)
        comparison = Comparison(choices.load(), partial(_save, path=json), tell)
        interrupts.listen()
        if kind == "config":
            results = _compare(list(map(Path, subjects)), peers, comparison)
        elif peers.k:
            results = comparison.of_pins(subjects[0], _pins(peers.k))
        else:
            results = comparison.of_endpoint(*subjects)
    _save(results, json)

    _print(results)
    if report:
        from serve.bench.report import render

        report.write_text(render(results), encoding="utf-8")


def _check_outputs(outputs: dict[str, Path | None], inputs: list[Path]) -> None:
    for option, output in outputs.items():
        if not output:
            continue
        if output.is_dir() or not os.access(output.parent, os.W_OK):
            raise PacelineError(
                f"{option}: cannot write {output}; name a file in an existing folder"
            )
        if output.resolve() in [path.resolve() for path in inputs]:
            raise PacelineError(f"{option} would overwrite {output}; name another file")
        inputs = [*inputs, output]


def _kind_of(subjects: Sequence[str], peers: Peers) -> str:
    def kind_of(subject: str) -> str:
        if not Path(subject).exists() and re.match(r"https?://|[\w.\[\]:-]+:\d+(/|$)", subject):
            return "address"
        return "results" if subject.lower().endswith(".json") else "config"

    kind, *others = map(kind_of, subjects)
    if others and (kind == "results" or set(others) != {kind}):
        raise PacelineError(
            f"cannot compare {' with '.join(subjects)}; give only configs, only addresses, or "
            "one file of results. Traffic goes after --prompts"
        )
    if peers.k and kind == "address" and others:
        raise PacelineError("--k pins one deployment; give one address, or leave it out")
    given = {"--peer-arg": peers.args, "--one-at-a-time": peers.one_at_a_time}
    for option, value in (given | {"--ngram-k": peers.ngram, "--k": peers.k}).items():
        if value and kind != "config" and (option, kind) != ("--k", "address"):
            raise PacelineError(
                f"{option} is for starting plain vLLM; give a config, or leave it out"
            )
    return kind


def _fixed(text: str, most: int) -> tuple[list[int], bool]:
    """The numbers in `--k`, and whether `auto` is beside them."""
    rest = [word for word in words(text) if word.lower() != "auto"]
    fixed = numbers("--k", ",".join(rest), 0, most, " or auto") if rest else []
    return list(dict.fromkeys(fixed)), len(rest) < len(words(text))


def _pins(text: str) -> list[int | None]:
    """The subject first, and 0, which every gain is measured against, last."""
    fixed, auto = _fixed(text, MAX_K)
    subjects: list[int | None] = [None] if auto or not any(fixed) else []
    return [*subjects, *filter(None, fixed), 0]


def _compare(paths: list[Path], peers: Peers, comparison: Comparison) -> Results:
    peer_args = read_peer_args(peers.args)
    files = [as_served(check_file(path)) for path in paths]
    for path, file in zip(paths, files, strict=True):
        file.refuse_ray_service("bench")
        if len(file.apps) > 1:
            raise PacelineError(
                f"{path} has several applications, and an arm is one; start it, and give a "
                "model's URL"
            )
    apps = [file.apps[0] for file in files]
    fixed, copies = _plain_lengths(apps[0], peers, has_rivals=len(apps) > 1)
    if (fixed or copies) and apps[0].config.has_several_targets:
        raise PacelineError(
            "plain vLLM is one engine, so a comparison needs one application with "
            "target.replicas: 1; to measure a fleet, start it and give its URL"
        )
    if peer_args and not fixed and not copies:
        raise PacelineError("--peer-arg is for plain vLLM, which runs here only with --k; add it")
    check_peer_args(apps[0].config.engine_spec(), peer_args)
    plain = [arms.plain(apps[0], n, peer_args) for n in fixed]
    plain += (arms.plain(apps[0], n, peer_args, ngram=True) for n in dict.fromkeys(copies))

    # On a GPU an engine takes the whole device.
    configs = [app.config for app in apps]
    on_cpu = all(demand.accelerator.is_cpu for config in configs for demand in config.demands())
    together = on_cpu and not peers.one_at_a_time
    devices = dict.fromkeys(f"{c.engine_spec().devices} x {c.accelerator.name}" for c in configs)
    hardware = {"accelerator": " or ".join(devices)}
    if len(apps) > 1:
        return comparison.of_arms([*_rivals(paths, apps), *plain], together, hardware, "rivals")
    with arms.variants(files[0], apps[0]) as variants:
        contenders = [arms.paceline(paths[0], apps[0]), *variants, *plain]
        return comparison.of_arms(contenders, together, hardware)


def _plain_lengths(app: App, peers: Peers, has_rivals: bool) -> tuple[list[int], list[int]]:
    """The K values of plain vLLM, with the config's drafter and with n-gram lookup."""
    largest = app.config.drafter.max_k if app.config.drafter else 0
    default = sorted({0, largest, *(n for n in (1, 3, 5, 7, 11) if n < largest)})
    fixed = [] if peers.ngram or has_rivals else [0] if app.config.drafter_spec() else default
    if peers.k:  # the config itself is `auto`
        fixed = _fixed(peers.k, largest)[0]
    return fixed, numbers("--ngram-k", peers.ngram, 1, MAX_K) if peers.ngram else []


def _rivals(paths: list[Path], apps: list[App]) -> list[arms.Contender]:
    files, found = [path.name for path in paths], []
    for number, (path, app) in enumerate(zip(paths, apps, strict=True), 1):
        name = path.name if files.count(path.name) == 1 else str(path)
        arm = arms.paceline(path, app, name + f" ({number})" * (paths.count(path) > 1))
        has = [Path(app.config.target.model).name, *arm.has]
        found.append(replace(arm, k=None if app.config.drafter else 0, has=has))
    return found


def _save(results: Results, path: Path | None) -> None:
    if path:
        write_results(results, path)


def _print(results: Results) -> None:
    for table in filter(None, (results_table(results), latency_table(results))):
        out.print(table)
    say(f"Benchmarked on {summary.machine_line(results)}")
    for line in summary.arm_lines(results):
        say(f"  {line}")
    for heading, lines in summary.comparisons(results).items():
        say("\n  ".join([f"\n{heading}:", *lines]))
    say("\n".join(["", *summary.caveats(results), "", verdict(results)]))
