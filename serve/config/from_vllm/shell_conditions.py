"""The conditions and loops of a script, and which branches its own values decide."""

import operator
import re
from dataclasses import dataclass, field

from serve.config.from_vllm.shell_words import Variables, expand_value, unknown, why_unknown

_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@dataclass
class Block:
    """An open condition or loop. Throughout, None means that only a shell could tell."""

    before: Variables
    keyword: str
    runs: bool | None = None
    """Whether the current branch does."""
    has_run: bool | None = False
    """Whether an earlier one did."""
    changed: set[str] = field(default_factory=set)

    def start_branch(self, holds: bool | None) -> None:
        if self.has_run or holds is False:
            self.runs = False
        else:
            self.runs = holds if self.keyword == "if" and self.has_run is False else None

    def end_branch(self, variables: Variables) -> Variables:
        """The variables that the next branch starts with."""
        if self.runs:
            self.before, self.has_run = variables, True
        elif self.runs is None:
            self.changed |= {name for name, v in variables.items() if self.before.get(name) != v}
            self.has_run = self.has_run or None
        self.runs = False if self.has_run else None
        return dict(self.before)

    def close(self, variables: Variables) -> Variables:
        return self.end_branch(variables) | {name: [undecided(name)] for name in self.changed}


def outcome(words: list[str], variables: Variables) -> bool | None:
    """That of a test which compares two known values, or asks whether one is empty."""
    if len(words) < 4 or (words[0], words[-1]) not in (("[", "]"), ("[[", "]]")):
        return None
    values = [expand_value(word, dict(variables)) for word in words[1:-1]]
    if any(map(why_unknown, values)):
        return None
    match values:
        case ["-n" | "-z" as sign, value]:
            return bool(value) == (sign == "-n")
        case [left, "=" | "==" | "!=" as sign, right] if not re.search(r"[*?\[(]", right):
            return (left == right) == (sign != "!=")
        case [left, sign, right] if sign in _OF_NUMBERS:
            if all(re.fullmatch(r"0|[1-9][0-9]{0,8}", number) for number in (left, right)):
                return bool(_OF_NUMBERS[sign](int(left), int(right)))
    return None


def undecided(name: str) -> str:
    return unknown(
        f"${name} is a shell variable that a condition or a loop sets, and nothing is run here; "
        "give it one value, outside of them"
    )
