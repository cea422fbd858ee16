import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from drafting.environment import LOCAL_ENVIRONMENT, QUIET_ENVIRONMENT

# Ray's dashboard asks the clouds' metadata addresses where it is, unless this file is in the home
# folder. Tests get a home of their own, and keep the real one's caches.
_home = tempfile.TemporaryDirectory(prefix="paceline-home-")
Path(_home.name, "ray_bootstrap_config.yaml").write_text("{}")
os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
os.environ.update(LOCAL_ENVIRONMENT | QUIET_ENVIRONMENT, HOME=_home.name, OPENBLAS_NUM_THREADS="1")
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9/"
os.environ["HF_HUB_OFFLINE"] = "1"  # every model is generated
os.environ.pop("RAY_ADDRESS", None)

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module")
def collector():
    from tests.collector import collecting

    with collecting() as collector:
        yield collector


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests import tiny

    root = tmp_path_factory.mktemp("models")
    tiny.build(root)
    return root
