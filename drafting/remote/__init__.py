"""Separate drafters: the protocol, the target's side of it and the drafter's."""
