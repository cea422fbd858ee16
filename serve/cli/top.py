"""`paceline top`: `GET /speculation`, drawn once a second."""

import asyncio
import contextlib
from collections.abc import Iterator

import httpx
from rich import box
from rich.bar import Bar
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from drafting.errors import PacelineError
from drafting.fleet.status import GainStatus, Status
from drafting.tuner.explanation import Explanation
from serve.cli.shared.output import out
from serve.http.client import client_options, speculation

_DECISIONS_SHOWN = 4


def top(url: str, once: bool) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_watch(url, once or not out.is_terminal))


async def _watch(url: str, once: bool) -> None:
    async with httpx.AsyncClient(**client_options(url)) as client:
        picture = draw(await speculation(client))
        if once:
            out.print(picture)
            return
        client.timeout = httpx.Timeout(5)  # after which the picture is marked as out of date
        with Live(picture, console=out, screen=True, auto_refresh=False) as live:
            while True:
                live.refresh()
                await asyncio.sleep(1)
                try:
                    live.update(picture := draw(await speculation(client)))
                except PacelineError as error:
                    live.update(Group(Text(f"Out of date: {error}", "bold red"), picture))


def draw(status: Status) -> Group:
    return Group(*_sections(status))


def _table(*headings: str) -> Table:
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for column in table.columns[1:]:
        column.justify = "right"
    return table


def _sections(status: Status) -> Iterator[RenderableType]:
    mode = "pinned" if status.pinned is not None else "held" if status.held else status.autotuner
    if status.method:
        yield Text(
            f"{status.method}, {status.placement}: K={status.k} ({mode}), "
            f"{status.accepted_tokens:,} of {status.drafted_tokens:,} drafts accepted, "
            f"mean length {status.mean_accepted_length:.2f}",
            "bold",
        )
        for hardware, gain in status.gains.items():
            where = f" on {hardware}" if len(status.gains) > 1 else ""
            yield Text(f"Gain over no speculation{where}: {_gain(gain)}")
    else:
        yield Text("No drafter: speculation is off", "bold")
    for warning in status.warnings:
        yield Text(warning, "yellow")

    replicas = _table("Replica", "Node", "Hardware", "K", "Batch", "tok/s")
    for r in status.replicas:
        figures = (str(r.k), f"{r.batch_size:.1f}", f"{r.tokens_per_second:,.1f}")
        replicas.add_row(*map(Text, (r.id, r.node, r.hardware, *figures)))
    yield from (Text(), replicas, Text())

    if status.drafted_tokens and status.by_source:
        sources = _table("Source", "Drafted", "Accepted", "Share")
        for name, n in status.by_source.items():
            share = f"{n.accepted_tokens / n.drafted_tokens:.0%}" if n.drafted_tokens else ""
            sources.add_row(Text(name), f"{n.drafted_tokens:,}", f"{n.accepted_tokens:,}", share)
        yield from (sources, Text())

    if status.drafters:
        drafters = _table("Drafter", "Node", "Targets", "Sequences", "Load", "Hit rate", "Wait ms")
        for d in status.drafters:
            figures = (f"{d.load:.0%}", f"{d.hit_rate:.0%}", f"{d.wait_ms:.1f}")
            drafters.add_row(*map(Text, (d.id, d.node, str(d.targets), str(d.sequences), *figures)))
        yield from (drafters, Text())
    elif status.placement == "separate":
        yield Text("No drafter is up, so requests go without speculation\n", "yellow")

    if not status.tuners and status.method:
        yield _acceptance(status.acceptance_by_position)
    for hardware, explanation in status.tuners.items():
        if not explanation.steps and not explanation.predictions:
            yield Text(f"{hardware}: no traffic yet")
            continue
        limit = f", admitting {explanation.max_batch_size}" if explanation.max_batch_size else ""
        yield Text(f"{hardware}, at batch {explanation.batch_size}{limit}", "bold")
        yield Columns(
            [_rates(explanation), _acceptance(explanation.acceptance_by_position)], (0, 3)
        )
        yield Text()
        for decision in reversed(explanation.decisions[-_DECISIONS_SHOWN:]):
            change = f"step {decision.step:,}: K {decision.from_k} -> {decision.to_k}  "
            yield Text.assemble((change, "cyan"), decision.reason)


def _gain(gain: GainStatus) -> str:
    if gain["unmeasured"]:
        return f"not measured ({gain['unmeasured']})"
    return "{value:.2f}x ({low:.2f} to {high:.2f})".format_map(gain)


def _rates(explanation: Explanation) -> Table:
    table = _table("K", "Step ms", "Predicted tok/s", "")
    fastest = max((p.tokens_per_second for p in explanation.predictions), default=1)
    for p in explanation.predictions:
        chosen = p.k == explanation.k
        table.add_row(
            f"{p.k}{' *' * chosen}",
            f"{p.step_ms:,.1f}",
            f"{p.tokens_per_second:,.1f}",
            Bar(fastest, 0, p.tokens_per_second, width=12, color="green" if chosen else "default"),
        )
    return table


def _acceptance(shares: list[float]) -> Table:
    table = _table("Position", "Accepted", "")
    for position, share in enumerate(shares, 1):
        table.add_row(str(position), f"{share:.0%}", Bar(1, 0, share, width=10))
    return table
