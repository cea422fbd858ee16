"""Which replica takes which GPUs."""

from cluster.placement.options import actor_options, placement_options, require_room
from drafting.environment import PACKING

__all__ = ["PACKING", "actor_options", "placement_options", "require_room"]
