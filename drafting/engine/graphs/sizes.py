"""Ladders of graph sizes. A batch is padded to the next size."""

import math

PLAIN_TOKENS = 512
"""vLLM's own graphs stop at steps of this size, and so do ours for prompts and for copies."""
COPY_WIDTHS = (7, 15)
"""With the longest copy, the lengths beyond K to which a GPU pads drafts."""

_FREE_TOKENS = 8
"""Fewer tokens than this are not worth a size of their own."""
_HALF_DENSE_TOKENS = 48
_CLOSE_BATCH = 32
"""From here on, sizes are never much more than a quarter apart."""


def plain_sizes(most: int) -> list[int]:
    """vLLM's default, in tokens."""
    sizes = 1, 2, 4, *range(8, 256, 8), *range(256, most + 1, 16)
    return [size for size in sizes if size <= most]


def token_sizes(most: int) -> list[int]:
    """For steps that hold prompts: four for each doubling, as on vLLM 0.35's own grid for those."""
    sizes, size = [1, 2, 4], 8
    while size < most:
        sizes.append(size)
        size += max(8, 1 << size.bit_length() - 3)
    return [*(size for size in sizes if size < most), most]


def batch_sizes(query: int, most: int, density: float) -> list[int]:
    """For requests of `query` tokens each: about `density` sizes for each doubling. Small steps
    get fewer, since their time goes to reading weights, which padding does not add to."""
    sizes, low = set(), 1
    while low < most:
        tokens = low * query
        useful = max(tokens // _FREE_TOKENS, 1)
        least = 3 if low >= _CLOSE_BATCH else 1
        wanted = max(round(density * tokens / (tokens + _HALF_DENSE_TOKENS) + 0.5), least)
        if useful <= wanted:
            sizes |= {low + math.ceil(low * n / useful) for n in range(useful)}
        else:
            sizes |= {round(low * 2 ** (n / wanted)) for n in range(wanted)}
        low *= 2
    return [*sorted(size for size in sizes if size < most), most]


def copy_batch_sizes(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on."""
    sizes = {size << octave for size in (1, 3) for octave in range(most.bit_length())}
    return [*sorted(size for size in sizes if size < most), most]
