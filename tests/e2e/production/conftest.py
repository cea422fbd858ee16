"""One server with keys, tracing and tight limits, behind each of Ray's proxies."""

import uuid

import pytest

from tests.collector import collecting
from tests.servers import HANG_SECONDS, HAPROXY, serving
from tests.tiny import args_for

KEY, ADMIN_KEY = "user-secret-1", "admin-secret-2"
RUNNING, QUEUED, BODY_SECONDS = 4, 4, 8


@pytest.fixture(scope="package")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="package")
def keys_file(tmp_path_factory):
    """It has no tenants, except during their tests."""
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text("{}")
    return path


@pytest.fixture(
    scope="package", params=["haproxy", pytest.param("python", marks=pytest.mark.extended)]
)
def server(request, models, collector, keys_file, tmp_path_factory):
    args = args_for(models, "draft_model", max_num_seqs=RUNNING)
    args["drafter"]["model"] = args["target"]["model"]  # so that whole blocks are accepted
    args["limits"] = {"max_queued_requests": QUEUED, "max_body_mib": 1, "max_body_s": BODY_SECONDS}
    env = {
        "PACELINE_API_KEY": f"{KEY}\n",
        "PACELINE_ADMIN_KEY": ADMIN_KEY,
        "PACELINE_KEYS_FILE": str(keys_file),
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc,
        "OTEL_TRACES_SAMPLER": "always_off",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
        # Ray logs a proxy that is slow to start as one that failed its health check.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": str(HANG_SECONDS),
        # These mount the routes that control the engine, which must stay closed all the same.
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        **(HAPROXY if request.param == "haproxy" else {}),
    }
    with serving(tmp_path_factory.mktemp("production"), args, env=env) as server:
        yield server


@pytest.fixture
def traced():
    return new_trace()


def new_trace():
    """A trace's id, and the headers of a caller that has sampled it."""
    trace_id = uuid.uuid4().hex
    return trace_id, {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}
