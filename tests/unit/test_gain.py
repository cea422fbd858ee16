"""The measured gain. With `-rP`, these tests print the figures of `docs/autotuner.md`."""

import pickle
import pickletools
import random
from dataclasses import replace
from statistics import median
from types import SimpleNamespace

import pytest
from rich.console import Console

from drafting import Step
from drafting.fleet import Fleet, Replica, Report, Settings
from drafting.fleet.gain.comparisons import PLAIN, Sample
from drafting.fleet.gain.estimate import Gain
from drafting.fleet.gain.gains import Gains
from drafting.fleet.gain.meter import Meter
from drafting.fleet.messages import Outlook
from drafting.fleet.replica_state import ReplicaState
from drafting.fleet.status import Status, across_releases
from drafting.plan import Plan
from drafting.step import Mix
from serve.cli.top import draw
from serve.http.traffic import Traffic
from serve.telemetry.metrics import ReplicaMetrics
from tests.unit.simulation import Machine, NoisyEngine, compute_bound, self_drafting

TUNED = Settings("draft_model", "colocated", 4, (0, 1, 2, 3, 4), tuning=True)
FIXED = replace(TUNED, max_k=3, tuning=False)
REPLICA = Replica("a", "node", "cpu")
QUIET = {"jitter": 0.03, "spells": 0.02, "stalls": 0, "drift": 0.05}
SELF = {"chance": 1, "seconds": self_drafting}


def quiet_engine(seed=0, **engine):
    return NoisyEngine(Machine(seed, **QUIET), seed=seed, **engine)


def slower(times, seconds=compute_bound):
    return lambda k, batch: times * seconds(k, batch)


class Deployment:
    """A real fleet, whose replicas have simulated engines."""

    def __init__(self, settings=TUNED):
        self.now, self.settings = 0.0, settings
        self.fleet = Fleet(settings, lambda: self.now)
        self._plans = {}

    def report(self, steps=(), replica=REPLICA):
        self.reply = self.fleet.report(Report(replica, list(steps)))
        plan = Plan.from_wire(self.reply.plan.to_wire())
        plan.resume(self._plans.get(replica, plan))
        self._plans[replica] = plan

    def serve(self, engine, steps, replica=REPLICA, batch=1, a_report=8):
        for _ in range(steps // a_report):
            if replica not in self._plans:
                self.report(replica=replica)
            plan = self._plans[replica]
            made = [engine.step(plan.choose(batch), batch) for _ in range(a_report)]
            self.now += sum(step.seconds for step in made)
            self.report(made, replica)

    def alternate(self, engine, pins, steps=40, **options):
        for k in pins:
            self.fleet.pin(k)
            self.serve(engine, steps, **options)

    def gain(self, hardware="cpu"):
        gain = self.fleet.status().gains[hardware]
        return gain["unmeasured"] or Gain(gain["value"], gain["low"], gain["high"])


def measured_under_pins(settings=FIXED):
    deployment, engine = Deployment(settings), quiet_engine(seconds=slower(20))
    deployment.alternate(engine, [0, 3] * 4, steps=56)
    return deployment, engine


def covers(gain, truth):
    return isinstance(gain, Gain) and gain.low <= truth <= gain.high


def test_a_prediction_finds_a_gain_in_drafting_for_oneself_and_the_measurement_does_not():
    predicted, measured = [], []
    for seed in range(6):
        deployment = Deployment(replace(TUNED, max_k=7, lengths=tuple(range(8))))
        engine = NoisyEngine(Machine(seed), 1, slower(20, self_drafting), seed=seed)
        for _ in range(40):
            deployment.serve(engine, 4, a_report=4)
            predicted.append(deployment.fleet.status().tuners["cpu"].gain or 0)
            measured += [gain] if isinstance(gain := deployment.gain(), Gain) else []
    assert max(predicted) > 2
    assert len(measured) > 40
    assert max(gain.low for gain in measured) <= 1
    assert max(gain.value for gain in measured) < 1.25


def probed(seed, probes, machine, engine):
    """The gain and the truth, after so many probes of K=0 amid K=3, at changing batch sizes."""
    rng, now = random.Random(seed), [0.0]
    gains = Gains(lambda: now[0])
    engine = NoisyEngine(Machine(seed, **machine), seed=seed, **engine)
    gap = max(32, 384 // probes)
    starts = {n * gap + rng.randrange(2, gap - 4) for n in range(probes)}
    for first in range(0, probes * gap, 32):
        batch = rng.choice([2, 3])
        ks = (0 if {n, n - 1} & starts else 3 for n in range(first, first + 32))
        gains.add(REPLICA, [engine.step(k, batch) for k in ks], TUNED, None)
        now[0] += 5
    return gains.read(REPLICA, TUNED, None), engine.gain(384)


@pytest.mark.parametrize(
    ("probes", "machine", "engine", "least_shown"),
    [
        pytest.param(2, QUIET, {}, 0.95, id="quiet, 2 probes"),
        pytest.param(4, {}, SELF, 0.6, id="its own drafter, 4 probes"),
        pytest.param(24, {}, SELF, 0.95, id="its own drafter, 24 probes"),
        pytest.param(24, {}, {"copies": 0.05}, 0.9, id="with lookups, 24 probes"),
    ],
)
def test_the_interval_covers_the_truth(probes, machine, engine, least_shown):
    seeds = range(100)
    outcomes = [probed(seed, probes, machine, engine) for seed in seeds]
    shown = [(gain, truth) for gain, truth in outcomes if isinstance(gain, Gain)]
    covered = sum(covers(*outcome) for outcome in shown)
    margin = median(gain.high / gain.value - 1 for gain, _ in shown)
    print(f"{len(shown)} shown, {covered} covered, median margin {margin:.0%}")
    assert len(shown) >= least_shown * len(seeds)
    assert covered >= 0.92 * len(shown)
    # Nor is it far too wide: a third of it would often miss.
    narrow = sum(
        (g.low / g.value) ** (1 / 3) <= truth / g.value <= (g.high / g.value) ** (1 / 3)
        for g, truth in shown
    )
    assert narrow <= 0.85 * len(shown)
    assert median(gain.value / truth for gain, truth in shown) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(("times", "a_report", "most_seconds"), [(1, 25, 20), (40, 4, 600)])
def test_it_appears_in_tuned_service_where_k_0_is_far_worse(times, a_report, most_seconds):
    deployment, engine, steps = Deployment(), quiet_engine(seconds=slower(times)), 0
    deployment.report()
    while not deployment.reply.outlook.gain and deployment.now < most_seconds:
        deployment.serve(engine, a_report, a_report=a_report)
        steps += a_report
    print(f"After {steps} steps and {deployment.now:.0f} s")
    assert covers(deployment.gain(), engine.gain(steps))
    assert deployment.gain().low > 2


@pytest.mark.parametrize(("copies", "low", "high"), [(0, 0.9, 1.05), (0.1, 1.5, 4)])
def test_a_tuner_that_sits_at_0_gains_what_lookups_give(copies, low, high):
    now, engine = [0.0], quiet_engine(copies=copies)
    gains = Gains(lambda: now[0])
    for _ in range(12):
        gains.add(REPLICA, [engine.step(0, 1) for _ in range(200)], TUNED, None)
        now[0] += 5
    gain = gains.read(REPLICA, TUNED, None)
    assert low < gain.low <= gain.high < high
    assert gain.value == pytest.approx(engine.gain(2400), rel=0.05)


def test_only_a_step_that_did_nothing_else_is_the_price_of_k_0():
    def is_plain(step, has_drafter=True):
        return bool((sample := Sample.of(step, has_drafter)) and sample.work == PLAIN)

    plain = Step(0, 0.01, [0], [0], mix=Mix(b"\0", 0, 0))
    assert is_plain(plain)
    assert is_plain(replace(plain, mix=None))
    spoilers = {
        "prefill_tokens": 9,
        "late_prefill_tokens": 9,
        "mixed": True,
        "canned": True,
        "disturbed": True,
        "seconds": float("nan"),
        "mix": Mix(b"\1", 5, 0),
        "k": 3,
    }
    assert [name for name, v in spoilers.items() if is_plain(replace(plain, **{name: v}))] == []
    assert is_plain(replace(plain, k=31), has_drafter=False)


@pytest.mark.parametrize(
    ("plain", "pause"),
    [({"accepted": [0] * 2}, 0), ({"accepted": [0] * 3, "context_tokens": 10**5}, 0), ({}, 40)],
    ids=["another batch size", "another context", "another time"],
)
def test_unlike_steps_are_not_compared(plain, pause):
    def reading(plain, pause):
        meter, now = Meter(), 0
        for _ in range(5):
            for step in (replace(Step(0, 0.01, [0] * 3), **plain), *[Step(3, 0.01, [1] * 3)] * 2):
                samples = [Sample.of(step, True)] * 15
                meter.time("a", samples, now := now + 2 + pause)
                meter.count(samples * 2, None, now)
        return meter.read(None, now)

    assert reading({}, 0).value == pytest.approx(5 / 3, rel=0.05)
    assert reading(plain, pause) == "comparisons"


def test_waits_for_a_separate_drafter_count_against_the_gain():
    meter, plain = Meter(), Step(0, 0.01, [0])
    drafted = [Step(3, 0.01 + wait, [1], waited=wait) for wait in (0.31, *[0] * 30)]
    for now in range(0, 60, 5):
        meter.time("a", [Sample.of(step, True) for step in (plain, *drafted)], now)
        meter.count([Sample.of(step, True) for step in drafted], None, now)
    assert meter.read(None, 60).value == pytest.approx(1)


def test_each_pin_has_its_own_gain_and_0_has_none():
    deployment, engine, truths = Deployment(FIXED), quiet_engine(seconds=slower(20)), {}
    for k in [0, 1, 0, 3] * 5:
        deployment.alternate(engine, [k], steps=56)
        truths[k] = engine.gain(40)
    assert truths[3] > 1.4 * truths[1]
    for k in (1, 3):
        deployment.fleet.pin(k)
        assert deployment.gain().value == pytest.approx(truths[k], rel=0.1)
    deployment.fleet.pin(0)
    assert "fixed at 0" in deployment.gain()


@pytest.mark.parametrize("settings", [FIXED, replace(TUNED, lengths=(2, 4))])
def test_there_is_none_where_0_is_never_run(settings):
    deployment = Deployment(settings)
    deployment.serve(quiet_engine(seconds=slower(20)), 320, a_report=16)
    assert "K=0 is not being tried; pinning K=0" in deployment.gain()
    assert deployment.reply.outlook.gain is None


def test_it_goes_when_traffic_stops_and_when_k_0_was_run_long_ago():
    deployment, engine = measured_under_pins()
    deployment.now += 600
    deployment.report()
    assert "recent steps" in deployment.gain()
    deployment.serve(engine, 200)
    assert deployment.gain().value == pytest.approx(engine.gain(200), rel=0.1)
    deployment.serve(engine, 1200)
    assert "K=0 is not being tried" in deployment.gain()


def test_a_warm_start_is_no_measurement(tmp_path):
    settings = replace(TUNED, state_path=str(tmp_path / "state"))
    deployment, engine = measured_under_pins(settings)
    assert isinstance(deployment.gain(), Gain)
    deployment.fleet.save()
    restarted = Deployment(settings)
    restarted.alternate(engine, [3], steps=200)
    assert restarted.fleet.status().tuners["cpu"].gain > 2
    assert "too few steps without drafts" in restarted.gain()


def test_replicas_pool_their_evidence_by_hardware_and_each_is_compared_with_itself():
    deployment = Deployment(FIXED)
    engines = {
        Replica("fast", "node", "cpu"): quiet_engine(1, seconds=slower(5)),
        Replica("slow", "node", "cpu"): quiet_engine(2, seconds=slower(20)),
        Replica("other", "node", "MI355X"): quiet_engine(3, chance=0.3, seconds=slower(5)),
    }
    for k in [0, 3] * 4:
        deployment.fleet.pin(k)
        for replica, engine in [*engines.items()] * 7:
            deployment.serve(engine, 8, replica)
    for replica, engine in engines.items():
        assert deployment.gain(replica.hardware).value == pytest.approx(engine.gain(40), rel=0.1)
    assert deployment.gain("MI355X").high < deployment.gain("cpu").low
    assert "Gain over no speculation on MI355X: 1." in top(deployment.fleet.status())


def test_its_failure_costs_nothing_else_and_it_changes_no_plan(monkeypatch, caplog):
    def served():
        deployment = Deployment()
        deployment.serve(quiet_engine(seconds=slower(20)), 160)
        return deployment

    sound = served()
    for method in ("time", "read"):
        monkeypatch.setattr(Meter, method, lambda *_: 1 / 0)
    broken = served()
    status = broken.fleet.status()
    assert "ZeroDivisionError" in broken.gain()
    assert broken.reply.plan == sound.reply.plan
    assert (status.autotuner, status.warnings, broken.reply.outlook) == ("tuning", [], Outlook())
    assert len([record for record in caplog.records if record.exc_info]) == 1


def top(status):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(draw(Status.model_validate_json(status.model_dump_json())))
    return capture.get()


def metrics(state):
    loop = SimpleNamespace(state=state, unanswered_seconds=0)
    families = ReplicaMetrics(loop, Traffic(1, 1), lambda: None).collect()
    return {f.name: f.samples[0].value for f in families if "gain" in f.name}


def test_top_and_the_metrics_show_it_only_while_it_is_measured():
    idle, state = Deployment(), ReplicaState(REPLICA, FIXED)
    idle.report()
    state.receive(idle.reply)
    assert "Gain over no speculation: not measured (it takes about" in top(idle.fleet.status())
    assert metrics(state) == {}

    deployment, _ = measured_under_pins()
    state.receive(deployment.reply)
    value, low, high = deployment.gain()
    line = f"Gain over no speculation: {value:.2f}x ({low:.2f} to {high:.2f})"
    assert line in top(deployment.fleet.status())
    name = "paceline_estimated_gain"
    assert metrics(state) == {name: value, f"{name}_low": low, f"{name}_high": high}
    state.disconnect()
    assert metrics(state) == {}


@pytest.mark.filterwarnings("error")
def test_messages_pass_between_releases_with_and_without_it():
    deployment, _ = measured_under_pins()
    status = deployment.fleet.status()
    sent = pickle.dumps((status, deployment.reply))
    words = {str(word) for _, word, _ in pickletools.genops(sent)}
    assert not [word for word in words if "fleet.gain" in word or word.startswith("Gain")]

    del vars(status)["gains"]
    assert across_releases([pickle.loads(pickle.dumps(status))]).gains == {}
    state, predicted = ReplicaState(REPLICA, FIXED), Outlook(gain=3.37)
    del vars(predicted)["gain_interval"]
    state.receive(replace(deployment.reply, outlook=pickle.loads(pickle.dumps(predicted))))
    assert metrics(state) == {}
