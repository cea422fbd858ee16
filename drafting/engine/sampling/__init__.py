"""Verification as sampling: the ordinary sampler runs at every position, with the noise that it
would use there without drafts, and drafts are kept while they equal its samples.

So a seed gives one text at any K. A greedy draft is kept with the target's probability for it, just
as under rejection sampling.
"""
