"""The commands' arguments. Each imports its work only when it runs, so `--help` is quick."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from cluster.haproxy import haproxy_environment
from drafting.environment import LOCAL_ENVIRONMENT, QUIET_ENVIRONMENT, QUIET_RAY
from drafting.errors import PacelineError
from serve.cli.shared.output import complain, say

app = typer.Typer(
    help="LLM serving whose speculative decoding tunes itself.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A Ray Serve config.")]
Url = Annotated[str, typer.Argument(metavar="URL", help="Such as http://127.0.0.1:8000.")]
Offline = Annotated[bool, typer.Option("--offline", help="Read no model files.")]
GpusPerNode = Annotated[int, typer.Option(min=1, max=256, help="The GPUs of one node.")]
PromptKey = Annotated[str | None, typer.Option(help="The key or column that holds a prompt.")]
_ADDRESS = "A running Ray cluster: auto, or its head's HOST:6379."


def run_command_line() -> None:
    try:
        app(prog_name="paceline")
    except PacelineError as error:
        complain("error", str(error))
        sys.exit(1)


@app.callback()
def _set_environment(context: typer.Context) -> None:
    joins_a_cluster = context.invoked_subcommand in ("plan", "rollout")
    local = QUIET_RAY if joins_a_cluster else LOCAL_ENVIRONMENT
    os.environ.update(QUIET_ENVIRONMENT | local | haproxy_environment(os.environ))


@app.command()
def init(
    config: Annotated[Path, typer.Argument(help="The file to write.")] = Path("config.yaml"),
    recipe: Annotated[str | None, typer.Option(metavar="NAME", help="Copy a ready config.")] = None,
    recipes: Annotated[bool, typer.Option("--recipes", help="List the ready configs.")] = False,
    from_vllm: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND|FILE",
            help="Convert a `vllm serve` or `docker run` line, a script or a ray.serve.llm config.",
        ),
    ] = None,
    accelerator: Annotated[str | None, typer.Option(help="Such as cpu or MI300X.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the file.")] = False,
) -> None:
    """Write a starting config."""
    from serve.cli.init import init, list_recipes

    if recipes:
        say("\n".join(list_recipes()))
    else:
        init(config, recipe, from_vllm, accelerator, force)


@app.command()
def run(
    config: ConfigPath = Path("config.yaml"),
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Listen here instead.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Ray's and vLLM's logs.")] = False,
) -> None:
    """Check a config and serve it on this machine."""
    from serve.cli.run import run

    run(config, port, verbose)


@app.command()
def check(
    config: ConfigPath = Path("config.yaml"),
    offline: Offline = False,
) -> None:
    """Find every fault in a config, without a GPU, a cluster or the weights."""
    from serve.cli.check import as_served, check_file, print_graphs

    print_graphs(as_served(check_file(config, offline), offline))
    say(f"{config} has no faults.")


@app.command()
def bench(
    subjects: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="URL...|CONFIG...|RESULTS.json",
            help="Endpoints or configs to compare, or results to show. One config is compared "
            "with plain vLLM.",
            show_default="config.yaml",
        ),
    ] = None,
    prompts: Annotated[
        list[Path] | None,
        typer.Option(help="Prompts, a log or a trace, or a folder. Each file is a workload."),
    ] = None,
    prompt_key: PromptKey = None,
    concurrency: Annotated[
        str | None, typer.Option(help="Numbers of streams.", show_default="1,8,32")
    ] = None,
    rate: Annotated[str | None, typer.Option(help="Requests a second, in an open loop.")] = None,
    speed: Annotated[
        float | None, typer.Option(help="Replay a log this many times as fast.", show_default="1")
    ] = None,
    duration: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Of a phase: 30 at a rate, and up to 600 of a replay."
        ),
    ] = None,
    k: Annotated[
        str | None,
        typer.Option("--k", help="A URL's pins, such as 0,3,auto, or plain vLLM's K values."),
    ] = None,
    ngram_k: Annotated[
        str | None, typer.Option(help="K values of plain vLLM's n-gram lookup, as peers.")
    ] = None,
    shift: Annotated[
        bool, typer.Option("--shift", help="Run each workload in turn at each concurrency.")
    ] = False,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Of each answer.", show_default="its own, or 128")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(min=1, help="The least in a phase (8), or the most in one of a replay."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="The least requests for each stream.")] = 1,
    repeats: Annotated[
        int, typer.Option(min=1, max=1000, help="Of each phase. More give narrower intervals.")
    ] = 3,
    peer_arg: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An engine option for plain vLLM only."),
    ] = None,
    one_at_a_time: Annotated[
        bool, typer.Option("--one-at-a-time", help="Never keep two arms in memory.")
    ] = False,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write a page of charts here.")] = None,
) -> None:
    """Measure what speculation gains on your traffic, or compare configs."""
    from serve.bench.choices import Choices
    from serve.cli.bench import Peers, bench

    pace, sizes = (concurrency, rate, speed, duration), (max_tokens, requests, rounds, repeats)
    choices = Choices(prompts or [], prompt_key, *pace, shift, *sizes)
    peers = Peers(k, peer_arg or [], one_at_a_time, ngram_k)
    bench(subjects or ["config.yaml"], choices, peers, json, report)


@app.command()
def verify(
    url: Url,
    prompts: Annotated[
        list[Path] | None, typer.Option(help="A file of prompts, or a folder of them.")
    ] = None,
    prompt_key: PromptKey = None,
    concurrency: Annotated[int, typer.Option(min=2, max=4096, help="Requests at once.")] = 8,
    max_tokens: Annotated[int, typer.Option(min=2, help="Of each answer.")] = 48,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The log-probability gap that counts as a near tie.")
    ] = 0.3,
    min_acceptance: Annotated[
        float, typer.Option(min=0, max=1, help="The least share of first drafts accepted.")
    ] = 0.2,
) -> None:
    """Prove, at each K, that a deployment returns the target's own tokens. It pins K meanwhile."""
    from serve.bench.prompts import read_workloads
    from serve.cli.verify import Standard, verify

    standard = Standard(concurrency, max_tokens, tolerance, min_acceptance)
    verify(url, read_workloads(prompts or [], prompt_key), standard)


@app.command()
def top(
    url: Url = "http://127.0.0.1:8000",
    once: Annotated[bool, typer.Option("--once", help="Print the view once and exit.")] = False,
) -> None:
    """Watch each replica's K, the tuner's predictions and its reasons."""
    from serve.cli.top import top

    top(url, once)


@app.command()
def plan(
    config: ConfigPath = Path("config.yaml"),
    nodes: Annotated[
        int | None, typer.Option(min=1, max=20_000, help="Otherwise as few as will do.")
    ] = None,
    gpus_per_node: GpusPerNode = 8,
    address: Annotated[str | None, typer.Option(help=_ADDRESS)] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, not a drawing.")] = False,
) -> None:
    """Draw which replica would take which GPUs, on a described cluster or a live one."""
    from serve.cli.plan import plan

    plan(config, nodes, gpus_per_node, address, json)


@app.command()
def rollout(
    config: ConfigPath = Path("config.yaml"),
    address: Annotated[str, typer.Option(help=_ADDRESS)] = "auto",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Stop before applying.")] = False,
    allow_downtime: Annotated[
        bool, typer.Option("--allow-downtime", help="Take a lone replica down if need be.")
    ] = False,
    offline: Offline = False,
) -> None:
    """Apply a config to a cluster, follow it, and roll it back if it is worse."""
    from serve.cli.rollout import rollout

    rollout(config, address, dry_run, allow_downtime, offline)


@app.command()
def render(
    image: Annotated[str, typer.Option(help="An image built from infra/.")],
    config: ConfigPath = Path("config.yaml"),
    name: Annotated[str | None, typer.Option(help="Otherwise the application's.")] = None,
    namespace: Annotated[str | None, typer.Option(help="Otherwise kubectl's.")] = None,
    gpus_per_node: GpusPerNode = 8,
    spare_nodes: Annotated[int, typer.Option(min=0, max=1000, help="Room to surge.")] = 0,
    cache_claim: Annotated[
        str | None, typer.Option(help="A volume claim for models, in place of each node's disk.")
    ] = None,
    in_place: Annotated[
        bool, typer.Option("--in-place", help="Never build a second cluster for an upgrade.")
    ] = False,
    redis: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Lets engines outlive Ray's head.")
    ] = None,
    keys_secret: Annotated[
        str | None, typer.Option(help="A Secret whose keys.yaml has the tenants' keys.")
    ] = None,
    previous: Annotated[
        Path | None, typer.Option(help="The manifest that runs now, for exact warnings.")
    ] = None,
) -> None:
    """Print a KubeRay RayService for a config."""
    from serve.cli.render import Choices, render

    workers = (gpus_per_node, spare_nodes, cache_claim)
    choices = Choices(image, name, namespace, *workers, in_place, redis, keys_secret, previous)
    print(render(config, choices), end="")
