"""Makes a GPU capture a decode graph for every K on offer, at every batch size."""

from collections.abc import Sequence

COPY_WIDTHS = (7, 15)
"""With the longest copy, the lengths beyond K to which a GPU pads drafts."""
WIDE_STEP_TOKENS = 512
"""Those have graphs up to this size. In a larger step, few tokens are worth verifying."""


def k_table(lengths: Sequence[int], max_num_seqs: int) -> list[tuple[int, int, int]]:
    """A `num_speculative_tokens_per_batch_size` that names every K. The scheduler never reads it.

    vLLM captures graphs only for the K values in this table, and may size each K's graphs for the
    largest batch listed with it, so all sit at the top.
    """
    largest, *others = sorted(lengths, reverse=True)[:max_num_seqs]
    shared = max_num_seqs - len(others)
    return [(1, shared, largest), *((shared + n, shared + n, k) for n, k in enumerate(others, 1))]


def capture_sizes(
    lengths: Sequence[int], max_num_seqs: int, max_tokens: int, copy_tokens: int = 0
) -> list[int]:
    """Graph sizes in tokens. vLLM's own stop at 512, which is a batch of 32 at K=15.

    vLLM rounds each size up to whole requests, for each K. Sizes an eighth apart keep both the
    padding and the number of graphs small, and each K's fullest batch gets a size of its own.
    """
    fullest = {min(max_num_seqs, max_tokens // (k + 1)) * (k + 1) for k in lengths} - {0}
    if copy_tokens > max(lengths):
        wide = min(max_tokens, WIDE_STEP_TOKENS)
        widths = [width for width in (*COPY_WIDTHS, copy_tokens) if width <= copy_tokens]
        fullest |= {min(max_num_seqs, wide // (width + 1)) * (width + 1) for width in widths} - {0}
    sizes, size = {1, 2, 4}, 8
    while size < max(fullest):
        sizes.add(size)
        size += max(8, size // 64 * 8)
    return sorted(size for size in sizes | fullest if size <= max(fullest))
