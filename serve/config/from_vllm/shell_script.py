"""Follows a script's variables from line to line. None of its commands is run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from drafting.errors import PacelineError
from serve.config.from_vllm.shell_syntax import Statement, statements
from serve.config.from_vllm.shell_words import Variables, expand, expand_text, expand_value, unknown

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_OPENING, _CLOSING = ("if", "case", "for", "while", "until"), ("fi", "esac", "done")
_KEYWORDS = (*_OPENING, *_CLOSING, "then", "elif", "else", "do", "{", "}", "!")
_DECLARING = ("export", "declare", "typeset", "local", "readonly")
_TESTS = ("[", "[[", "test", "grep", "command")
_MAX_WORDS = 10_000
_MAX_STEPS = 10_000


@dataclass(frozen=True)
class Call:
    words: list[str]
    env: dict[str, str]
    """What the script gives it."""
    input: str | None = None
    """Its here-document."""


@dataclass
class Shell:
    variables: Variables = field(default_factory=dict)
    exported: dict[str, None] = field(default_factory=dict)
    """Names, in order."""
    files: dict[str, str] = field(default_factory=dict)
    """Those that the script writes from here-documents."""
    exports_all: bool = False
    _blocks: list[tuple[Variables, set[str]]] = field(default_factory=list)
    """For each open condition or loop, the variables before it and the names that it has set."""
    _functions: dict[str, list[Statement]] = field(default_factory=dict)
    _called: set[str] = field(default_factory=set)
    _scopes: list[tuple[str, set[str]]] = field(default_factory=list)
    """For each function that has not returned, its name and those of its own variables."""
    _steps: int = 0

    def calls(self, text: str) -> Iterator[Call]:
        """Each program that the text would start, on any of its branches."""
        yield from self._follow(statements(text))
        for name in list(self._functions):  # one may have been pasted without its call
            if name not in self._called:
                yield from self._enter(Call([name], {}))

    def _follow(self, block: list[Statement]) -> Iterator[Call]:
        previous = ""
        for statement in block:
            self._steps += bool(self._scopes)
            if self._steps > _MAX_STEPS:
                raise PacelineError("its functions call each other too often; give the one command")
            if statement.body is not None:
                self._functions[statement.words[0]] = statement.body
                continue
            words = self._past_keywords(statement)
            guarded = statement.after == "||" or (statement.after == "&&" and previous in _TESTS)
            if guarded:
                self._blocks.append((dict(self.variables), set()))
            if call := self._step(words, statement):
                is_function = "".join(call.words[:1]) in self._functions
                yield from self._enter(call) if is_function else [call]
            if guarded:
                self._close_block()
            previous = "".join(words[:1])

    def _enter(self, call: Call) -> Iterator[Call]:
        name, *arguments = call.words
        if any(name == running for running, _ in self._scopes):
            return
        self._called.add(name)
        outer, exported = dict(self.variables), dict(self.exported)
        given = {key: [value] for key, value in call.env.items() if outer.get(key) != [value]}
        own = {"@", *given, *(call.env.keys() - exported.keys())}
        self.variables |= given | {"@": arguments}
        self.exported |= dict.fromkeys(call.env)
        self._scopes.append((name, own))
        yield from self._follow(self._functions[name])
        self._scopes.pop()
        self.variables = {key: value for key, value in self.variables.items() if key not in own}
        self.variables |= {key: outer[key] for key in own if key in outer}
        self.exported = {key: None for key in self.exported if key in exported or key not in own}

    def _past_keywords(self, statement: Statement) -> list[str]:
        words = list(statement.words)
        if statement.after == ";;":
            self._next_branch()
        while words and words[0] in _KEYWORDS:
            keyword = words.pop(0)
            if keyword in _OPENING:
                self._blocks.append((dict(self.variables), set()))
            elif keyword in ("elif", "else"):
                self._next_branch()
            elif keyword in _CLOSING:
                self._close_block()
            if keyword == "for" and words:
                self.variables[words[0]] = [_undecided(words[0])]
        return words

    def _next_branch(self) -> None:
        if self._blocks:
            before, changed = self._blocks[-1]
            changed |= {name for name, value in self.variables.items() if before.get(name) != value}
            self.variables = dict(before)

    def _close_block(self) -> None:
        self._next_branch()
        for name in self._blocks.pop()[1] if self._blocks else ():
            self.variables[name] = [_undecided(name)]

    def _step(self, words: list[str], statement: Statement) -> Call | None:
        count = next((n for n, w in enumerate(words) if not ASSIGNMENT.fullmatch(w)), len(words))
        if count == len(words) or any(word.endswith("=(") for word in words[:count]):
            self._assign(words, self.exports_all)
            return None
        name, *rest = words[count:]
        if name == "local" and self._scopes:
            self._scopes[-1][1].update(word.partition("=")[0] for word in rest)
        if name in _DECLARING:
            self._assign(rest, name == "export" or "-x" in rest or self.exports_all)
        elif name == "unset":
            self.variables = {k: v for k, v in self.variables.items() if k not in rest}
        elif name == "set" and re.match(r"[-+](\w*a|o allexport)", " ".join(rest)):
            self.exports_all = rest[0][0] == "-"
        elif name == "set" and rest[:1] == ["--"]:
            self.variables["@"] = self._expand(rest[1:])
        elif name == "shift" and "@" in self.variables:
            shifted = int(rest[0]) if re.fullmatch(r"\d{1,4}", "".join(rest)) else 1
            self.variables["@"] = self.variables["@"][shifted:]
        elif name == "cd":
            self.variables.pop("PWD", None)
        else:
            return self._call(words[:count], words[count:], statement)
        return None

    def _assign(self, words: list[str], export: bool) -> None:
        pending = iter(words)
        for word in pending:
            if match := ASSIGNMENT.fullmatch(word):
                word, adds, value = match.groups()
                before = self.variables.get(word, []) if adds else []
                if value == "(":
                    items = iter(lambda: next(pending, ")"), ")")
                    self.variables[word] = before + self._expand(list(items))
                else:
                    self.variables[word] = ["".join(before) + expand_value(value, self.variables)]
            elif export and ASSIGNMENT.fullmatch(quoted := expand_value(word, self.variables)):
                word, _, value = quoted.partition("=")
                self.variables[word] = [value]
            if export:
                self.exported[word] = None

    def _expand(self, words: list[str]) -> list[str]:
        expanded: list[str] = []
        for word in words:
            expanded += expand(word, self.variables)
            if len(expanded) > _MAX_WORDS:
                raise PacelineError(f"a command has more than {_MAX_WORDS} words; shorten it")
        return expanded

    def _call(self, assignments: list[str], words: list[str], statement: Statement) -> Call:
        own = Shell(dict(self.variables), dict(self.exported))
        own._assign(assignments, export=True)
        env = {name: own.variables[name][0] for name in own.exported if own.variables.get(name)}
        text = None
        if statement.here:
            delimiter, text = statement.here
            text = text if delimiter[0] in "'\"\\" else expand_text(text, self.variables)
            if statement.output and words[0] == "cat":
                self.files[expand_value(statement.output, self.variables)] = text
        return Call(self._expand(words), env, text)


def _undecided(name: str) -> str:
    return unknown(
        f"${name} is a shell variable that a condition or a loop sets, and nothing is run here; "
        "give it one value"
    )
