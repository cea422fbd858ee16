"""These come last, since they end the server."""

import contextlib
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from serve.http.client import answers
from tests.e2e.production.conftest import RUNNING
from tests.servers import FROZEN_ENGINE_SECONDS, HANG_SECONDS, eventually, serving
from tests.tiny import args_for


def replica_of(engine):
    """A fork server may stand between them."""
    return next(parent for parent in engine.parents() if parent.cmdline()[0].startswith("ray::"))


def proxy_of(server):
    """Beside HAProxy there is also a Python proxy, on another port."""
    (proxy,) = server.named("ray::HAProxyManager") or server.named("ray::ProxyActor")
    return proxy


def listener_of(server):
    """HAProxy's own process, or the Python proxy. While HAProxy reloads there are two."""
    proxy = proxy_of(server)

    def settled():
        children = proxy.children()
        young = any(time.time() - child.create_time() < 3 for child in children)
        return len(children) < 2 and not young and [proxy, *children][-1]

    return eventually(settled)


def restart_controller(server):
    def replicas_taken_on():
        return len(re.findall(r"-- Replica.* started successfully", server.ray_logs()))

    before = replicas_taken_on()
    (controller,) = server.named("ray::ServeController")
    controller.kill()
    eventually(lambda: replicas_taken_on() > before, every=1)


@pytest.mark.parametrize("kind", ["streaming", "waiting", "queued"])
def test_twenty_clients_that_leave_stop_their_generations(server, kind):
    server.leave_twenty_times(kind, RUNNING)


def test_killing_the_controller_restarts_nothing_else(server, plain_text):
    def survivors():
        return server.engines(), server.named("ray::Autotuner"), proxy_of(server)

    server.pin(2)
    before = survivors()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.complete, "Hi", 300)
        restart_controller(server)
        assert answer.result().choices[0].text == plain_text("Hi", 300)
    assert survivors() == before
    assert server.status()["pinned"] == 2
    assert server.pin(0)["pinned"] == 0
    assert server.process.poll() is None


@pytest.mark.parametrize(
    "victim", [proxy_of, pytest.param(listener_of, marks=pytest.mark.extended)]
)
def test_a_dead_proxy_is_replaced_without_waiting_for_three_checks(server, victim):
    """After the test above, so under a controller that has restarted."""
    engines, old = server.engines(), {proxy_of(server), listener_of(server)}
    victim(server).kill()
    eventually(lambda: not old & set(server.descendants()))
    eventually(lambda: answers(f"{server.url}/health"))
    assert not re.search(r"Proxy \S+ failed the health check", server.ray_logs())
    assert server.engines() == engines
    assert server.complete("Hi", 5).usage.completion_tokens == 5


@pytest.mark.extended
def test_a_proxy_that_does_not_answer_for_half_a_minute_is_kept(server):
    (listener := listener_of(server)).suspend()
    time.sleep(30)
    listener.resume()
    assert server.complete("Hi", 5).usage.completion_tokens == 5
    assert listener_of(server) == listener


@pytest.mark.extended
def test_an_engine_that_is_starved_of_cpu_is_kept(server, plain_text):
    expected, (engine,), cores = plain_text("Hi", 1500), server.engines(), os.sched_getaffinity(0)

    def confine(cores):
        for thread in engine.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)
                os.setpriority(os.PRIO_PROCESS, thread.id, 15)  # as on a cluster's nodes

    server.pin(0)
    stream = server.complete("Hi", 1500, stream=True)
    text = next(stream).choices[0].text
    confine({min(cores)})
    with contextlib.ExitStack() as stack:
        stack.callback(confine, cores)
        for _ in range(3):
            rival = stack.enter_context(subprocess.Popen(["sha256sum", "/dev/zero"]))
            stack.callback(rival.kill)
            os.sched_setaffinity(rival.pid, {min(cores)})
        time.sleep(FROZEN_ENGINE_SECONDS)
    assert text + "".join(chunk.choices[0].text for chunk in stream) == expected
    assert server.engines() == [engine]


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
    spans = eventually(lambda: collector.trace(trace_id))
    for name in ("POST /v1/completions", "text_completion tiny"):
        assert (spans[name].failed, spans[name].facts["error.type"]) == (True, "engine_error")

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


def test_sigkill_leaves_no_process_behind(server, models, tmp_path):
    with contextlib.ExitStack() as stack:
        if server.process.poll() is not None:  # the extended test above has ended it
            server = stack.enter_context(serving(tmp_path, args_for(models, "draft_model")))
        (engine,) = server.engines()
        engine.suspend()  # so that it cannot notice by itself
        server.process.kill()
        eventually(lambda: not server.descendants())
