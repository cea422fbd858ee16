"""Two replicas on two full nodes. Each test changes the nodes, so each has a cluster of its own."""

import concurrent.futures
import subprocess

import pytest
import ray

from cluster.ray_internals import actor_ready
from tests.clusters import replicas, stream_text
from tests.e2e.rollouts import deployed, replica_ids
from tests.servers import BIN, eventually, samples

pytestmark = pytest.mark.extended


@pytest.fixture
def chat(models, tmp_path):
    with deployed(models, tmp_path, cores=[1, 1], count=2) as chat:
        yield chat


def test_a_lost_node_fails_only_its_own_requests_and_its_replica_returns(chat, plain_text):
    def in_flight():
        assert not any(stream.done() for stream in streams), "a stream ended before the fault"
        found = (s for s in samples(chat.http) if s.name == "vllm:num_requests_running")
        counts = {sample.labels["replica"]: int(sample.value) for sample in found}
        return sum(counts.values()) == len(streams) and counts

    victim, expected, streams = replicas()[0], plain_text("abc", 2000), []
    # At K=0 a stream takes a step for each token, and so outlasts the scrapes that find it.
    with chat.pinned(0), concurrent.futures.ThreadPoolExecutor(6) as pool:
        # Serve routes a burst by the queues from before it, so all six could meet on one replica.
        for wave in (1, 1, 4):
            streams += [pool.submit(stream_text, chat.http, "abc", 2000) for _ in range(wave)]
            on_victim = eventually(in_flight)[victim["replica_id"]]
        chat.nodes.kill(chat.nodes.by_id(victim["node_id"]))
        finished = [stream.result() for stream in streams if not stream.exception()]
    assert 0 < on_victim < 6
    assert finished == [expected] * (6 - on_victim)
    assert stream_text(chat.http, "abc", 40) == plain_text("abc", 40)

    node = chat.nodes.add()
    eventually(lambda: node.node_id in {replica["node_id"] for replica in replicas()})


def test_a_good_rollout_fails_no_request_even_when_interrupted(chat, plain_text):
    chat.nodes.add()  # room to surge
    before, args = replica_ids(), chat.args(max_model_len=1024)
    with chat.pinned(2), chat.failing_no_request(plain_text):
        command = [BIN / "paceline", *chat.command(args)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
            assert any("starting" in line for line in first.stdout)
            first.kill()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            second = pool.submit(chat.rollout, args)
            eventually(lambda: len(chat.http.get("/speculation").json()["releases"]) == 2)
            assert "interrupted" in second.result()
        assert chat.http.get("/speculation").json()["pinned"] == 2
    assert len(replica_ids() - before) == 2
    assert chat.max_model_len() == 1024


def test_without_room_replicas_go_in_turn_and_a_lone_one_only_when_told(chat, plain_text):
    before, args = replica_ids(), chat.args(max_model_len=512)
    with chat.failing_no_request(plain_text):
        assert "in turn" in chat.rollout(args)
    assert len(now := replica_ids() - before) == 2

    args["target"]["replicas"] = 1
    chat.rollout(args)
    assert len(replica_ids() & now) == 1
    holder = ray.remote(num_cpus=1)(type("Holder", (), {})).remote()  # takes the freed core
    ray.get(actor_ready(holder))
    args["target"]["engine_args"]["max_model_len"] = 256
    assert "--allow-downtime" in chat.rollout(args, exits=1)
    chat.rollout(args, "--allow-downtime", "--dry-run")
