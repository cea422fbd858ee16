"""One replica with room to surge, shared by the tests. Each starts from whichever release runs."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from cluster.ray_internals import autotuner_name, call_in_actor, release_of, serve_actor
from serve.deployments.autotuner_client import CALL_SECONDS
from tests.clusters import replicas, stream_text
from tests.e2e.rollouts import configs, deployed, replica_ids
from tests.servers import eventually, samples

NEIGHBOUR = {"name": "other", "import_path": "tests.e2e.neighbour:app", "route_prefix": "/other"}


@pytest.fixture(scope="module")
def chat(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollout")
    with deployed(models, folder, cores=[2], count=1, others=[NEIGHBOUR]) as chat:
        yield chat


@pytest.mark.extended
def test_new_tuner_settings_restart_no_engine(chat):
    before = replica_ids()
    output = chat.rollout(chat.running_args() | {"autotune": {"lengths": [0, 2, 4]}})
    assert "autotune.lengths: unset -> [0, 2, 4]" in output
    eventually(lambda: chat.http.get("/speculation").json()["lengths"] == [0, 2, 4])
    assert replica_ids() == before


def be_slow_to_tell_the_pin():
    """The running release's Autotuner, as on a node that is busy starting an engine."""

    def slow_down(autotuner):
        class Slow:
            def __getattr__(self, name, fleet=autotuner._fleet):
                if name == "current_pin":
                    time.sleep(seconds)
                return getattr(fleet, name)

        autotuner._fleet = Slow()

    seconds = 2 * CALL_SECONDS
    actor = serve_actor(autotuner_name("chat", release_of(configs()["chat"])))
    ray.get(call_in_actor(actor, slow_down))


def test_a_good_release_replaces_the_old_and_fails_no_request(chat, plain_text):
    before, length = replica_ids(), chat.max_model_len()
    neighbour = chat.http.get("/other").json()
    be_slow_to_tell_the_pin()
    with chat.pinned(2), chat.failing_no_request(plain_text):
        assert "Rolled out." in chat.rollout(chat.next_args())
        assert chat.http.get("/speculation").json()["pinned"] == 2
    assert len(replica_ids()) == len(replica_ids() - before) == 1
    assert chat.max_model_len() == length - 1
    assert chat.http.get("/other").json() == neighbour


def rolled_back(chat, args, plain_text, **keys):
    """The reason."""
    before, length = configs(), chat.max_model_len()
    with chat.failing_no_request(plain_text):
        output = chat.rollout(args, exits=1, **keys)
    assert "error: rolled back" in output
    assert (configs(), chat.max_model_len(), len(replica_ids())) == (before, length, 1)
    return output.rpartition("error: rolled back")[2]


def test_a_useless_drafter_is_rolled_back_and_fails_no_request(chat, plain_text):
    # The verdict comes as soon as there are drafts enough, however long a machine needs for them.
    args = chat.next_args(pair="useless", rollout={"observe_s": 600, "min_acceptance": 0.3})
    with chat.pinned(2):
        assert "first drafts accepted" in rolled_back(chat, args, plain_text)


@pytest.mark.extended
def test_a_release_is_measured_under_a_pin_of_0_and_users_get_no_drafts(chat, plain_text):
    strict = {"observe_s": 0, "min_acceptance": 0.3}
    with chat.pinned(0):
        with chat.failing_no_request(plain_text):
            output = chat.rollout(chat.next_args(rollout=strict))
        assert "first drafts accepted on canned prompts" in output
        assert (chat.status()["pinned"], chat.status()["drafted_tokens"]) == (0, 0)
        reason = rolled_back(chat, chat.next_args(pair="useless", rollout=strict), plain_text)
    assert "on canned prompts, under the floor" in reason


@pytest.mark.extended
def test_an_idle_rollout_is_judged_and_leaves_no_trace_of_its_prompts(chat, tmp_path):
    autotune = {"autotune": {"state_path": str(tmp_path / "state.json")}}
    output = chat.rollout(chat.next_args(rollout={"observe_s": 0}) | autotune)
    assert "accepted on canned prompts; " in output
    assert "times the old latency" in output
    status = chat.status()
    assert (status["by_k"], [tuner["steps"] for tuner in status["tuners"].values()]) == ({}, [0])
    assert not [sample for sample in samples(chat.http) if sample.name == "paceline_steps_total"]
    assert (tmp_path / "state.json.owner").read_text().startswith("chat-")


@pytest.mark.extended
def test_a_release_whose_autotuner_stays_away_is_rolled_back(chat, plain_text):
    before, args = replica_ids(), chat.next_args(rollout={"observe_s": 10})
    with ThreadPoolExecutor() as pool:
        reason = pool.submit(rolled_back, chat, args, plain_text)
        eventually(lambda: len(replicas()) == 1 and not replica_ids() & before)
        # Not killed, since Serve would restart it, or fail the release itself.
        autotuner = serve_actor(autotuner_name("chat", release_of(configs()["chat"])))
        ray.get(call_in_actor(autotuner, lambda actor: setattr(actor._fleet, "evidence", None)))
        assert "its Autotuner does not answer" in reason.result()


@pytest.mark.extended
def test_a_branch_that_has_moved_to_bad_weights_is_rolled_back_to_its_commit(
    chat, models, tmp_path, plain_text
):
    def push(name, folder, commit):
        repository = tmp_path / f"models--org--{name}"
        shutil.copytree(models / folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    good, bad = "a" * 40, "b" * 40
    push("target", "target", "c" * 40)
    push("drafter", "small", good)
    args = chat.next_args(rollout={"min_acceptance": 0.3})
    args["target"]["model"], args["drafter"]["model"] = "org/target", "org/drafter"
    cache = {"runtime_env": {"env_vars": {"HF_HUB_CACHE": str(tmp_path)}}}
    chat.rollout(args, **cache)
    push("drafter", "useless", bad)
    assert f"speculative_args.revision: {good} -> {bad}" in chat.rollout(args, "--dry-run", **cache)
    before = replica_ids()
    with chat.pinned(2):
        assert "first drafts accepted" in rolled_back(chat, args, plain_text, **cache)
        assert not replica_ids() & before
        stream_text(chat.http, "abc", 400)
        drafts = eventually(
            lambda: (d := chat.status()["first_drafts"])["drafted_tokens"] > 50 and d
        )
    assert drafts["accepted_tokens"] > 0.3 * drafts["drafted_tokens"]


@pytest.mark.extended
def test_wrong_tokens_never_reach_a_user(chat, plain_text):
    args = chat.next_args(worker_cls="tests.e2e.liar.Liar")
    assert "self-test" in rolled_back(chat, args, plain_text)


@pytest.mark.extended
def test_a_missed_deadline_is_rolled_back(chat, plain_text):
    args = chat.next_args(rollout={"deadline_s": 1})
    assert "deadline" in rolled_back(chat, args, plain_text)


@pytest.mark.extended
def test_a_dry_run_applies_nothing(chat):
    before, length = configs(), chat.max_model_len()
    output = chat.rollout(chat.next_args(), "--dry-run")
    assert f"max_model_len: {length} -> {length - 1}" in output
    assert "surges by 1" in output
    assert configs() == before
