"""Makes up the prompts of a trace that has only their lengths."""

import random
from collections.abc import Sequence

from serve.bench.traffic.request import Lengths

# Each is one token, with its space, in the usual tokenizers.
WORDS = (
    "the of and to in is that it for as with on at by from this not are or have one all there when "
    "we can more if will about up out then them so some would make like into time has two see way "
    "people water day first long now find down come made may part over new sound take only work "
    "know place year live back give most very after thing our just name good man think say great"
)


def made_up(lengths: Lengths, name: str, tokens: Sequence[int]) -> str | list[int]:
    """Random `tokens`, or words if there are none. `name` seeds what no other prompt shares."""
    count, blocks = lengths.tokens, lengths.blocks or (name,)
    size = 1 << (-(-count // len(blocks)) - 1).bit_length()  # a power of two, and not in the file
    words = WORDS.split()
    choices = len(tokens or words)
    picks: list[int] = []
    for block in blocks:
        picks += random.Random(block).choices(range(choices), k=size)
    del picks[count:]
    return [tokens[n] for n in picks] if tokens else " ".join(words[n] for n in picks)
