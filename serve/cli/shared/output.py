"""The terminal. Markup is off, so that users' text is printed as it is."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from drafting.errors import Fault

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_STYLES = {"error": "bold red", "warning": "yellow", "skipped": "dim"}


def say(text: str) -> None:
    """Print without wrapping, so that commands and paths can be copied."""
    out.print(text, soft_wrap=True)


def complain(level: str, text: str) -> None:
    err.print(Text.assemble((f"{level}: ", _STYLES[level]), text), soft_wrap=True)


def print_faults(faults: Iterable[Fault]) -> None:
    for fault in sorted(faults, key=lambda f: (list(_STYLES).index(f.level), f.line or 0)):
        complain(fault.level, str(fault))
