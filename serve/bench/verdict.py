"""A benchmark's answer, in one sentence."""

from serve.bench.intervals import Estimate, estimate
from serve.bench.results import Arm, Results, level_name
from serve.bench.summary import ratio


def verdict(results: Results) -> str:
    ours, *peers = results.arms
    without = next((arm for arm in results.arms if arm.k == 0), None)
    if not peers:
        sentence = _alone(results)
    elif results.kind != "rivals" and without:
        fixed = [arm for arm in results.arms if arm.k]
        sentence = _gain(results, _ranked(results, fixed)[0] if ours.k else ours, without)
        if results.kind == "pins" and fixed and not ours.k:
            sentence += _better_pin(ours, _ranked(results, fixed)[0], without)
    elif without and [arm.k == 0 for arm in results.arms] in ([True, False], [False, True]):
        sentence = _gain(results, peers[0] if without is ours else ours, without)
    else:
        sentence = _winner(results, without)
    return sentence + "".join(f"; {doubt}" for doubt in _doubts(results)) + "."


def _ranked(results: Results, arms: list[Arm]) -> list[Arm]:
    """The fastest first. Only the subject is sure to have shared turns with each."""
    return sorted(arms, key=lambda arm: getattr(ratio(results.arms[0], arm), "value", 1))


def _side(found: Estimate | None) -> int:
    """1 if it is surely above 1, and -1 if surely below."""
    low, high = found.interval if found and found.interval else (1, 1)
    return (low > 1) - (high < 1)


def _as_fast(found: Estimate, name: str) -> str:
    doubt = "no interval from one repeat"
    if found.interval:
        doubt = "95% interval {:.2f} to {:.2f}, {} pairs".format(*found.interval, found.count)
    return f"{found.value:.2f}x as fast as {name} ({doubt})"


def _gain(results: Results, arm: Arm, without: Arm) -> str:
    if not (found := ratio(arm, without)):
        return f"{arm.name} and {without.name} have shared no turn yet"
    # A config against plain vLLM differs in more than speculation.
    what = results.arms[0].name if results.kind == "vllm" else "Speculation"
    opening = {1: f"{what} pays", -1: f"{what} does not pay", 0: "Too close to call"}[_side(found)]
    name = "it" if arm.name == what and _side(found) else arm.name
    other = "vLLM with no speculation" if results.kind == "vllm" else "no speculation"
    sentence = f"{opening} on this traffic: {name} is {_as_fast(found, other)}"
    for level in results.levels:
        side = _side(here := ratio(arm, without, level))
        if here and side and side != _side(found):
            word = "wins" if side > 0 else "loses"
            sentence += f", but {word} at {level_name(level)} ({here.value:.2f}x)"
    return sentence


def _better_pin(auto: Arm, best: Arm, without: Arm) -> str:
    gain = ratio(best, without)
    is_better = _side(gain) > 0 and _side(ratio(best, auto)) > 0
    return (
        f", while {best.name} is {_as_fast(gain, 'no speculation')}" if gain and is_better else ""
    )


def _winner(results: Results, without: Arm | None) -> str:
    best, *others = _ranked(results, results.arms)
    shared = [(arm, found) for arm in others if (found := ratio(best, arm))]
    second, found = shared[0]
    opening = f"{best.name} wins on this traffic: it"
    if _side(found) < 1:
        opening = f"Too close to call on this traffic: {best.name}"
    sentence = f"{opening} is {_as_fast(found, second.name)}"
    gains = [gain for arm, gain in shared[1:] if arm is without and best.k != 0]
    return sentence + "".join(f", and {_as_fast(gain, 'no speculation')}" for gain in gains)


def _alone(results: Results) -> str:
    (arm,) = results.arms
    level = results.levels[-1]
    speed = estimate((phase.workload, phase.speed) for phase in arm.at(level))
    unit = " tok/s" if isinstance(level, int) else " tok/s a request"
    return (
        f"No gain was measured, since there is one arm: {arm.name} gives "
        f"{speed.text('{:,.1f}', unit, 'turn')} at {level_name(level)}; on a Paceline "
        "deployment, --k 0,auto compares it with no speculation"
    )


def _doubts(results: Results) -> list[str]:
    """What makes the figure less than it seems."""
    phases = [phase for arm in results.arms for phase in arm.phases]
    refused = sum(refusals.count for phase in phases for refusals in phase.refused)
    sent = refused + sum(phase.requests for phase in phases)
    doubts = {
        f"{refused:,} of {sent:,} requests were refused, and are not counted": refused,
        "the text was made up, so real acceptance will differ": results.made_up_text,
        "the run ended early": not results.finished,
    }
    return [doubt for doubt, holds in doubts.items() if holds]
