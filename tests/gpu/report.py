"""A pytest plugin that keeps a run's outcomes, and the short report that it makes of them."""

import json
import re
import time
from collections import Counter, defaultdict

from rich.console import Console
from rich.table import Table

OUTCOMES = ("passed", "failed", "skipped")
_RAISED = re.compile(r"\b[\w.]*(?:Error|Exception): .*")
_WIDTH, _MOST_CAUSES, _MOST_NAMES = 120, 10, 3


def cause_of(report):
    """Where an engine died, the message is the end of its log, with its exceptions in it."""
    crash = getattr(report.longrepr, "reprcrash", None)
    first, *rest = (crash.message if crash else report.longreprtext).strip().splitlines()
    raised = [found[0] for line in rest if (found := _RAISED.search(line))]
    lines = raised or [first, *rest[-1:]]
    return tuple(line.strip()[: 2 * _WIDTH] for line in dict.fromkeys(lines))[:3]


def _table(headings, rows):
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(width=_WIDTH, color_system=None, markup=False)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


class Report:
    def __init__(self):
        self._began, self._selected = time.monotonic(), 0
        self._outcomes, self._causes = {}, defaultdict(list)

    def pytest_collection_finish(self, session):
        self._selected = len(session.items)

    def pytest_collectreport(self, report):
        if report.failed:
            self._note(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._note(report)

    def _note(self, report):
        self._outcomes[report.nodeid] = report.outcome
        if report.failed:
            self._causes[cause_of(report)].append(report.nodeid)

    def _result(self):
        counts = Counter(self._outcomes.values())
        left = max(self._selected - len(self._outcomes), 0)
        verdict = "FAILED" if counts["failed"] else "PASSED"
        if not counts["failed"] and (left or not counts["passed"]):
            verdict = "INCOMPLETE"
        parts = [f"{counts[outcome]} {outcome}" for outcome in OUTCOMES] + [f"{left} not run"]
        return f"{verdict}: {', '.join(parts)}, in {(time.monotonic() - self._began) / 60:.0f} min"

    def _by_file(self):
        files = defaultdict(Counter)
        for name, outcome in self._outcomes.items():
            files[name.partition("::")[0]][outcome] += 1
        rows = (
            [file, *(counts[outcome] for outcome in OUTCOMES)] for file, counts in files.items()
        )
        return _table(("tests", *OUTCOMES), rows)

    def _failures(self):
        """Tests that share an engine fail alike, so each cause is given once."""
        for cause, names in list(self._causes.items())[:_MOST_CAUSES]:
            lines = [*cause, *(f"  in {name}" for name in names[:_MOST_NAMES])]
            if len(names) > _MOST_NAMES:
                lines.append(f"  and {len(names) - _MOST_NAMES} more")
            yield "\n".join(lines)
        if len(self._causes) > _MOST_CAUSES:
            yield f"And {len(self._causes) - _MOST_CAUSES} more causes."

    def text(self, facts, engines):
        """`engines` are the lines that `tests.engine.device.vouch_for` wrote."""
        head = {"Result": self._result(), **facts}
        parts = [
            "\n".join(f"{name + ':':11}{fact}" for name, fact in head.items()),
            self._by_file(),
        ]
        if distinct := [json.loads(line) for line in sorted(set(engines))]:
            parts.append(_table(distinct[0], (engine.values() for engine in distinct)))
        return "\n\n".join(["Paceline's engine tests", *parts, *self._failures()]) + "\n"
