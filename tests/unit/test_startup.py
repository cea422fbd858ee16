import tempfile
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from serve.deployments.startup import one_start_at_a_time
from tests.servers import HANG_SECONDS


def start(gpus):
    with one_start_at_a_time(gpus):
        return gpus


def test_drafters_on_one_gpu_start_in_turn_even_if_the_first_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with ThreadPoolExecutor() as pool:
        with pytest.raises(RuntimeError), one_start_at_a_time(["3"]):  # noqa: PT012
            neighbour = pool.submit(start, ["3"])
            for elsewhere in (["4"], []):
                assert pool.submit(start, elsewhere).result(HANG_SECONDS) == elsewhere
            assert not wait([neighbour], timeout=0.2).done
            raise RuntimeError
        assert neighbour.result(HANG_SECONDS) == ["3"]
