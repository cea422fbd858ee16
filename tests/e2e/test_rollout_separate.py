"""Rollouts of a target with a separate drafter, each with room to surge."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.clusters import replicas, streaming_load
from tests.e2e.rollouts import deployed, replica_ids
from tests.servers import eventually

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def chat(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("separate")
    with deployed(models, folder, cores=[4], count=1, pair="separate") as chat:
        yield chat


def drafter_ids(*states):
    return {r["replica_id"] for state in states for r in replicas("chat", "Drafter", state)}


@contextlib.contextmanager
def next_target_held():
    """So that the running target outlives its drafter."""
    (starting,) = eventually(lambda: [r for r in replicas(state="STARTING") if r.get("pid")])
    (process := psutil.Process(starting["pid"])).suspend()
    try:
        yield
    finally:
        process.resume()


def drafts_outlive(chat, drafters):
    """The running target's first drafts are accepted after those drafters have gone."""
    targets = replica_ids()

    def accepted():
        return chat.status()["first_drafts"]["accepted_tokens"]

    with next_target_held():
        eventually(lambda: not drafters & drafter_ids("RUNNING", "STOPPING"))
        eventually(lambda: not drafters & {d["id"] for d in chat.status()["drafters"]})
        before = accepted()
        eventually(lambda: accepted() > before + 50, seconds=60)
        assert replica_ids() == targets


def test_old_targets_keep_speculating_on_the_new_releases_drafters(chat, plain_text):
    with chat.pinned(2), chat.failing_no_request(plain_text), ThreadPoolExecutor() as pool:
        drafters = drafter_ids("RUNNING")
        output = pool.submit(chat.rollout, chat.next_args(rollout={"min_acceptance": 0.3}))
        drafts_outlive(chat, drafters)
        assert "Rolled out." in output.result()


def test_a_useless_drafter_is_rolled_back_and_its_targets_borrow_the_restored_ones(
    chat, models, plain_text
):
    before, args = replica_ids(), chat.next_args(rollout={"observe_s": 600, "min_acceptance": 0.3})
    args["drafter"]["model"] = str(models / "useless")
    with chat.pinned(2), chat.failing_no_request(plain_text), ThreadPoolExecutor() as pool:
        old = drafter_ids("RUNNING")
        output = pool.submit(chat.rollout, args, exits=1)
        with next_target_held():
            eventually(lambda: not old & drafter_ids("RUNNING", "STOPPING"))
            useless = drafter_ids("RUNNING")
        eventually(lambda: replica_ids() and not replica_ids() & before)
        drafts_outlive(chat, useless)
        assert "first drafts accepted" in output.result().rpartition("error: rolled back")[2]


def test_drafters_that_never_deliver_are_rolled_back_whatever_the_old_ones_lent(chat, plain_text):
    args, length = chat.next_args(), chat.max_model_len()
    args["drafter"]["engine_args"]["max_model_len"] = 16
    prompt = "Longer than the drafter's context."
    with chat.pinned(2), streaming_load(chat.url, prompt=prompt) as load:
        reason = chat.rollout(args, exits=1).rpartition("error: rolled back")[2]
    assert (load.failures, set(load.texts)) == ([], {plain_text(prompt, 40)})
    assert "drafter.engine_args.max_model_len" in reason
    assert chat.max_model_len() == length
