"""Splits shell text into commands and words, leniently enough for text pasted from a page."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from drafting.errors import PacelineError

PLACEHOLDER = r"<(?:\w[^<>\n;&'\"$]{0,60}(?<! )|/[\w./-]{1,60})>"
"""Such as <your token>, which no shell would take."""
_IN_QUOTES = re.compile(r"\\.|`[^`]*`|\$[A-Za-z_]\w*|\$[\d@*#?$!]", re.S)
_BARE = re.compile(rf"{_IN_QUOTES.pattern}|'[^']*'|\$'(?:\\.|[^'\\])*'|{PLACEHOLDER}", re.S)
_CLOSERS = {'"': '"', "${": "}", "$(": ")", "<(": ")", ">(": ")", "(": ")"}
# A backslash may have blanks or a comment after it, or have lost its line break.
_BLANK = re.compile(r"[^\S\n]+|\\[^\S\n]*\n|\\[^\S\n]+#.*\n?|\\[^\S\n]|\\\Z|#.*|`#[^`]*`")
_OPERATOR = re.compile(r"&&|\|\||;;|\|&|[;&|()\n]")
_REDIRECTION = re.compile(rf"(?!{PLACEHOLDER}|[<>]\()(?:&>>?|\d*(?:<<[<-]?|>>|[<>]&?))")
_ENDS_A_WORD = re.compile(rf"[\s;&|()]|(?!{PLACEHOLDER})[<>](?!\()|\\[^\S\n]+\n|\\\n\s|\\\Z")
_FENCE = re.compile(r"(?m)^[ \t]*```.*$")


@dataclass
class Statement:
    words: list[str] = field(default_factory=list)
    """As written, with their quotes. An array's are `NAME=(`, its items and `)`."""
    after: str = "\n"
    """The operator before it."""
    output: str | None = None
    """The word after `>`."""
    here: tuple[str, str] | None = None
    """A here-document's delimiter as written, and its text."""
    body: list["Statement"] | None = None
    """If it defines a function, whose name is its one word."""


def piece_end(text: str, at: int, in_quotes: bool = False) -> int:
    """Past the character, escape, quotation or substitution that starts here."""
    if simple := (_IN_QUOTES if in_quotes else _BARE).match(text, at):
        return simple.end()
    for opener, closer in _CLOSERS.items():
        if text.startswith(opener, at) and not (in_quotes and opener[0] in "<>("):
            start, at = at, at + len(opener)
            while at < len(text) and text[at] != closer:
                at = piece_end(text, at, opener == '"' or (in_quotes and opener == "${"))
            if at == len(text):
                raise _unclosed(text, start)
            return at + 1
    if text[at] == "`" or (text[at] == "'" and not in_quotes):
        raise _unclosed(text, at)
    return at + 1


def _unclosed(text: str, at: int) -> PacelineError:
    line = text.count("\n", 0, at) + 1
    return PacelineError(f"the {text[at]} on line {line} is never closed; check the quotes")


def statements(text: str) -> list[Statement]:
    found: list[Statement] = []
    for statement in _statements(_FENCE.sub("", text)):
        if statement.words[:1] == ["$"]:  # a prompt
            del statement.words[0]
        if found and statement.after == "\n" and "".join(statement.words[:1]).startswith("-"):
            found[-1].words += statement.words  # the line before lost its backslash
        elif statement.words:
            found.append(statement)
    return _with_functions(found)


def _with_functions(flat: list[Statement]) -> list[Statement]:
    blocks: list[list[Statement]] = [[]]  # for each open brace, where its statements go
    for statement in flat:
        words, before = statement.words, blocks[-1][-1:]
        if words[0] == "function" and "{" in words[2:3]:
            blocks[-1].append(Statement(words[1:2]))
            words, before, statement.after = words[2:], blocks[-1][-1:], ")"
        if words[0] == "{" and statement.after == ")" and before:
            before[0].words, before[0].body = before[0].words[-1:], []
            blocks.append(before[0].body)
        elif words[0] == "{":
            blocks.append(blocks[-1])
        elif words[0] == "}" and len(blocks) > 1:
            blocks.pop()
        blocks[-1].append(replace(statement, words=words))
    return blocks[0]


def _statements(text: str) -> Iterator[Statement]:
    line: list[Statement] = [Statement()]
    at, redirection, in_array = 0, "", False
    while at < len(text):
        current = line[-1]
        if blank := _BLANK.match(text, at):
            at = blank.end()
        elif in_array and text[at] in "\n)":
            in_array = text[at] != ")"
            current.words += [")"] * (not in_array)
            at += 1
        elif sign := _REDIRECTION.match(text, at):
            at, redirection = sign.end(), sign[0]
        elif operator := _OPERATOR.match(text, at):
            at, redirection = operator.end(), ""
            if current.words or operator[0] != "\n":
                line.append(Statement(after=operator[0]))
            if operator[0] == "\n":
                at = _read_here_documents(text, at, line)
                yield from line[:-1]
                del line[:-1]
        else:
            start, at = at, piece_end(text, at)
            while at < len(text) and not _ENDS_A_WORD.match(text, at):
                at = piece_end(text, at)
            if text[at - 1 : at + 1] == "=(":
                at, in_array = at + 1, True
            if not redirection:
                current.words.append(text[start:at])
            elif redirection == ">":
                current.output = text[start:at]
            elif redirection in ("<<", "<<-"):
                current.here = text[start:at], ""
            redirection = ""
    yield from line


def _read_here_documents(text: str, at: int, line: list[Statement]) -> int:
    for statement in line:
        if statement.here:
            written = statement.here[0]
            last = re.compile(r"(?m)^[ \t]*" + re.escape(written.strip("'\"\\")) + r"[ \t]*$|\Z")
            if end := last.search(text, at):
                statement.here, at = (written, text[at : end.start()]), end.end()
    return at
