"""A real target and real drafter processes, with every fault in mid-stream."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch._dynamo
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from drafting import Plan
from drafting.engine.cpu.setup import CpuShare
from drafting.engine.drafter.process import DrafterProcess
from drafting.engine.scheduling.wishes import Wishes
from drafting.fleet.deliveries import Deliveries
from drafting.remote import client, protocol
from drafting.remote.protocol import Ask, Commit, Draft, Drafts, Hello, Reader
from serve.config import Config
from tests.engine import scenario
from tests.servers import HANG_SECONDS, ROOT, eventually
from tests.tiny import VOCAB, args_for

LONG = {"temperature": 0, "max_tokens": 900, "ignore_eos": True}
FAULTY_WAIT_SECONDS = 0.25


def start_drafter(models, name):
    spec = Config.model_validate(args_for(models, "separate")).drafter_spec()
    return DrafterProcess(spec, name, "127.0.0.1", CpuShare(0, 2))


def next_load(drafter):
    """Its report on a span that begins after this call."""
    for _ in range(2):
        eventually(lambda last=drafter.heard_at: drafter.heard_at > last)
    return drafter.load


class Target:
    """Until a test brings a fault, it waits for its drafters however busy the machine is."""

    def __init__(self, models):
        # torch is loaded already, so the environment comes too late for these two.
        torch.set_num_threads(1)
        torch._dynamo.config.disable = True
        with patch.dict(os.environ):
            args = args_for(models, "separate")
            args["drafter"]["lookup"] = {"enabled": False}  # so that every draft is a drafter's
            self.engine = scenario.start(args, "V1")
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.remote, self.endpoints, self.drafted, self.names = self.scheduler.remote, [], 0, 0
        self.deliveries = Deliveries()

    def use(self, *endpoints, k=3):
        """Forget other drafters, and wait until these are in use."""
        for drafter in self.remote._drafters.values():
            drafter.channel.close("the next test")
        self.remote._drafters.clear()
        self.endpoints, self.k = list(endpoints), k
        self.scheduler.fixed_k_wait_seconds = HANG_SECONDS
        self.remote.ask(1, {})  # as after any step that drafted
        eventually(lambda: self.step() and all(d.usable for d in self.remote._drafters.values()))

    def step(self):
        if self.scheduler.fixed_k_wait_seconds == HANG_SECONDS:
            scenario.let_drafters_read_prompts(self.remote)
        self.outputs = self.engine.step()
        steps = self.scheduler.exchange(Plan.fixed(self.k), self.endpoints)
        self.drafted += sum(sum(step.drafted) for step in steps)
        self.deliveries.add(replace(step, seconds=0.1) for step in steps)  # as of a real model
        return True

    @property
    def warning(self):
        return self.deliveries.warning("node") or ""

    def until_warned(self, words):
        self.add(temperature=0, max_tokens=2000, ignore_eos=True)
        while words not in self.warning:
            assert self.engine.has_unfinished_requests(), self.warning
            self.step()
            time.sleep(0.01)
        self.engine.abort_request([str(self.names)])

    def add(self, prompt=(5, 6, 7), **sampling):
        self.names += 1
        params = SamplingParams(**sampling)
        self.engine.add_request(str(self.names), {"prompt_token_ids": list(prompt)}, params)
        return str(self.names)

    def finish(self):
        results = {}
        while self.engine.has_unfinished_requests():
            self.step()
            results |= {int(output.request_id): output.outputs[0] for output in self.outputs}
        self.step()
        return [results[name] for name in sorted(results)]

    def until_drafting(self):
        """Drafts flow again by themselves, if need be for a later request."""
        before = self.drafted

        def drafting():
            if not self.engine.has_unfinished_requests():
                self.add(**LONG)
            return self.step() and self.drafted >= before + 20

        eventually(drafting, every=0.01)
        self.engine.abort_request([str(self.names)])
        self.step()
        assert not self.warning


@pytest.fixture(scope="module")
def rig(models):
    with ThreadPoolExecutor() as pool:
        starting = [pool.submit(start_drafter, models, name) for name in ("first", "second")]
        try:
            target = Target(models)
            target.use(k=0)
            target.add(**LONG)
            (target.expected,) = (output.token_ids for output in target.finish())
            yield target, *(future.result() for future in starting)
            target.engine.engine_core.shutdown()
        finally:
            for future in starting:
                future.result().stop()


class Relay:
    """Stands between the target and a drafter, and passes replies through `tamper`."""

    def __init__(self, endpoint):
        self.tamper, self._upstream = protocol.encode, (endpoint.host, endpoint.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = replace(endpoint, id="relay", port=self._listener.getsockname()[1])
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            near, far = self._listener.accept()[0], socket.create_connection(self._upstream)
            reader = Reader(Drafts, protocol.MAX_DRAFTS_BYTES)

            def tampered(data, reader=reader):
                return b"".join(self.tamper(message) for message in reader.feed(data))

            for pump in ((near, far, bytes), (far, near, tampered)):
                protocol.tune_socket(pump[0])
                threading.Thread(target=self._pump, args=pump, daemon=True).start()

    def _pump(self, source, sink, change):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(change(data))
            sink.shutdown(socket.SHUT_RDWR)


def survive(target, fault):
    """Bring a fault in mid-stream. The text stays, and the target stalls at most once."""
    before = target.drafted
    target.add(**LONG)
    while target.drafted < before + 30:
        assert target.engine.has_unfinished_requests()
        target.step()
    stalls = target.remote.stalls
    target.scheduler.fixed_k_wait_seconds = FAULTY_WAIT_SECONDS
    fault()
    assert target.finish()[0].token_ids == target.expected
    return target.remote.stalls - stalls


def test_sampling_grammars_and_stop_strings_stay_exact(rig):
    target, drafter, _ = rig
    schema = {"type": "array", "items": {"enum": ["ab", "cd"]}, "minItems": 9, "maxItems": 9}

    def answers(k):
        target.use(drafter.endpoint, k=k)
        target.add(
            temperature=0, max_tokens=99, structured_outputs=StructuredOutputsParams(json=schema)
        )
        target.add(temperature=0, max_tokens=300, stop=[stop])
        target.add(temperature=0, max_tokens=41, logprobs=1, repetition_penalty=1.3)
        return [(o.text, o.finish_reason) for o in target.finish()]

    stop = target.engine.get_tokenizer().decode(target.expected[40:42])
    before = target.drafted
    plain = answers(0)
    assert target.drafted == before
    assert answers(4) == plain
    assert target.drafted > before
    assert plain[1][1] == "stop"


def test_at_k_0_the_drafter_gets_no_work(rig):
    target, drafter, _ = rig
    target.use(drafter.endpoint, k=0)
    rounds = next_load(drafter).rounds
    target.add(**LONG)
    for _ in range(20):
        target.step()
    load = next_load(drafter)
    assert (load.sequences, load.rounds, load.load) == (0, rounds, 0)
    target.k = 3  # and it catches up in mid-stream
    assert target.finish()[0].token_ids == target.expected
    eventually(lambda: drafter.load.rounds > rounds and drafter.load.hits)


def test_a_frozen_drafter_is_set_aside_and_after_a_long_silence_given_up(rig):
    target, drafter, _ = rig
    target.use(drafter.endpoint)
    try:
        with patch.object(client, "_SILENCE_SECONDS", HANG_SECONDS):
            assert survive(target, lambda: drafter.process.send_signal(signal.SIGSTOP)) <= 1
        assert "set aside" in target.warning
        with patch.object(client, "_SILENCE_SECONDS", 0):
            target.until_warned("do not answer")
    finally:
        drafter.process.send_signal(signal.SIGCONT)
    target.until_drafting()


def test_a_target_says_why_it_has_no_drafter_but_only_if_it_wants_drafts(rig):
    target, drafter, _ = rig
    short = LONG | {"max_tokens": 50}
    target.use(k=0)
    target.add(**short)
    target.finish()
    target.k = 3
    target.step()
    target.add(**short)
    (request,) = target.scheduler.requests
    target.scheduler.wishes[request] = Wishes(max_k=0)
    target.finish()
    assert not target.warning

    target.until_warned("no drafter is registered")
    with socket.socket() as closed:  # bound, so that the port is nobody else's
        closed.bind(("127.0.0.1", 0))
        target.endpoints = [replace(drafter.endpoint, id="gone", port=closed.getsockname()[1])]
        target.until_warned("cannot be reached")
    target.endpoints = [drafter.endpoint]
    target.until_drafting()


def altered(change):
    def tamper(message):
        return protocol.encode(Drafts([change(d) if d.tokens else d for d in message.drafts]))

    return tamper


@pytest.mark.parametrize(
    "tamper",
    [
        lambda message: time.sleep(1.1) or protocol.encode(message),  # past the longest wait
        lambda message: b"\x00\x00\x00\x03nonsense",
        lambda message: b"\xff" * 8,
        altered(lambda d: Draft(d.sequence, d.round, [VOCAB])),
        altered(lambda d: Draft(d.sequence, d.round + 99, d.tokens)),
    ],
    ids=["slow", "garbage", "oversized", "unknown token", "future round"],
)
def test_a_drafter_that_is_slow_or_sends_nonsense(rig, tamper):
    target, drafter, _ = rig
    relay = Relay(drafter.endpoint)
    target.use(relay.endpoint)
    assert survive(target, lambda: setattr(relay, "tamper", tamper)) <= 1
    relay.tamper = protocol.encode
    target.until_drafting()


def test_wrong_and_overlong_drafts_are_merely_rejected(rig):
    target, drafter, _ = rig
    relay = Relay(drafter.endpoint)
    target.use(relay.endpoint)
    wrong = altered(lambda d: Draft(d.sequence, d.round, [9] * 64))
    survive(target, lambda: setattr(relay, "tamper", wrong))


def test_a_drafter_that_answers_with_nothing_raises_a_warning(rig):
    target, drafter, _ = rig
    relay = Relay(drafter.endpoint)
    target.use(relay.endpoint)
    relay.tamper = altered(lambda d: Draft(d.sequence, d.round, []))
    target.until_warned("no tokens")


def test_finished_cancelled_and_preempted_requests_free_their_state(rig):
    target, drafter, _ = rig
    target.use(drafter.endpoint)
    cancelled, _, _ = (target.add(**LONG | {"max_tokens": n}) for n in (900, 900, 900))
    eventually(lambda: target.step() and drafter.load.sequences == 3)
    target.engine.abort_request([cancelled])
    eventually(lambda: target.step() and drafter.load.sequences == 2)

    target.k = 0  # so that they are not sent again when they resume
    target.step()
    assert target.engine.reset_prefix_cache(reset_running_requests=True)  # preempts them all
    eventually(lambda: target.step() and drafter.load.sequences == 0)
    target.k = 3
    assert [output.token_ids for output in target.finish()] == [target.expected] * 2
    eventually(lambda: drafter.load.sequences == 0)


OTHER_TARGET = """
import json, sys, time
from drafting.remote.client import RemoteDrafts
from drafting.remote.protocol import Endpoint
remote = RemoteDrafts(512)
remote.wait_at_least(1)
while True:
    remote.connect([Endpoint(**json.loads(sys.argv[1]))])
    remote.ask(3, {"a": [1, 2, 3]})
    time.sleep(0.1)
"""


def test_a_dead_target_frees_its_state(rig):
    target, drafter, _ = rig
    target.use(drafter.endpoint)
    command = [sys.executable, "-c", OTHER_TARGET, json.dumps(vars(drafter.endpoint))]
    with subprocess.Popen(command, cwd=ROOT) as other:
        try:
            eventually(lambda: (drafter.load.targets, drafter.load.sequences) == (2, 1))
        finally:
            other.kill()
    eventually(lambda: (drafter.load.targets, drafter.load.sequences) == (1, 0))


@pytest.mark.parametrize("wrong", [None, "secret", "version"])
def test_only_the_applications_own_targets_are_answered(rig, wrong):
    endpoint = rig[1].endpoint
    secret = "guess" if wrong == "secret" else endpoint.secret
    hello = Hello(protocol.VERSION + (wrong == "version"), secret, VOCAB)
    with socket.create_connection((endpoint.host, endpoint.port), HANG_SECONDS) as connection:
        ask = Ask(0, 2, [Commit(0, 0, [1])], [], [])
        connection.sendall(protocol.encode(hello) + protocol.encode(ask))
        assert bool(connection.recv(100)) == (wrong is None)


def test_one_target_spreads_over_two_drafters_and_outlives_one(rig):
    target, first, second = rig
    target.use(first.endpoint, second.endpoint)
    for _ in range(2):
        target.add(**LONG)
    eventually(lambda: target.step() and first.load.sequences == second.load.sequences == 1)
    second.process.kill()
    eventually(lambda: target.step() and first.load.sequences == 2)
    assert [output.token_ids for output in target.finish()] == [target.expected] * 2
