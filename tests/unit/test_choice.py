"""How much is drafted at which prices, how those are learned, and how the drafter is judged."""

import numpy as np
import pytest

from drafting import Plan, Step, Tuner
from drafting.counts import Tokens, Totals
from drafting.fleet.messages import Pin, Replica, Settings
from drafting.fleet.tuners import Tuners
from drafting.fleet.windows import Ledger
from drafting.prices import Prices
from drafting.sources import CONTEXT, DRAFTER, HISTORY
from drafting.sources.choice import lengths_that_pay, width_that_pays
from drafting.sources.chooser import Chooser
from drafting.step import Mix, Score
from tests.unit.test_lookup import TEXT, new_lookup

SURVIVAL = np.array([[0.95] * 8, [0.5] * 8, [0.0] * 8]).cumprod(axis=1)


@pytest.mark.parametrize(
    ("token", "lengths", "width"), [(0.001, [8, 6, 0], 7), (0.1, [8, 1, 0], 3), (50, [0, 0, 0], 0)]
)
def test_dearer_tokens_shorten_the_least_likely_drafts_first(token, lengths, width):
    prices = Prices.flat(token)
    assert lengths_that_pay(SURVIVAL, prices, 0, room=99).tolist() == lengths
    assert width_that_pays(SURVIVAL, prices, 0, [0, 1, 3, 7]) == width


def test_drafts_fit_the_room_that_is_left():
    assert lengths_that_pay(SURVIVAL, Prices.flat(0.001), 0, room=5).tolist() == [5, 0, 0]


def priced(k=4):
    return Plan(Plan.fixed(k).bands, prices=Prices.flat(0.02, 0.1), largest_k=7)


def begin(prompt, plan, made=(1,), k=4, **wishes):
    chooser = Chooser(new_lookup(), 31, has_drafter=True)
    chooser.lookup.add("a", prompt, **wishes)
    chooser.lookup.index()
    slots = chooser.lookup.batch(["a"])
    chooser.lookup.advance(slots, [made])
    return chooser, chooser.begin(slots, k, plan, may_rest=True, stops=True)


@pytest.mark.parametrize(("confidence", "passes"), [(0.99, 7), (0.15, 1)])
def test_a_drafter_goes_beyond_k_while_it_is_sure_and_stops_when_it_is_not(confidence, passes):
    chooser, begun = begin([5], priced())
    stop = chooser.stop(begun)
    stops = [stop.after(np.array([9]), np.array([confidence])) for _ in range(begun.passes)]
    assert stops.index(True) + 1 == passes


@pytest.mark.parametrize(
    ("plan", "k", "wishes", "copied", "passes"),
    [
        (priced(), 4, {}, 31, 0),
        (priced(0), 0, {}, 31, 0),
        (Plan.fixed(3), 3, {}, 3, 3),
        (Plan.fixed(0), 0, {}, 0, 0),
        (priced(), 4, {"max_k": 0}, 0, 0),
        (priced(), 4, {"last": 146}, 5, 7),
    ],
    ids=["served", "drafter off", "pinned", "pinned at 0", "max_k 0", "near its end"],
)
def test_what_caps_a_copy_and_when_the_drafter_rests(plan, k, wishes, copied, passes):
    _, begun = begin(TEXT, plan, TEXT[:40], k, **wishes)
    assert ((begun.drafts.tokens >= 0).sum(), begun.passes) == (copied, passes)


@pytest.mark.parametrize(
    ("drafted", "source", "length"), [([102, 103], CONTEXT, 31), ([7, 8], DRAFTER, 2)]
)
def test_a_copy_carries_on_a_sure_drafter_that_agrees_and_yields_to_one_that_does_not(
    drafted, source, length
):
    chooser, begun = begin(TEXT, priced(), TEXT[:2])
    chooser.offer(begun, np.array([drafted]), np.full((1, 2), 0.99))
    assert (begun.drafts.sources[0], (begun.drafts.tokens >= 0).sum()) == (source, length)


def serve(right_in_copies, right_elsewhere, requests=12):
    """Answers that are mostly copies of their prompts, with a tuner. Returns it and the steps."""
    rng, tuner, steps = np.random.default_rng(0), Tuner([0, 4], priced=True), []
    chooser, plan = Chooser(new_lookup(context=2000), 31, has_drafter=True), priced()
    for _ in range(requests):
        prompt = rng.integers(10**5, size=600).tolist()
        answer = [*prompt, *rng.integers(10**5, 10**6, size=30).tolist()]
        chooser.lookup.add("a", prompt)
        chooser.lookup.index()
        slots, done = chooser.lookup.batch(["a"]), 0
        while done < len(answer) - 4:
            begun = chooser.begin(slots, 4, plan, may_rest=True)
            share = right_in_copies if done < len(prompt) else right_elsewhere
            own = np.where(rng.random(4) < share, answer[done : done + 4], 0)[: begun.passes]
            chooser.offer(begun, own[None], np.full((1, len(own)), np.nan))
            length = int(chooser.lengths(begun, begun.passes, 99)[0])
            pairs = zip(begun.drafts.tokens[0, :length], answer[done:-1], strict=False)
            accepted = [*(a == b for a, b in pairs), False].index(False)
            made, asked = answer[done : done + accepted + 1], np.array([begun.passes > 0])
            score, done = chooser.score(slots, [made], 4, asked), done + len(made)
            mix = Mix(begun.drafts.sources.tobytes(), length, begun.passes, None, score)
            steps.append(Step(4, 1.0, bytes([accepted]), bytes([length]), mix=mix))
            tuner.observe(steps[-1:])
    return tuner, steps


@pytest.mark.parametrize(("in_copies", "collapsed"), [(1.0, False), (0.0, True)])
def test_a_drafter_is_judged_by_the_rounds_that_lookups_took_too(in_copies, collapsed):
    tuner, steps = serve(in_copies, right_elsewhere=0.03)
    assert tuner.explain().collapsed == collapsed
    ledger = Ledger()
    ledger.add(0, steps)
    evidence = ledger.since(0)
    alone = in_copies * 120 / (120 + 26)  # its rounds in a copy of 600 tokens, and after it
    assert evidence.accepted / evidence.drafted == pytest.approx(alone, abs=0.1)
    assert sum(step.mix.passes == 0 for step in steps) > len(steps) / 4


def test_a_release_is_not_faster_for_its_history():
    def step(source, accepted):
        return Step(4, 0.01, bytes([accepted]), bytes([31]), mix=Mix(bytes([source]), 31, 0))

    ledger = Ledger()
    for _ in range(5):
        ledger.add(0, [step(CONTEXT, 1), step(HISTORY, 31)])
    assert ledger.since(0).ms_per_token == {0: 5.0}


@pytest.mark.parametrize("timed_apart", [True, False])
def test_prices_are_learned_by_tokens_and_by_passes(timed_apart):
    def verifying(tokens):
        return 0.3 + 0.005 * tokens + 0.2 * (tokens > 11)

    rng, tuner = np.random.default_rng(0), Tuner(range(8), priced=True)
    for drafts, passes in zip(rng.integers(0, 20, 800), rng.integers(0, 8, 800), strict=True):
        target, drafter = np.array([verifying(drafts + 1), 0.04 * passes]) * rng.lognormal(0, 0.05)
        mix = Mix(b"\0", int(drafts), int(passes), drafter if timed_apart else None, Score())
        tuner.observe([Step(4, target + drafter, b"\0", bytes([drafts]), mix=mix)])
    prices, drafts = Plan.from_wire(tuner.plan().to_wire()).prices, np.array([0, 4, 10, 11, 19])
    assert prices.verifying(0, 1, drafts) == pytest.approx(verifying(drafts + 1), rel=0.1)
    assert prices.passes[0] == pytest.approx(0.04, rel=0.15)
    (at_4,) = (p.step_ms for p in tuner.explain().predictions if p.k == 4)
    assert at_4 == pytest.approx(1000 * (verifying(5) + 4 * 0.04), rel=0.1)


@pytest.mark.parametrize(
    ("settings", "pin", "free"),
    [
        ({}, None, True),
        ({}, 3, False),
        ({"tuning": False}, None, False),
        ({"lengths": (3,)}, None, False),
    ],
)
def test_only_a_tuned_k_leaves_lengths_free(settings, pin, free):
    tuned = {"method": "eagle3", "max_k": 3, "lengths": (0, 3), "tuning": True}
    plan = Tuners(Settings(**tuned | settings), {}).plan(Replica("a", "node", "cpu"), Pin(pin))
    assert (plan.prices is not None) == free


def test_totals_by_source_add_up_to_the_whole():
    mix = Mix(bytes([DRAFTER, HISTORY, CONTEXT]), 40, 2)
    totals = Totals.of([Step(2, 1, b"\1\x1e\0", b"\2\x1f\3", mix=mix), Step(2, 1, [2])])
    expected = {"drafter": (4, 3), "context": (3, 0), "history": (31, 30), "prediction": (0, 0)}
    assert totals.by_source == {name: Tokens(*counts) for name, counts in expected.items()}
    assert sum(totals.overall.drafted) == 38
    assert totals + totals - totals == totals
