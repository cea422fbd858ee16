"""How a separate drafter fares."""

from pydantic import BaseModel


class DrafterLoad(BaseModel):
    load: float = 0.0
    """The share of the last half second that its engine was at work."""
    targets: int = 0
    sequences: int = 0
    rounds: int = 0
    hits: int = 0
    """Rounds whose outcome it had foreseen."""
    hit_rate: float = 0.0
    wait_ms: float = 0.0
    """How long a target has lately waited for it, in a step."""
