"""What a fleet does while a rollout measures it: which canned prompts, and why drafts may lack."""

from typing import cast

from drafting.fleet.deliveries import ADVICE
from drafting.fleet.messages import Exercise, Settings
from drafting.fleet.windows import Ledger
from drafting.step import Delivery

_USUAL_K = 4


def exercise_for(settings: Settings, fixed_k: int | None, insisted: bool) -> Exercise:
    """They draft even if users do not, for acceptance. They also run at what users may get in its
    place, for latency."""
    offered = [k for k in settings.lengths if k] or [settings.max_k]
    drafting = fixed_k or min(offered, key=lambda k: abs(k - _USUAL_K))
    rests = drafting and (fixed_k == 0 or (fixed_k is None and 0 in settings.lengths))
    lengths = (drafting, 0) if rests else (drafting,)
    return Exercise(lengths, at_start=insisted, amid_traffic=insisted and fixed_k != 0)


def why_drafts_lack(ledger: Ledger, start: float, replicas: int, pinned: int | None) -> str | None:
    """The likeliest cause and its cure, in case they do."""
    if not replicas:
        return "no replica reports to its Autotuner. See the replicas' logs."
    deliveries = ledger.deliveries(start)
    drafted, borrowed = deliveries.pop("drafted", 0), deliveries.pop("borrowed", 0)
    if deliveries.total() > drafted:
        return ADVICE[cast(Delivery, deliveries.most_common(1)[0][0])]
    if borrowed > drafted:
        return "its drafts came from another release's drafters. See its own drafters' logs."
    if pinned == 0:
        return (
            "K is pinned at 0, and no replica was free of users' requests for long enough to draft "
            'for canned prompts. Send {"pinned": null} to PUT /speculation first.'
        )
    return None
