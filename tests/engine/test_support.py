"""What Paceline knows of vLLM without loading it, against the installed vLLM."""

import re
from pathlib import Path

import pytest
import vllm
from vllm.config import SpeculativeConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from drafting.engine.arguments import Arguments
from drafting.engine.options import OWNED_OPTIONS
from drafting.engine.support.backends import ROCM_ATTENTION_BACKENDS
from drafting.engine.support.flags import SHORT_FLAGS
from drafting.engine.support.routes import is_for_clients
from drafting.engine.versions import release

# The rest of each route under these, all read and found harmless.
OPEN_BY_PREFIX = {
    "v1": r"audio/\w+|(chat/completions|completions|messages|responses)(/.*)?"
    r"|decisions|embeddings|models|realtime|rerank|score|systemone",
    "v2": r"embed|rerank",
    "cohere": r"v2/chat(/render)?",
    "inference": r"v1/(generate|abort_requests)",
}


def test_no_control_route_is_open_by_its_prefix():
    declaration = re.compile(r'(?:router|app)\.(?:get|post|put|delete|\w*api_route)\(\s*"(/[^"]+)"')
    files = (Path(vllm.__file__).parent / "entrypoints").rglob("*.py")
    routes = {route for path in files for route in declaration.findall(path.read_text())}
    assert {"/v1/completions", "/v1/load_lora_adapter", "/pause"} <= routes
    for route in routes:
        first, _, rest = route[1:].partition("/")
        if rest:
            harmless = first in OPEN_BY_PREFIX and re.fullmatch(OPEN_BY_PREFIX[first], rest)
            assert is_for_clients(route) == bool(harmless), route


def test_the_rocm_backends_are_vllms():
    theirs = AttentionBackendEnum.__members__.keys()
    assert {name for name in theirs if name.startswith("ROCM_")} <= {*ROCM_ATTENTION_BACKENDS}
    assert {*ROCM_ATTENTION_BACKENDS} <= theirs


@pytest.fixture(scope="module")
def flags():
    return {flag.lower(): action.dest for flag, action in Arguments()._flags.items()}


def test_the_short_flags_are_vllms(flags):
    named = {short: name for short, name in SHORT_FLAGS.items() if short != "o"}  # -O is rewritten
    assert {short: flags[f"-{short}"] for short in named} == named


def test_the_owned_options_are_vllms(flags):
    assert OWNED_OPTIONS.keys() <= set(flags.values())


def test_vocabularies_are_mapped_where_vllm_has_the_option():
    assert hasattr(SpeculativeConfig, "use_heterogeneous_vocab") == release().maps_vocabularies
