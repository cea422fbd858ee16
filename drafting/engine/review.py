"""What vLLM would refuse in engines' options and models. Runs as a module, for `process.review`."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from tempfile import TemporaryDirectory

from drafting.engine.arguments import Arguments
from drafting.engine.process import Answer, Question
from drafting.engine.trial import Trial
from drafting.environment import VLLM_CACHE

# These describe the replica's machine, or would have vLLM read, write or fetch something here.
_OF_THE_MACHINE = re.compile(r"PATH|ROOT|DIR|CACHE|FILE|HOST|PORT\b|DEVICE|PLUGIN|LOG|MODELSCOPE")


@contextmanager
def _environment(added: Mapping[str, str]) -> Iterator[None]:
    """vLLM sets variables too, which must not reach the next question."""
    before = dict(os.environ)
    os.environ.update(added)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def answer(question: Question, arguments: Arguments) -> Answer:
    faults = arguments.faults(question.options)
    if question.options.get("model") not in question.folders:
        return Answer(faults)
    settings = {
        name: value
        for name, value in question.env_vars.items()
        if re.fullmatch(r"VLLM_\w+", name)
        and not _OF_THE_MACHINE.search(name)
        and "\0" not in value
    }
    with TemporaryDirectory() as cache, _environment(settings | {VLLM_CACHE: cache}):
        return Trial(question, arguments).run(faults)


if __name__ == "__main__":
    questions, parser = [Question(**asked) for asked in json.load(sys.stdin)], Arguments()
    print("\n" + json.dumps([asdict(answer(question, parser)) for question in questions]))
