import pickle
import shutil
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafting.counts import Totals
from drafting.errors import PacelineError
from drafting.fleet import Fleet, Pin, Replica, Report, Settings
from drafting.fleet.messages import SelfTest
from drafting.fleet.replica_state import ReplicaState
from drafting.fleet.state_file import StateFile
from drafting.fleet.status import DrafterStatus, across_releases
from drafting.remote.protocol import Endpoint
from drafting.step import Step
from drafting.tuner import Tuner
from tests.unit.simulation import World

SETTINGS = Settings("eagle3", "colocated", 4, (0, 1, 2, 4), tuning=True, identity={"target": "a"})
SAMPLE = Path(__file__).parent.parent / "samples" / "tuner-state-v1.json"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Member:
    """A replica's real state, with a simulated engine."""

    def __init__(self, name, chance, hardware="MI355X", held=None, clock=lambda: 0.0, test=None):
        replica = Replica(name, "node", hardware, held, self_test=test)
        self.state = ReplicaState(replica, SETTINGS, clock)
        self.world = World(chance)

    def report(self, fleet, steps=()):
        self.state.add(list(steps))
        if not self.state.connected:  # as the fleet's own replicas are
            self.state.configure(fleet._tuners.settings)
        self.sent = self.state.report()
        self.reply = fleet.report(self.sent)
        self.state.receive(self.reply)
        return self.reply.plan

    def steps(self, count):
        return [self.world.step(2, 8) for _ in range(count)]

    def work(self, fleet, clock, reports=30):
        plan = self.report(fleet)
        for _ in range(reports):
            clock.now += 0.5
            plan = self.report(fleet, [self.world.step(plan.choose(8), 8) for _ in range(25)])
        return plan


@pytest.fixture
def clock():
    return Clock()


def test_a_new_replica_starts_on_the_plan_of_its_own_hardware(clock):
    fleet = Fleet(SETTINGS, clock)
    assert Member("old", 0.02).work(fleet, clock).best(8) == 0
    assert Member("new", 0.02).report(fleet).best(8) == 0
    assert Member("other", 0.02, "MI300X").report(fleet).best(8) > 0
    assert fleet.status().tuners["MI300X"].steps == 0


def test_a_young_tuner_learns_from_each_step_and_an_old_one_within_two_seconds(clock):
    fleet, member = Fleet(SETTINGS, clock), Member("a", 0.8)

    def learned_after_a_step():
        clock.now += 0.25
        member.report(fleet, [member.world.step(2, 8)])
        return fleet.status().tuners["MI355X"].steps

    assert [learned_after_a_step() for _ in range(8)] == [1, 2, 3, 4, 5, 6, 7, 8]
    member.work(fleet, clock)
    learned = sorted({learned_after_a_step() for _ in range(32)})
    assert [after - before for before, after in pairwise(learned[1:])] == [8, 8, 8]


def test_totals_cover_the_fleet_and_outlive_replicas(clock):
    fleet, members = Fleet(SETTINGS, clock), [Member("a", 0.8), Member("b", 0.8)]
    for member in members:
        member.work(fleet, clock)
    drafted = sum(sum(member.state.totals.overall.drafted) for member in members)
    for _ in range(2):
        clock.now += 4000
        members[1].report(fleet)
        status = fleet.status()
        assert status.drafted_tokens == drafted
        assert [replica.id for replica in status.replicas] == ["b"]
    assert status.acceptance_by_position[0] == pytest.approx(0.8, abs=0.03)


def test_a_restarted_autotuner_gets_everything_back(clock):
    fleet, gone, member = Fleet(SETTINGS, clock), Member("gone", 0.02), Member("a", 0.02)
    gone.work(fleet, clock)
    member.work(fleet, clock)
    fleet.pin(3)
    member.report(fleet)

    restarted = Fleet(SETTINGS, clock)
    member.state.disconnect()
    assert member.report(restarted).choose(8) == 3
    assert restarted.status().drafted_tokens == fleet.status().drafted_tokens
    restarted.pin(None)
    assert member.report(restarted).best(8) == 0  # learned, and the replica's older pin loses


EVENTS = ["report", "request lost", "reply lost", "restart"]


@given(st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 2)), max_size=25))
def test_totals_stay_exact_through_failed_calls_and_restarts(events):
    settings = replace(SETTINGS, tuning=False)
    fleet, members = Fleet(settings), [Member(name, 0.7) for name in "abc"]

    def everyone_reports():
        for member in members:
            member.report(fleet)

    everyone_reports()
    unanswered = set()
    for event, index in events:
        member = members[index]
        if event == "report":
            member.report(fleet, member.steps(3))
            unanswered.discard(index)
        elif event == "restart" and not unanswered:  # such a report may be counted twice
            fleet = Fleet(settings)
            for each in members:
                each.state.disconnect()
            everyone_reports()
        elif event != "restart":
            member.state.add(member.steps(2))
            report = member.state.report()
            member.state.disconnect()
            if event == "reply lost":
                fleet.report(report)
                unanswered.add(index)
    everyone_reports()
    status = fleet.status()
    assert status.by_k == sum((member.state.totals for member in members), Totals()).by_k
    assert {r.id: r.accepted_tokens for r in status.replicas} == {
        name: sum(member.state.totals.overall.accepted)
        for name, member in zip("abc", members, strict=True)
    }


def test_a_failed_call_is_not_hidden_by_a_reply_that_was_under_way():
    fleet, member = Fleet(SETTINGS), Member("a", 0.8)
    member.report(fleet, member.steps(3))
    fleet.pin(3)
    reply = fleet.report(member.state.report())
    member.state.disconnect()
    member.state.receive(reply)
    restarted = Fleet(SETTINGS)
    member.report(restarted)
    assert (restarted.status().pinned, restarted.status().drafted_tokens) == (3, 3 * 8 * 2)


def test_a_replica_that_was_forgotten_comes_back_with_its_totals(clock):
    fleet, member, other = Fleet(SETTINGS, clock), Member("a", 0.8, clock=clock), Member("b", 0.8)
    member.report(fleet, member.steps(3))
    clock.now += 4000
    other.report(fleet, other.steps(1))
    member.report(fleet, member.steps(1))
    status = fleet.status()
    assert {r.id: r.drafted_tokens for r in status.replicas} == {"a": 4 * 16, "b": 16}
    assert status.drafted_tokens == 5 * 16


def test_a_report_has_only_steps_and_a_reply_does_not_grow_with_the_fleet(clock):
    def reply_bytes(count):
        fleet, members = Fleet(SETTINGS, clock), [Member(str(n), 0.8) for n in range(count)]
        for member in members:
            member.report(fleet, member.steps(5))
        clock.now += 3
        member.report(fleet, member.steps(5))
        assert member.sent.sync is None
        assert member.reply.backup.memories
        return len(pickle.dumps(member.reply))

    assert reply_bytes(200) < 1.1 * reply_bytes(2)


def test_without_its_autotuner_a_replica_shows_what_it_last_knew(clock):
    fleet, other, member = Fleet(SETTINGS, clock), Member("other", 0.8), Member("a", 0.8)
    other.work(fleet, clock)
    member.work(fleet, clock)
    fleet.pin(1)
    member.report(fleet)
    member.state.add(member.steps(10))
    alone = member.state.status_alone()
    assert (alone.autotuner, alone.pinned, alone.k) == ("unreachable", 1, 1)
    assert alone.drafted_tokens == fleet.status().drafted_tokens + 10 * 8 * 2
    assert [replica.id for replica in alone.replicas] == ["a"]
    assert alone.tuners["MI355X"].acceptance_by_position[0] == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(("pins", "k"), [([Pin(1, 1), Pin(3, 2)], 3), ([Pin(1, 1), Pin(9, 2)], 1)])
def test_a_new_release_takes_the_latest_pin_that_it_can_follow(pins, k):
    member = Member("a", 0.8)
    member.state.inherit(pins)
    assert member.state.plan_alone().choose(8) == member.report(Fleet(SETTINGS)).choose(8) == k


def test_new_settings_and_a_failure_reach_the_fleet_from_a_connected_replica(clock):
    fleet, member, other = Fleet(SETTINGS, clock), Member("a", 0.02), Member("b", 0.02)
    member.work(fleet, clock)
    member.state.configure(replace(SETTINGS, lengths=(0, 4)))
    assert member.report(fleet).best(8) == 0
    assert fleet.status().lengths == [0, 4]
    member.state.note_failure()
    member.report(fleet)
    other.report(fleet)
    assert other.state.outlook.failed_at == member.state.outlook.failed_at > 0


@pytest.mark.parametrize("k", [-1, 5])
def test_a_pin_out_of_range_is_refused(k):
    with pytest.raises(PacelineError, match="0 to 4"):
        Fleet(SETTINGS).pin(k)


def test_an_engine_that_cannot_change_k_is_held_and_says_why(clock):
    fleet = Fleet(SETTINGS, clock)
    assert Member("a", 0.02, held="K is held: reason").work(fleet, clock).choose(8) == 4
    assert fleet.status().warnings == ["K is held: reason"]
    with pytest.raises(PacelineError, match="reason"):
        fleet.pin(2)


def delivered(delivery, steps, seconds=0.1):
    return [Step(0, seconds, b"\0", b"\0", delivery=delivery)] * steps


@pytest.mark.parametrize(
    ("delivery", "why", "cure"),
    [
        ("unregistered", "no drafter is registered", "serve status"),
        ("unreachable", "cannot be reached", "network"),
        ("set aside", "set aside", "colocated"),
        ("late", "behind", "drafter.replicas"),
        ("empty", "no tokens", "max_model_len"),
    ],
)
def test_a_target_without_drafts_warns_until_it_has_some(clock, caplog, delivery, why, cure):
    fleet, member, other = Fleet(SETTINGS, clock), Member("a", 0.8), Member("b", 0.8)
    fleet.pin(3)
    for _ in range(5):
        clock.now += 3
        member.report(fleet, delivered(delivery, 35) + delivered(None, 6))
        other.report(fleet, delivered("drafted", 40))
        (warning,) = fleet.status().warnings
    assert why in warning
    assert cure in warning
    assert caplog.messages == [warning]
    assert warning in member.state.status_alone().warnings
    member.report(fleet, delivered("drafted", 1))
    assert fleet.status().warnings == []


@pytest.mark.parametrize(
    "steps",
    [
        delivered(None, 100),
        (delivered("set aside", 25) + delivered("drafted", 1)) * 4,
        delivered("late", 2, seconds=10),
        delivered("set aside", 40) + delivered(None, 40),
        (delivered("unreachable", 6) + delivered(None, 40)) * 6,
    ],
    ids=["none wanted", "hiccups", "two slow steps", "no longer wanted", "probes from K=0"],
)
def test_drafts_that_are_not_wanted_or_only_briefly_missed_raise_no_warning(clock, steps):
    fleet, member = Fleet(replace(SETTINGS, tuning=False), clock), Member("a", 0.8)
    member.report(fleet, steps)
    assert fleet.status().warnings == []


def test_a_pin_at_0_ends_the_warning_about_drafts_at_once(clock):
    fleet, member = Fleet(SETTINGS, clock), Member("a", 0.8)
    member.report(fleet, delivered("set aside", 40))
    assert fleet.status().warnings
    fleet.pin(0)
    assert fleet.status().warnings == []


@pytest.mark.parametrize(
    ("test", "held", "told"),
    [
        (SelfTest((0, 1, 2, 4)), None, None),
        (SelfTest((4,)), "K is held", None),
        (SelfTest((), "an option"), None, "The self-test was skipped: an option."),
        (SelfTest((0, 4), "no drafts"), None, "skipped at K=1, 2: no drafts."),
        (SelfTest((0, 1, 4)), None, "skipped at K=2: autotune.lengths has grown"),
    ],
)
def test_the_status_says_what_the_self_test_left_out(test, held, told):
    fleet, member = Fleet(SETTINGS), Member("a", 0.8, held=held, test=test)
    member.report(fleet)
    for status in (fleet.status(), member.state.status_alone()):
        (replica,) = status.replicas
        assert (replica.self_tested, replica.self_test_skipped) == ([*test.lengths], test.skipped)
        warnings = [warning for warning in status.warnings if "self-test" in warning]
        assert [told in warning for warning in warnings] == [True] * bool(told)


@pytest.mark.filterwarnings("error")
def test_the_status_of_a_release_without_the_self_tests_fields_is_still_shown():
    fleet = Fleet(SETTINGS)
    Member("a", 0.8, test=SelfTest((0,), "why")).report(fleet)
    status = fleet.status()
    assert b"SelfTest" not in pickle.dumps(status)  # that release has no such class
    for name in ("self_tested", "self_test_skipped"):
        del vars(status.replicas[0])[name]
    assert across_releases([pickle.loads(pickle.dumps(status))]).model_dump()["replicas"][0]["id"]


@pytest.mark.parametrize("method", ["observe", "plan", "remember", "explain"])
def test_a_tuner_that_raises_is_told_once_and_stops_nothing(clock, caplog, monkeypatch, method):
    fleet, member, numbers = Fleet(SETTINGS, clock), Member("a", 0.8), count()
    member.work(fleet, clock)
    with monkeypatch.context() as patch:
        patch.setattr(Tuner, method, lambda *_: [].index(next(numbers)))
        assert member.work(fleet, clock).best(8) > 0
        fleet.pin(1)
        fleet.register(Endpoint("d", "host", 1, "secret"), DrafterStatus(id="d", node="node"))
        assert member.report(fleet).choose(8) == 1
        assert member.reply.drafters
        assert member.state.outlook.failing
        status = fleet.status()
    assert status.autotuner == "failing"
    assert status.drafted_tokens == sum(member.state.totals.overall.drafted)
    assert "failed with ValueError" in status.warnings[0]
    assert [record.exc_info[0] for record in caplog.records] == [ValueError]
    member.work(fleet, clock, reports=70)
    assert (fleet.status().autotuner, fleet.status().warnings) == ("tuning", [])


def test_memories_that_cannot_be_recalled_cost_only_a_cold_start(clock, monkeypatch):
    member = Member("a", 0.8)
    member.work(Fleet(SETTINGS, clock), clock)
    monkeypatch.setattr(Tuner, "recall", lambda *_: 1 / 0)
    member.state.disconnect("ZeroDivisionError: why")
    alone = member.state.status_alone()
    assert alone.autotuner == "failing"
    assert "failed with ZeroDivisionError: why" in alone.warnings[-1]
    restarted = Fleet(SETTINGS, clock)
    assert member.work(restarted, clock).best(8) > 0
    assert "ZeroDivisionError" in restarted.status().warnings[0]


def test_without_tuning_k_is_the_largest_until_pinned(clock):
    fleet, member = Fleet(replace(SETTINGS, tuning=False), clock), Member("a", 0.02)
    assert member.work(fleet, clock).choose(8) == fleet.status().k == 4
    fleet.pin(0)
    assert member.report(fleet).choose(8) == fleet.status().k == 0


def test_a_restart_begins_warm(tmp_path, clock):
    settings = replace(SETTINGS, state_path=str(tmp_path / "new" / "state.json"))
    Member("a", 0.02).work(Fleet(settings, clock), clock)
    assert Member("b", 0.02).report(Fleet(settings, clock)).best(8) == 0


@pytest.mark.parametrize(
    "resave", [bytes, lambda raw: b"\xef\xbb\xbf" + raw.replace(b"\n", b"\r\n")]
)
def test_version_1_state_opens(tmp_path, resave):
    path = tmp_path / "state.json"
    path.write_bytes(resave(SAMPLE.read_bytes()))
    fleet = Fleet(replace(SETTINGS, state_path=str(path)))
    assert Member("a", 0.02).report(fleet).best(8) == 0
    explanation = fleet.status().tuners["MI355X"]
    assert explanation.acceptance_by_position[0] < 0.1
    assert fleet.status().warnings == []


def test_version_2_state_opens_with_contexts_prompts_and_catch_up(tmp_path):
    path = shutil.copy(SAMPLE.with_name("tuner-state-v2.json"), tmp_path)
    saved = StateFile(path, SETTINGS.identity).load()["MI355X"]
    fleet = Fleet(replace(SETTINGS, state_path=path))
    kept = fleet.report(Report(Replica("a", "node", "MI355X"), [])).backup
    memory = kept.memories["MI355X"]
    assert fleet.status().warnings == []
    assert {cost.context_tokens for cost in memory.costs} == {8 * 1000, 8 * 50_000}
    for cost, before in zip(memory.costs, saved.costs, strict=True):
        assert cost.seconds == pytest.approx(before.seconds, rel=0.08)
    assert memory.prompts[0].token_seconds == pytest.approx(1e-4, rel=0.1)
    assert memory.catch_up_token_seconds == pytest.approx(saved.catch_up_token_seconds, rel=0.1)
    fleet.report(Report(Replica("a", "node", "MI355X"), [World().step(0, 8)]))
    fleet.save()
    assert '"version": 2' in Path(path).read_text()
    assert StateFile(path, SETTINGS.identity).load()["MI355X"].prompts


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: "",
        lambda text: "shopping: [milk]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"version": 1', '"version": 3'),
        lambda text: text.replace('"target": "a"', '"target": "b"'),
        lambda text: text.replace('"seconds": ', '"seconds": -'),
    ],
)
def test_a_damaged_or_foreign_file_is_set_aside(tmp_path, clock, damage):
    path, text = tmp_path / "state.json", damage(SAMPLE.read_text())
    path.write_text(text)
    shutil.copy(SAMPLE, tmp_path / "state.json.aside-1")
    fleet = Fleet(replace(SETTINGS, state_path=str(path)), clock)
    assert "aside-2" in fleet.status().warnings[0]
    assert Member("a", 0.9).work(fleet, clock).best(8) > 0
    assert (tmp_path / "state.json.aside-2").read_text() == text
    assert "paceline-tuner-state" in path.read_text()


def test_an_unusable_state_path_costs_only_a_warning(tmp_path, clock):
    fleet = Fleet(replace(SETTINGS, state_path=str(tmp_path)), clock)
    assert Member("a", 0.9).work(fleet, clock).best(8) > 0
    assert "autotune.state_path" in fleet.status().warnings[0]
