"""`make test-gpu`: the engine tests on this host's GPU, and a report to attach to a bug.

Other arguments go to pytest, such as `-k eagle3`.
"""

import argparse
import os
import site
import sys
import tempfile
from pathlib import Path

from tests.gpu import host

MODULES = ("lookup_kernel", "methods", "pause", "real_drafts", "requests", "self_test")


class Selection:
    def pytest_collection_modifyitems(self, config, items):
        from tests.engine.device import suits_a_gpu

        config.hook.pytest_deselected(items=[item for item in items if not suits_a_gpu(item)])
        items[:] = filter(suits_a_gpu, items)


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--report", type=Path, default="gpu-report.txt")
    parser.add_argument("--on-cpu", action="store_true", help="rehearse it in .venv, without a GPU")
    args, for_pytest = parser.parse_known_args()
    if problem := (not args.on_cpu and host.why_no_gpu()) or host.why_not_ready():
        sys.exit(f"{problem}\nNothing was tested.")
    try:
        args.report.write_text("")  # so that none is left from an earlier run
    except OSError as error:
        sys.exit(f"--report: {error}")
    import pytest

    from tests.gpu.report import Report

    devices = [] if args.on_cpu else host.gpus()
    facts, report = host.facts(devices), Report()
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # the tests get another home
    if devices:
        os.environ["PACELINE_TEST_ACCELERATOR"] = host.accelerator()
        os.environ["PACELINE_TEST_GPUS"] = str(len(devices))
        os.environ["TRITON_F32_DEFAULT"] = "ieee"  # on NVIDIA, Triton would round float32 to TF32
    files = [str(Path(__file__).parents[1] / f"engine/test_{name}.py") for name in MODULES]
    options = ["-m", "", "--continue-on-collection-errors", *for_pytest]
    with tempfile.NamedTemporaryFile("r") as engines:
        os.environ["PACELINE_TEST_ENGINES"] = engines.name
        status = pytest.main([*files, *options], plugins=[Selection(), report])
        text = report.text(facts, engines.read().splitlines())
    args.report.write_text(text)
    print(f"\n{text}\nThis report is in {args.report}. Attach it to a bug.")
    sys.exit(status)


if __name__ == "__main__":
    main()
