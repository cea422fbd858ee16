"""Lets a colocated drafter rest at K=0, and catch up when K rises.

vLLM runs its drafter over every token, whatever K is, to keep the drafter's KV cache whole. Here a
step at K=0 only notes which slots of that cache it left unwritten. The notes belong to slots and
not to requests, so they stay true when blocks are shared, cached, or freed and used again.
"""
