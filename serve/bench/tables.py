"""Results as tables for a terminal."""

from rich import box
from rich.table import Table

from serve.bench.results import Results
from serve.bench.summary import Row, rows

_POSITIONS_SHOWN = 15


def _table(results: Results, *headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    is_open = isinstance(results.levels[0], str)
    for heading in ("Workload", "Pace" if is_open else "Streams", "Arm"):
        table.add_column(
            heading, justify="right" if heading == "Streams" else "left", overflow="fold"
        )
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _names(row: Row) -> tuple[str, str, str]:
    return row.workload, str(row.level), row.arm


def results_table(results: Results) -> Table:
    table = _table(results, "tok/s", "TTFT ms", "ms a token", "Accepted length")
    table.add_column("% by position")
    for section in rows(results):
        for row in section:
            shares = row.tally.acceptance_by_position
            table.add_row(
                *_names(row),
                f"{row.output_tokens_per_second:,.1f}",
                f"{row.ttft_ms:,.0f}",
                f"{row.time_per_token_ms:,.1f}",
                f"{row.tally.mean_accepted_length:.2f}" if shares else "",
                " ".join(f"{100 * share:.0f}" for share in shares[:_POSITIONS_SHOWN]),
            )
        table.add_section()
    return table


def latency_table(results: Results) -> Table | None:
    """None for results from before each request's times were kept."""
    if not results.arms[0].phases[0].ttfts_ms:
        return None
    headings = ("Requests", "TTFT\np50", "p95", "p99", "Token\np50", "p95", "p99")
    table = _table(results, *headings)
    table.caption = "In ms: the time to the first token, and per token after it"
    for section in rows(results):
        for row in section:
            table.add_row(*_names(row), f"{row.requests:,}", *row.percentiles())
        table.add_section()
    return table
