"""The patch helper, and every patch against the installed vLLM."""

import importlib
import pkgutil
from types import SimpleNamespace

import pytest

from drafting.engine import versions
from drafting.engine.patches.apply import Patch, attach, override
from drafting.errors import PacelineError
from tests.servers import ROOT


def declared_patches():
    for path in sorted((ROOT / "drafting/engine").rglob("*.py")):
        if "= Patch(" in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            yield from (value for value in vars(module).values() if isinstance(value, Patch))


PATCHES = {patch.target: patch for patch in declared_patches()}


@pytest.mark.parametrize(
    "target", [t for t, patch in PATCHES.items() if versions.vllm_release() in patch.versions]
)
def test_a_patch_replaces_its_target_and_puts_it_back(target):
    patch = PATCHES[target]
    original = pkgutil.resolve_name(target)
    with Patch(target, patch.versions, patch.wrap).applied():  # an engine may have applied `patch`
        assert pkgutil.resolve_name(target) is not original
    assert pkgutil.resolve_name(target) is original


def test_patches_name_only_supported_releases():
    assert {name for patch in PATCHES.values() for name in patch.versions} == {*versions.SUPPORTED}


@pytest.mark.parametrize("target", ["vllm.gone:f", "vllm.config:gone", "vllm.config:Gone.f"])
def test_a_missing_target_is_an_error_only_where_the_patch_is_needed(target):
    with pytest.raises(PacelineError, match=r"(?i)gone"):
        Patch(target, versions.SUPPORTED, str).apply()
    Patch(target, ("0.1.0",), str).apply()


def test_live_objects():
    live = SimpleNamespace(table=None)
    undo = override(live, "table", lambda _: [1])
    assert live.table == [1]
    undo()
    assert live.table is None
    with pytest.raises(PacelineError, match="tables"):
        override(live, "tables", str)
    with pytest.raises(PacelineError, match="already has"):
        attach(live, "table", [2])


@pytest.mark.parametrize(
    ("installed", "on_gpu", "on_cpu"),
    [
        (None, versions.NEWEST, versions.CPU_DEFAULT),
        ("0.35.0+rocm721", "0.35.0", "0.35.0"),
        ("0.35.1rc1.dev9", "0.35.0", "0.35.0"),
        ("0.33.0", "0.32.0", "0.32.0"),
        ("0.9.2", "0.32.0", "0.32.0"),
    ],
)
def test_any_version_is_treated_as_a_supported_one(monkeypatch, installed, on_gpu, on_cpu):
    monkeypatch.setattr(versions, "installed_vllm", lambda: installed)
    assert (versions.vllm_release(), versions.vllm_release(on_cpu=True)) == (on_gpu, on_cpu)
