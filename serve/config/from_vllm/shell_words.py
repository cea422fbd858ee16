"""Expands a word as a shell would, but runs nothing and reads no environment.

What cannot be known stays in the text as a mark. It is an error only where the config needs it.
"""

import re
from collections.abc import Iterator
from operator import add, mul, sub

from drafting.errors import PacelineError
from serve.config.from_vllm.shell_syntax import PLACEHOLDER, piece_end

Variables = dict[str, list[str]]
"""A plain variable is an array of one."""

_MAX_CHARACTERS = 1 << 20
_MARK = re.compile("\0([0-9a-f]*)\0")
_BREAK, _QUOTED = "\1", "\2"  # between two words; in a word that counts even if it is empty
_PARAMETER = re.compile(r"\$\{?(\w+|[@*])(\[[@*]\])?(?:(:?)([-=+?])(.*))?", re.S)
_LATER_ARGUMENTS = re.compile(r"\$\{@:([1-9])\}")
_LAST_PART = re.compile(r"""\$\{(\w+)##\*/\}|\$\(basename "?\$\{?(\w+)\}?"?\)""")
_ARITHMETIC = re.compile(r"\$\(\( *(\$?\w+) *([-+*]) *(\$?\w+) *\)\)")
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
"""Taken for unset, `PATH=/x:${PATH:-}` would replace what the nodes have."""
_OPERATIONS = {"+": add, "-": sub, "*": mul}


def unknown(problem: str) -> str:
    """In hexadecimal, so that no later splitting or quoting can cut it."""
    return f"\0{problem.encode(errors='replace').hex()}\0"


def why_unknown(text: str) -> str | None:
    mark = _MARK.search(text)
    return bytes.fromhex(mark[1]).decode() if mark else None


def require_known(*texts: str) -> None:
    if problems := dict.fromkeys(filter(None, map(why_unknown, texts))):
        raise PacelineError("\n".join(problems))


def expand(word: str, variables: Variables) -> list[str]:
    """The words that it becomes."""
    parts = _expanded(word, variables, in_quotes=False).split(_BREAK)
    return [part.replace(_QUOTED, "") for part in parts if part]


def expand_value(word: str, variables: Variables) -> str:
    """The right side of an assignment, which is not split."""
    return _whole(_expanded(word, variables, in_quotes=False, splits=False))


def expand_text(text: str, variables: Variables) -> str:
    """A here-document, in which quotes are plain characters."""
    lines = (_expanded(part, variables, in_quotes=True) for part in text.split('"'))
    return _whole('"'.join(lines))


def _whole(text: str) -> str:
    return text.replace(_BREAK, " ").replace(_QUOTED, "")


def _expanded(text: str, variables: Variables, in_quotes: bool, splits: bool = True) -> str:
    if not in_quotes and (text == "~" or text.startswith("~/")):
        text = '"$HOME"' + text[1:]
    parts, size = [], 0
    for piece in _pieces(text, in_quotes):
        parts.append(_piece(piece, variables, in_quotes, splits and not in_quotes))
        if (size := size + len(parts[-1])) > _MAX_CHARACTERS:
            raise PacelineError("a shell variable grows beyond 1 MiB; write the values out")
    return "".join(parts)


def _pieces(text: str, in_quotes: bool) -> Iterator[str]:
    at = 0
    while at < len(text):
        start, at = at, piece_end(text, at, in_quotes)
        yield text[start:at]


def _piece(piece: str, variables: Variables, in_quotes: bool, splits: bool) -> str:
    if len(piece) == 1:
        return _BREAK if splits and piece.isspace() else piece
    if piece[0] == "\\":
        is_escape = not in_quotes or piece[1] in '$`"\\\n'
        return piece[1].replace("\n", "") if is_escape else piece
    if piece[0] == "'":
        return _QUOTED + piece[1:-1]
    if piece[0] == '"':
        inner = _expanded(piece[1:-1], variables, in_quotes=True)
        return inner if "@" in piece else _QUOTED + inner  # an empty array is no word
    if re.fullmatch(PLACEHOLDER, piece):
        return unknown(f"{piece} is a placeholder; write its value")
    if (derived := _derived(piece, variables)) is not None:
        return re.sub(r"\s+", _BREAK, derived) if splits else derived
    if parameter := _PARAMETER.fullmatch(piece.removesuffix("}")):
        return _parameter(parameter, variables, in_quotes, splits)
    return unknown(
        f"{piece:.60} is a shell variable or command that only a shell can work out, and nothing "
        "is run here; write its value"
    )


def _derived(piece: str, variables: Variables) -> str | None:
    """The few computed values that launch scripts favour, such as a model's short name."""
    if piece == "$#":
        return str(len(variables.get("@", [])))
    if match := _LATER_ARGUMENTS.fullmatch(piece):
        return _BREAK.join(variables.get("@", [])[int(match[1]) - 1 :])
    if (match := _LAST_PART.fullmatch(piece)) and (path := variables.get(match[1] or match[2])):
        value = path[0] if match[1] else path[0].rstrip("/")
        return value.rpartition("/")[2]
    if match := _ARITHMETIC.fullmatch(piece):
        terms = [
            expand_value(t if t[0] in "$0123456789" else f"${t}", variables)
            for t in match.group(1, 3)
        ]
        if all(re.fullmatch(r"0|[1-9][0-9]{0,8}", term) for term in terms):
            return str(_OPERATIONS[match[2]](*map(int, terms)))
    return None


def _parameter(written: re.Match[str], variables: Variables, in_quotes: bool, splits: bool) -> str:
    name, is_array, colon, operator, other = written.groups()
    items, arguments = variables.get(name), variables.get("@", [])  # a script itself gets none
    if name in "@*":
        items, is_array = arguments, f"[{name}]"
    elif re.fullmatch("[1-9]", name):
        items = arguments[int(name) - 1 : int(name)] or None
    value = (" " if is_array == "[*]" else _BREAK).join((items or [])[: None if is_array else 1])
    is_set = bool(value if colon else items)
    if items is None and name in _SEARCH_PATHS:
        operator = None
    if operator == "+" and not why_unknown(value):
        return _expanded(other, variables, in_quotes, splits) if is_set else ""
    if operator in ("-", "=") and not is_set:
        value = _expanded(other, variables, in_quotes, splits)
        if operator == "=":
            variables[name] = [_whole(value)]
        return value
    if items is None:
        cure = f", or put {name}=… on a line before" * name.isidentifier()
        return unknown(f"${name} is a shell variable with no value here; write its value{cure}")
    return re.sub(r"\s+", _BREAK, value) if splits else value
