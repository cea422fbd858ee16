import pytest

from drafting.engine.versions import NEWEST
from tests.engine.test_methods import METHODS, MethodChecks, runs  # noqa: F401

QUICK = ("eagle3", "separate")
# Separate drafters rule out async scheduling. Every other method has it on a GPU.
CASES = [
    pytest.param(
        m, "V2" if m == "separate" else "async", marks=[pytest.mark.extended] * (m not in QUICK)
    )
    for m in METHODS
]


@pytest.mark.parametrize(("pair", "runner"), CASES)
class TestMethod(MethodChecks):
    def test_it_ran_on_the_newest_vllm(self, runs, pair, runner):  # noqa: F811
        assert [result["vllm_version"] for result in runs.results(pair, runner)] == [NEWEST] * 2
