"""A rollout's decisions, on made-up observations and times."""

import subprocess
import sys
from dataclasses import replace

import pytest

from cluster.rollout.change import Change
from cluster.rollout.decide import (
    Watch,
    WayBack,
    restarts_engines,
    still_under_way,
)
from cluster.rollout.journal import Entry
from cluster.rollout.looks import Readings, Verdict, Windows, baseline_suffices
from cluster.rollout.progress import Progress, Replicas, progress_of
from cluster.rollout.verdict import Standard
from drafting.errors import START_FAILED
from drafting.fleet.windows import Evidence

STANDARD = Standard(0.4, 0.3, max_slowdown=1.5, observe_s=30, deadline_s=600)
CHANGE = Change("chat", {"args": "new"}, {"args": "old"}, STANDARD, drain_s=100, judged=True)
BASELINE = Evidence(1000, 800, {1: 10.0})
SLOW = replace(BASELINE, ms_per_token={1: 20.0})
SETTLED = Progress((Replicas("Target", 2, 2),), settled=True)
DRAINING = Progress((Replicas("Target", 2, 2, draining=1),))


def starting(*ids, ready=0, unplaced=False):
    counted = Replicas("Target", 2, ready, starting=len(ids))
    return Progress((counted,), starting=frozenset(ids), unplaced=unplaced)


def watching(before=None, same_release=False, **keys):
    return Watch(replace(CHANGE, **keys), before, same_release, now=0)


def details(*replicas, status="UPDATING", message="", app_status="DEPLOYING"):
    """Serve's, of an application on its way to version 2. A replica is (state, version, node)."""
    target = {
        "status": status,
        "message": message,
        "target_version": "2",
        "target_num_replicas": 2,
        "num_running_replicas_at_target_version": sum(r[:2] == ("RUNNING", "2") for r in replicas),
        "replicas": [
            {"replica_id": f"r{n}", "state": state, "version": version, "node_id": node}
            for n, (state, version, node) in enumerate(replicas)
        ],
    }
    return {"status": app_status, "deployments": {"Target": target}}


@pytest.mark.parametrize("module", ["cluster.rollout.decide", "serve.cli.plan"])
def test_deciding_and_drawing_a_plan_load_no_ray(module):
    code = f"import sys, {module}; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_progress_counts_replicas():
    old, new = ("RUNNING", "1", "a"), ("RUNNING", "2", "a")
    progress = progress_of(details(old, new, ("STARTING", "2", None), ("STOPPING", "1", "a")), {})
    assert progress.describe() == "Target 1/2 ready, 1 starting, 1 old, 1 draining"
    assert (progress.starting, progress.unplaced, progress.draining) == ({"r2"}, True, True)
    assert not progress_of(details(old, new, new, app_status="RUNNING"), {}).settled
    assert progress_of(details(new, new, app_status="RUNNING"), {}) == SETTLED
    assert progress_of(None, {}).failure == "the application was deleted"


@pytest.mark.parametrize(
    ("status", "message", "cause"),
    [
        ("UPDATING", "1 replicas have taken more than 30s to initialize.", None),
        (
            "UPDATING",
            f"A replica failed to start.\n{START_FAILED}\x1b[31mno room\x1b[0m",
            "no room",
        ),
        ("UNHEALTHY", 'Traceback\n  File "x.py"\nValueError: it hangs', "ValueError: it hangs"),
        ("DEPLOY_FAILED", "it died", "it died"),
        ("DEPLOY_FAILED", f"{START_FAILED}502\r\nBad Gateway\r\n", "502\r\nBad Gateway"),
    ],
)
def test_a_failure_is_told_by_its_cause(status, message, cause):
    failure = progress_of(details(status=status, message=message), {}).failure
    assert failure == (cause and f"a Target replica failed: {cause}")


@pytest.mark.parametrize(("unplaced", "words"), [(False, "was not ready"), (True, "found no room")])
def test_each_replica_has_its_own_deadline(unplaced, words):
    watch, second = watching(), starting("b", ready=1, unplaced=unplaced)
    assert watch.follow(starting("a"), 10) is None
    assert watch.follow(second, 600) is None
    assert watch.follow(second, 1200) is None
    reason = watch.follow(second, 1201)
    assert reason == f"a replica {words} by its deadline, rollout.deadline_s (600 s)"


def test_a_rollout_stalls_after_a_deadline_and_a_drain_without_movement():
    watch = watching()
    assert watch.follow(Progress(), 0) is None
    assert watch.follow(DRAINING, 650) is None
    assert watch.follow(DRAINING, 1350) is None
    assert watch.follow(DRAINING, 1351) == "nothing has moved for 701 s"


def test_a_settled_release_does_not_stall():
    watch = watching()
    assert [watch.follow(SETTLED, now) for now in (0, 10_000)] == [None, None]


def test_the_outgoing_releases_failure_is_not_the_new_ones():
    broken = details(status="DEPLOY_FAILED", message="it died")
    watch = watching(broken)
    assert watch.follow(progress_of(broken, watch.outgoing), 1) is None
    broken["deployments"]["Target"]["target_version"] = "3"
    assert "it died" in watch.follow(progress_of(broken, watch.outgoing), 2)


def test_a_stale_failure_counts_only_if_the_release_is_judged_or_nothing_moves():
    broken = details(status="UNHEALTHY", message="it died")
    progress = progress_of(broken, {})
    assert "it died" in watching(broken, same_release=True).follow(progress, 1)
    watch = watching(broken, same_release=True, judged=False)
    assert watch.follow(progress, 1) is None
    assert watch.follow(replace(progress, failure="another"), 2) == "another"
    assert "it died" in watch.follow(progress, 702)


@pytest.mark.parametrize(("judged", "at"), [(True, 130), (False, 100)])
def test_a_release_is_observed_from_when_it_first_settles(judged, at):
    watch = watching(judged=judged)
    watch.follow(starting("a"), 99)
    assert not watch.finished(99)
    watch.follow(SETTLED, 100)
    assert not watch.finished(at - 1)
    watch.follow(SETTLED, at)
    assert watch.finished(at)


def test_latency_is_read_side_by_side_and_at_the_end_but_not_while_cores_are_shared():
    watch = watching()
    assert watch.windows(50) == Windows(50, recent=30, old=30)
    assert watching(shares_cores=True).windows(50) == Windows(50)
    watch.follow(SETTLED, 100)
    assert watch.windows(110) == Windows(110)
    assert watch.windows(135) == Windows(135, recent=35)


def test_side_by_side_a_release_is_slow_only_if_the_old_one_is_not():
    watch = watching()
    assert "2.00 times" in watch.judge(Readings(SLOW, SLOW, old=BASELINE), BASELINE, 50).failure
    assert watch.judge(Readings(SLOW, SLOW, old=SLOW), BASELINE, 50) == Verdict(None)
    assert watch.judge(Readings(SLOW, SLOW, old=BASELINE), SLOW, 50) == Verdict(None)


def test_doubtful_acceptance_waits_for_the_final_look_and_hopeless_does_not():
    watch, doubtful, hopeless = watching(), Readings(Evidence(30, 10)), Readings(Evidence(300, 3))
    watch.follow(SETTLED, 100)
    assert "floor" in watch.judge(hopeless, Evidence(), 101).failure
    assert watch.judge(doubtful, Evidence(), 129) == Verdict(None)
    assert "floor" in watch.judge(doubtful, Evidence(), 130).failure


@pytest.mark.parametrize(
    ("new", "fails", "findings"),
    [
        (BASELINE, False, "80% of first drafts accepted; 1.00 times the old latency"),
        (SLOW, True, "80% of first drafts accepted; 2.00 times the old latency"),
    ],
)
def test_the_final_look_says_what_it_found(new, fails, findings):
    watch = watching()
    watch.follow(SETTLED, 100)
    verdict = watch.judge(Readings(new, new), BASELINE, 130)
    assert (bool(verdict.failure), verdict.findings) == (fails, findings)


@pytest.mark.parametrize(
    ("evidence", "drafts", "waits"),
    [
        (Evidence(200, 100, {1: 10.0}, canned=BASELINE), True, 0),
        (Evidence(canned=BASELINE), True, 0),
        (Evidence(canned=Evidence(0, 0, {3: 10.0})), False, 0),
        (Evidence(200, 100, {1: 10.0}), True, 15),  # its traffic may end during the rollout
        (Evidence(199, 100, {1: 10.0}, canned=BASELINE), True, 15),
        (Evidence(200, 100), True, 15),
        (Evidence(0, 0, {1: 10.0}), True, 45),
        (Evidence(), False, 45),
    ],
)
def test_a_thin_baseline_is_waited_for_a_while(evidence, drafts, waits):
    assert baseline_suffices(evidence, waits, drafts) == (not waits)
    assert baseline_suffices(evidence, waits + 1, drafts)


def test_the_way_back_drops_its_surge_after_waiting_for_room():
    way_back, stuck = WayBack(0), [starting("a", unplaced=True)]
    assert not way_back.drops_surge([starting("a")], 100)
    assert [way_back.drops_surge(stuck, now) for now in (130, 131, 132)] == [False, True, False]


@pytest.mark.parametrize(
    "applications",
    [[replace(DRAINING, unplaced=True)], [starting("a", unplaced=True), starting("b")], [DRAINING]],
    ids=["a drain will make room", "another moves on", "none waits"],
)
def test_the_way_back_keeps_its_surge_while_room_may_come(applications):
    assert not WayBack(0).drops_surge(applications, 1000)


def test_the_way_back_surges_as_the_way_forward_did_until_told_not_to():
    change = replace(CHANGE, way_back={"Target": {"max_surge_percent": 50}})
    for surge, percent in ((True, 50), (False, 0)):
        deployments = [{"name": "Target", "max_surge_percent": percent}]
        assert change.going_back(surge) == {"args": "old", "deployments": deployments}
    assert replace(change, previous=None).going_back(True) is None


@pytest.mark.parametrize(
    ("previous", "deployed", "running", "wanted", "counts"),
    [
        ({"a": 1}, "2", True, "2", True),  # the same command again, to judge it
        ({"a": 1}, "2", True, None, True),  # another file's
        ({"a": 1}, "2", False, "3", True),  # it never came up, so is nothing to go back to
        ({"a": 1}, "2", True, "3", False),  # it has come up by itself
        ({"a": 1}, "9", False, "2", False),  # something else was deployed since
        ({"a": 1}, None, False, "2", False),
        (None, "2", True, "2", False),  # a first release that runs is not removed
        (None, "2", False, "2", True),
    ],
)
def test_which_journal_entries_still_count(previous, deployed, running, wanted, counts):
    entries = {"chat": Entry(previous=previous, release="2")}
    facts = ({"chat": fact} if fact else {} for fact in (deployed, running, wanted))
    assert still_under_way(entries, *facts) == (entries if counts else {})


@pytest.mark.parametrize(
    ("options", "restarts"),
    [
        ({"num_replicas": 3, "user_config": {"autotune": {}}}, False),
        ({"ray_actor_options": {"num_cpus": 2}}, True),
        ({"max_replicas_per_node": 1}, True),
    ],
)
def test_within_a_release_only_placement_restarts_engines(options, restarts):
    live, new = ({"deployments": [{"name": "Target", **own}]} for own in ({}, options))
    assert restarts_engines(live, new, same_release=True) == restarts
    assert restarts_engines(live, new, same_release=False)


@pytest.mark.parametrize(
    ("ready", "scaling", "settled"),
    [(0, None, False), (1, None, False), (0, 0, False), (0, 1, False), (1, 1, True), (1, 2, False)],
)
def test_an_application_that_serve_calls_running_is_not_ready_without_its_replicas(
    ready, scaling, settled
):
    states = [("RUNNING", "2", "a")] * ready + [("STARTING", "2", "a")] * (2 - ready)
    app = details(*states, status="UPSCALING", app_status="RUNNING")
    if scaling is not None:
        options = {"autoscaling_config": {"min_replicas": scaling}}
        app["deployments"]["Target"]["deployment_config"] = options
    assert progress_of(app, {}).settled == settled


@pytest.mark.parametrize("judged", [True, False])
def test_a_release_that_goes_down_again_is_not_finished_and_does_not_wait_for_ever(judged):
    watch, down = watching(judged=judged), Progress((Replicas("Target", 2, 0),))
    watch.follow(SETTLED, 0)
    assert watch.follow(down, 10) is None
    assert not watch.finished(100)
    assert "nothing has moved" in watch.follow(down, 711)
