"""These come last, since they end the server."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.e2e.production.conftest import RUNNING
from tests.servers import FROZEN_ENGINE_SECONDS, HANG_SECONDS, eventually


def replica_of(engine):
    """A fork server may stand between them."""
    return next(parent for parent in engine.parents() if parent.cmdline()[0].startswith("ray::"))


@pytest.mark.parametrize("kind", ["streaming", "waiting", "queued"])
def test_twenty_clients_that_leave_stop_their_generations(server, kind):
    server.leave_twenty_times(kind, RUNNING)


@pytest.mark.extended
@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_failed_engine_is_replaced(server, collector, traced, plain_text, fault):
    trace_id, headers = traced
    server.pin(0)
    (engine,) = server.engines()
    doomed = [replica_of(engine), *replica_of(engine).children(recursive=True)]
    stream = server.complete("Hi", 2000, stream=True, extra_headers=headers)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.complete, "Hi", 2000)
        eventually(lambda: server.metric("vllm:num_requests_running") == 2)
        engine.send_signal(fault)
        assert isinstance(waiting.exception(FROZEN_ENGINE_SECONDS), openai.InternalServerError)
    with pytest.raises(openai.APIError):
        list(stream)
    assert eventually(lambda: collector.trace(trace_id))["POST /v1/completions"].failed

    eventually(lambda: not set(doomed) & set(server.descendants()))
    server.wait_until_ready()
    assert server.complete("Hi", 300).choices[0].text == plain_text("Hi", 300)
    assert server.metric("paceline_last_engine_failure_timestamp_seconds") > 0


@pytest.mark.extended
@pytest.mark.parametrize("victim", [replica_of, psutil.Process.parent])
def test_a_killed_replica_or_fork_server_leaves_no_engine_behind(server, victim):
    (engine,) = server.engines()
    children = victim(engine).children(recursive=True)
    victim(engine).kill()
    eventually(lambda: not set(children) & set(server.descendants()))
    server.wait_until_ready()


@pytest.mark.extended
def test_sigterm_lets_a_stream_finish(server, plain_text):
    server.pin(0)
    stream = server.complete("Hi", 1500, stream=True)
    text = next(stream).choices[0].text
    server.descendants()
    psutil.Process(server.process.pid).terminate()
    assert text + "".join(chunk.choices[0].text for chunk in stream) == plain_text("Hi", 1500)
    assert server.process.wait(HANG_SECONDS) == 0
    eventually(lambda: not server.descendants())
