import ast
import pkgutil
import re
import subprocess
import sys

import pytest

from tests.servers import ROOT

MAY_IMPORT = {
    "drafting/engine": {"vllm", "torch", "drafting"},
    "drafting": {"drafting"},
    "cluster": {"ray", "drafting", "cluster"},
    "serve": {"ray", "drafting", "cluster", "serve"},
}


@pytest.mark.parametrize("package", ["drafting", "cluster", "serve"])
def test_dependencies_run_one_way(package):
    for path in (ROOT / package).rglob("*.py"):
        allowed = next(v for k, v in MAY_IMPORT.items() if path.is_relative_to(ROOT / k))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", None) or node.names[0].name
                assert name.split(".")[0] not in set().union(*MAY_IMPORT.values()) - allowed, path


@pytest.mark.parametrize(
    ("module", "absent"), [("drafting", {"vllm", "torch", "ray"}), ("serve.app", {"vllm", "torch"})]
)
def test_heavy_libraries_stay_unloaded(module, absent):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert module in loaded
    assert not absent & set(loaded)


def test_only_one_module_names_the_variables_that_are_set():
    def is_variable(node):
        return isinstance(node, ast.Constant) and re.fullmatch(r"[A-Z]+_[A-Z_\d]+", str(node.value))

    def sets(node):
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return [k for k, v in pairs if not isinstance(getattr(v, "value", None), bool)]
        stored = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        return [node.slice] if stored else []

    setting = {
        path.relative_to(ROOT).as_posix()
        for package in ("drafting", "cluster", "serve")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if any(map(is_variable, sets(node)))
    }
    assert setting == {"drafting/environment.py"}


@pytest.mark.parametrize(
    "name",
    [
        *("serve.app:build", "serve.cli:main", "cluster.haproxy:main"),
        "cluster.autoscaling:follow_load",
        *("drafting.tuner:Tuner", "drafting.fleet:Fleet", "drafting.checks:model_faults"),
        *("serve.config:Config", "serve.config:TargetConfig", "cluster.placement:require_room"),
        *("cluster.live:serve_details", "cluster.live:survey", "cluster.rollout:roll_back"),
    ],
)
def test_names_that_configs_and_programs_use_stay_where_they_are(name):
    assert callable(pkgutil.resolve_name(name))
