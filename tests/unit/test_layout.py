import ast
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
