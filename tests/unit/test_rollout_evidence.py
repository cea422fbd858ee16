"""What a fleet makes of canned and borrowed steps, and the verdict of evidence that is missing."""

import itertools
import json
from dataclasses import replace

import pytest

from cluster.rollout.journal import Entry, Journal
from cluster.rollout.looks import Readings, Verdict
from drafting.counts import Totals
from drafting.engine.scheduling.canned import CannedRequests, canned_id
from drafting.engine.scheduling.recorder import Recorder
from drafting.fleet import Fleet, Pin
from drafting.fleet.messages import Exercise
from drafting.fleet.status import DrafterStatus
from drafting.fleet.windows import Evidence
from drafting.plan import Plan
from drafting.remote.protocol import Endpoint
from drafting.step import Step
from drafting.tuner import Tuner
from tests.servers import ROOT
from tests.unit.test_fleet import SETTINGS, Clock, Member
from tests.unit.test_rollout_decisions import BASELINE, SETTLED, SLOW, STANDARD, watching

SEPARATE = replace(
    SETTINGS,
    placement="separate",
    identity={"target": "a", "drafter": "d", "placement": "separate"},
)
POOR, IDLE = Evidence(1000, 450, {1: 10.0}), Evidence(canned=BASELINE)


def steps(count=30, k=2, seconds=0.02, accepted=1, **marks):
    return [Step(k, seconds, bytes([min(accepted, k)] * 4), bytes([k] * 4), **marks)] * count


def test_canned_steps_are_evidence_of_their_own_and_nothing_else():
    fleet, member = Fleet(SETTINGS), Member("a", 0.8)
    member.report(fleet, steps(canned=True, waited=0.01, stalls=1))
    fleet.save()
    status, evidence = fleet.status(), fleet.evidence(60)
    assert (status.by_k, status.tuners["MI355X"].steps, status.replicas[0].batch_size) == ({}, 0, 0)
    assert (member.state.totals, member.state.waited, member.state.stalls) == (Totals(), 0, 0)
    assert evidence == Evidence(canned=Evidence(120, 120, {3: 10.0}))


def test_a_batch_of_both_kinds_counts_for_each_and_times_neither():
    recorder = Recorder(2, itertools.count().__next__)
    for both in [True] * 10 + [False] * 3:
        recorder.scheduled(2)
        recorder.finished([0], [2], 0, 10)
        if both:
            recorder.also_canned([2, 1], [2, 2], None)
    fleet = Fleet(SETTINGS)
    Member("a", 0.8).report(fleet, recorder.take())
    fleet.save()
    assert fleet.evidence(60) == Evidence(13, 0, canned=Evidence(20, 20))
    status = fleet.status()
    assert (status.drafted_tokens, status.accepted_tokens) == (26, 0)
    assert status.tuners["MI355X"].steps == 1  # two more are in the canned requests' wake


@pytest.mark.parametrize(("pin", "ms"), [(None, 5.0), (2, 10.0), (0, 5.0)])
def test_canned_latency_is_that_of_the_best_k_that_users_could_get(pin, ms):
    fleet = Fleet(SETTINGS)
    fleet.pin(pin)
    Member("a", 0.8).report(fleet, steps(canned=True) + steps(k=0, seconds=0.005, canned=True))
    assert fleet.evidence(60).canned == Evidence(120, 120, {3: ms})


@pytest.mark.parametrize(
    ("settings", "pin", "wanted"),
    [
        (SETTINGS, None, Exercise((4, 0), True, True)),
        (SETTINGS, 1, Exercise((1,), True, True)),
        (SETTINGS, 0, Exercise((4, 0), True, False)),
        (replace(SETTINGS, lengths=(1, 2)), None, Exercise((2,), True, True)),
        (replace(SETTINGS, max_k=0, lengths=(0,), tuning=False), None, Exercise((0,), True, False)),
    ],
)
def test_canned_prompts_draft_whatever_users_get(settings, pin, wanted):
    fleet, member = Fleet(settings), Member("a", 0.8)
    member.state.inherit([Pin(pin, 1)])
    fleet.evidence(60, insist=True)
    member.report(fleet)
    assert member.reply.exercise == wanted


def test_canned_prompts_run_only_while_asked_for_and_beside_users_only_if_insisted_on():
    fleet, member = Fleet(SETTINGS, clock := Clock()), Member("a", 0.8)

    def wanted(after, some=()):
        clock.now += after
        member.report(fleet, some)
        return member.reply.exercise

    assert not wanted(0)
    fleet.evidence(60)
    assert wanted(1, steps(canned=True)) == Exercise((4, 0))
    assert not wanted(1, steps())
    fleet.evidence(60, insist=True)
    assert wanted(1, steps()).amid_traffic
    assert not wanted(10)


def test_an_engine_gives_canned_requests_their_k_only_where_no_user_has_a_fixed_one():
    canned = CannedRequests()
    canned.add("cmpl-self-test-canned-9-a")
    assert (canned.plan(requests=1), canned.least_k(Tuner([0, 3]).plan())) == (None, 0)
    canned.add(canned_id(3))
    assert (canned.plan(requests=1), canned.plan(requests=2)) == (Plan.fixed(3), None)
    assert (canned.least_k(Tuner([0, 3]).plan()), canned.least_k(Plan.fixed(0))) == (3, 0)


@pytest.mark.parametrize(
    ("ours", "theirs", "borrows"),
    [
        (SEPARATE, {"target": "a", "drafter": "e"}, True),
        (SEPARATE, {"target": "b", "drafter": "d"}, True),
        (SEPARATE, {"target": "b", "drafter": "e"}, False),
        (SETTINGS, {"target": "a", "drafter": "d"}, False),
    ],
)
def test_a_release_borrows_only_drafters_that_suit_its_target(ours, theirs, borrows):
    fleet, member = Fleet(ours, clock := Clock()), Member("a", 0.8)
    member.report(fleet)
    own, other = Endpoint("own", "host", 1, "s"), Endpoint("other", "host", 2, "t")
    fleet.register(own, DrafterStatus(id="own", node="node"))
    assert fleet.borrow(other, theirs) == borrows
    member.report(fleet)
    assert member.reply.drafters == (own, *[replace(other, borrowed=True)] * borrows)
    assert [drafter.id for drafter in fleet.status().drafters] == ["own"]
    clock.now += 6
    member.report(fleet)
    assert member.reply.drafters == ()


def last_verdict(overall, baseline=BASELINE, **keys):
    """With the seconds that it was waited for, after the release had been observed."""
    watch = watching(**keys)
    watch.follow(SETTLED, 0)
    for now in range(30, 200):
        verdict = watch.judge(Readings(overall, overall or Evidence()), baseline, now)
        if verdict != Verdict(None):
            return verdict, now - 30
    raise AssertionError("no verdict")


@pytest.mark.parametrize(
    ("reported", "pin", "words"),
    [
        (None, None, "no replica reports"),
        (steps(k=0, delivery="unregistered"), None, "no drafter is registered"),
        (steps(k=0, delivery="unreachable", canned=True), 0, "cannot be reached"),
        (steps(delivery="drafted", borrowed=True), None, "another release's drafters"),
        (steps(k=0), 0, '{"pinned": null}'),
        (steps(k=0), None, "paceline check"),
        (steps(k=0, delivery="empty") + steps(canned=True), None, "max_model_len"),
    ],
)
def test_drafts_that_should_exist_and_do_not_are_a_rollback_with_a_cure(reported, pin, words):
    fleet = Fleet(SEPARATE)
    fleet.pin(pin)
    if reported:
        Member("a", 0.8).report(fleet, reported)
    verdict, waited = last_verdict(fleet.evidence(60), baseline=Evidence())
    assert words in verdict.failure
    assert "rollout.min_acceptance: 0" in verdict.failure
    assert waited == 91


@pytest.mark.parametrize("drafts", [True, False])
def test_a_silent_autotuner_is_a_rollback(drafts):
    assert "Autotuner does not answer" in last_verdict(None, drafts=drafts)[0].failure


@pytest.mark.parametrize(
    "keys",
    [{"drafts": False}, {"standard": replace(STANDARD, min_acceptance=0, max_acceptance_drop=1)}],
)
def test_drafts_that_cannot_exist_or_are_not_judged_are_not_missed_but_latency_is(keys):
    verdict, waited = last_verdict(Evidence(0, 0, {1: 10.0}), **keys)
    assert (verdict.failure, waited) == (None, 0)
    assert "latency cannot be judged" in last_verdict(Evidence(), **keys)[0].failure
    assert last_verdict(Evidence(), Evidence(), **keys)[0].failure is None


def test_evidence_that_is_late_is_waited_for_even_with_no_time_to_observe():
    watch = watching(standard=replace(STANDARD, observe_s=0))
    watch.follow(SETTLED, 0)
    for now, early in enumerate([None, Evidence(), Evidence(5, 0), Evidence(20, 7, {1: 10.0})]):
        assert watch.judge(Readings(early), BASELINE, now) == Verdict(None)
        assert watch.insists
    verdict = watch.judge(Readings(BASELINE, BASELINE), BASELINE, 4)
    assert verdict == Verdict(None, "80% of first drafts accepted; 1.00 times the old latency")


@pytest.mark.parametrize(
    ("new", "old", "words"),
    [
        (replace(POOR, canned=BASELINE), IDLE, None),  # users came, whose text is harder
        (replace(BASELINE, canned=POOR), IDLE, "accepted on canned prompts, against"),
        (Evidence(canned=POOR), replace(BASELINE, canned=POOR), None),  # users left
        (Evidence(canned=POOR), replace(POOR, canned=BASELINE), "on canned prompts, against"),
        (replace(BASELINE, canned=POOR), replace(BASELINE, canned=BASELINE), None),
        (Evidence(canned=Evidence(1000, 300)), Evidence(), "under the floor"),
        (BASELINE, IDLE, "cannot be compared"),
        (IDLE, BASELINE, "cannot be compared"),
        (replace(SLOW, canned=BASELINE), IDLE, None),
        (replace(BASELINE, canned=SLOW), IDLE, "2.00 times"),
    ],
)
def test_like_is_compared_with_like(new, old, words):
    failure = last_verdict(new, old)[0].failure
    assert words in failure if words else failure is None


def test_canned_prompts_do_not_condemn_a_release_before_its_users_have_had_drafts():
    readings = Readings(Evidence(canned=Evidence(300, 3)))
    assert watching().judge(readings, replace(BASELINE, canned=BASELINE), 5) == Verdict(None)
    assert "floor" in watching().judge(readings, IDLE, 5).failure


def test_replicas_replaced_within_a_release_are_judged_only_once_the_old_ones_have_gone():
    watch = watching(shares_autotuner=True)
    assert (watch.windows(50).overall, watch.windows(50).recent) == (0, None)
    watch.follow(SETTLED, 100)
    assert watch.windows(135).overall == 35


def test_a_stored_journal_of_version_2_opens_whole():
    stored = (ROOT / "tests/samples/rollout-v2.json").read_text()
    journal = Journal.model_validate_json(stored)
    assert journal.apps["chat"].baseline.canned == Evidence(120, 60, {3: 9.5})
    assert journal.apps["new"] == Entry(previous=None, release="77ab")
    assert json.loads(journal.model_dump_json()) == json.loads(stored)
    assert Journal(job="a").version == journal.version == 2
