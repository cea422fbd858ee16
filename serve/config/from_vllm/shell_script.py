"""Follows a script's variables from line to line. None of its commands is run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from drafting.errors import PacelineError
from serve.config.from_vllm.shell_conditions import Block, outcome, undecided
from serve.config.from_vllm.shell_syntax import Statement, statements
from serve.config.from_vllm.shell_words import Variables, expand, expand_text, expand_value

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
    _blocks: list[Block] = field(default_factory=list)
    _succeeded: bool | None = None
    """The last command, if that is known."""
    _functions: dict[str, list[Statement]] = field(default_factory=dict)
    _called: set[str] = field(default_factory=set)
    _scopes: list[tuple[str, set[str]]] = field(default_factory=list)
    """For each function that has not returned, its name and those of its own variables."""
    _steps: int = 0

    def calls(self, text: str) -> Iterator[Call]:
        """Each program that the text may start, and then those on branches that it skips."""
        skipped = []
        for call in self._follow(statements(text)):
            if self._skips():
                skipped.append(call)
            else:
                yield call
        yield from skipped
        for name in list(self._functions):  # one may have been pasted without its call
            if name not in self._called:
                yield from self._enter(Call([name], {}))

    def _skips(self) -> bool:
        return any(block.runs is False for block in self._blocks)

    def _follow(self, block: list[Statement]) -> Iterator[Call]:
        follows_test = False
        for statement in block:
            self._steps += bool(self._scopes)
            if self._steps > _MAX_STEPS:
                raise PacelineError("its functions call each other too often; give the one command")
            if statement.body is not None:
                self._functions[statement.words[0]] = statement.body
                continue
            guarded = statement.after == "||" or (statement.after == "&&" and follows_test)
            before = self._succeeded
            runs = None if before is None else before == (statement.after == "&&")
            is_group = statement.words[0] == "{"
            if guarded:
                self._blocks.append(Block(dict(self.variables), "{" if is_group else "", runs))
            words = self._past_keywords(statement)
            succeeded = None if "!" in statement.words else outcome(words, self.variables)
            if call := self._step(words, statement):
                is_function = "".join(call.words[:1]) in self._functions
                yield from self._enter(call) if is_function else [call]
            if guarded and not is_group:
                self._close_block()
                # An assignment succeeds, as in `[ … ] && A=1 || A=2`.
                succeeded = (succeeded if call else True) if runs else before
            elif statement.after == "&&":  # after a program, which may have failed
                succeeded = None
            self._succeeded = succeeded
            follows_test = (guarded and follows_test) or "".join(words[:1]) in _TESTS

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
            self._end_branch()
        while words and words[0] in _KEYWORDS:
            keyword = words.pop(0)
            block = self._blocks[-1] if self._blocks else Block({}, "")
            if keyword in _OPENING:
                self._blocks.append(Block(dict(self.variables), keyword))
            elif keyword in ("elif", "else"):
                self._end_branch()
            elif keyword in _CLOSING or (keyword, block.keyword) == ("}", "{"):
                self._close_block()
            if keyword in ("then", "else") or (keyword, block.keyword) == ("do", "while"):
                block.start_branch(keyword == "else" or self._succeeded)
            if keyword == "for" and words:
                self.variables[words[0]] = [undecided(words[0])]
        return words

    def _end_branch(self) -> None:
        if self._blocks:
            self.variables = self._blocks[-1].end_branch(self.variables)

    def _close_block(self) -> None:
        if self._blocks:
            self.variables = self._blocks.pop().close(self.variables)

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
                path = expand_value(statement.output, self.variables)
                self.files[path] = self.files.get(path, text) if self._skips() else text
        return Call(self._expand(words), env, text)
