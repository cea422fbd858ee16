"""Which replica takes which GPUs."""

from cluster.placement.options import PACKING, actor_options, placement_options, require_room

__all__ = ["PACKING", "actor_options", "placement_options", "require_room"]
