"""A separate drafter's process, from inside and from outside."""
