"""Results as tables for a terminal."""

from collections.abc import Callable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from serve.bench.results import Results, level_name
from serve.bench.summary import Row, rows

_POSITIONS_SHOWN = 15


def _table(results: Results, headings: Sequence[str], cells: Callable[[Row], list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Phase and arm", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for section in rows(results):
        table.add_row(Text(f"{section[0].workload} at {level_name(section[0].level)}", "bold"))
        for row in section:
            table.add_row(Text(f"  {row.arm}"), *cells(row))
    return table


def results_table(results: Results) -> Table:
    def cells(row: Row) -> list[str]:
        shares = row.tally.acceptance_by_position
        return [
            f"{row.output_tokens_per_second:,.1f}",
            f"{row.ttft_ms:,.0f}",
            f"{row.time_per_token_ms:,.1f}",
            f"{row.tally.mean_accepted_length:.2f}" if shares else "",
            " ".join(f"{100 * share:.0f}" for share in shares[:_POSITIONS_SHOWN]),
        ]

    headings = ("tok/s", "TTFT\nms", "ms a\ntoken", "Accepted\nlength", "% by position")
    table = _table(results, headings, cells)
    table.columns[-1].justify, table.columns[-1].no_wrap = "left", False
    return table


def latency_table(results: Results) -> Table | None:
    """None for results from before each request's times were kept."""
    if not results.arms[0].phases[0].ttfts_ms:
        return None
    headings = ("Requests", "TTFT\np50", "p95", "p99", "Token\np50", "p95", "p99")
    table = _table(results, headings, lambda row: [f"{row.requests:,}", *row.percentiles()])
    table.caption = "In ms: the time to the first token, and per token after it"
    return table
