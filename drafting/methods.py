"""The table of drafting methods."""

from dataclasses import dataclass
from typing import Literal

from drafting.errors import suggest

# Drafting one token at a time, each K has its own price. A block costs the same to draft at any K,
# so fewer values serve, and each one on offer costs a GPU a set of captured graphs.
_TOKEN_BY_TOKEN = (0, 1, 2, 3, 4, 5, 6, 7, 9, 11, 15, 23, 31, 47)
_BY_BLOCK = (0, 1, 3, 5, 7, 11, 15, 23, 31, 47)
_BY_COPY = (0, 1, 3, 7, 15, 31)


@dataclass(frozen=True)
class Method:
    name: str
    """vLLM's name for it, where vLLM has it."""
    title: str
    model: Literal["required", "optional", "none"]
    """Whether it has a checkpoint of its own."""
    reads_hidden_states: bool
    default_max_k: int
    ladder: tuple[int, ...] = _TOKEN_BY_TOKEN
    anchor_slots: int | None = None
    """For a method that drafts a block at once, the slots of a block that hold no draft."""

    @property
    def can_be_separate(self) -> bool:
        return self.model == "required" and not self.reads_hidden_states

    def largest_k(self, block_size: int | None) -> int | None:
        """The most that a checkpoint was trained to draft, or None if there is no such limit."""
        if self.anchor_slots is None or block_size is None:
            return None
        return block_size - self.anchor_slots

    def default_lengths(self, max_k: int) -> tuple[int, ...]:
        return (*(k for k in self.ladder if k < max_k), max_k)


METHODS = {
    method.name: method
    for method in (
        Method("draft_model", "a draft model", "required", False, 7),
        Method("ngram", "n-gram lookup", "none", False, 7),
        Method("lookup", "lookup", "none", False, 31, _BY_COPY),
        Method("mtp", "MTP", "optional", True, 5),
        Method("eagle3", "EAGLE-3", "required", True, 5),
        Method("dflash", "DFlash", "required", True, 7, _BY_BLOCK, anchor_slots=1),
        Method("dspark", "DSpark", "required", True, 7, _BY_BLOCK, anchor_slots=0),
    )
}


_ANOTHER = "use eagle3 with a head trained for it, or draft_model or lookup"
_UNSUPPORTED = {
    **dict.fromkeys(("eagle", "eagle1", "eagle2"), f"EAGLE-1 and 2 are not supported; {_ANOTHER}"),
    "medusa": f"Medusa is not supported; {_ANOTHER}",
    "mlpspeculator": f"MLP speculators are not supported; {_ANOTHER}",
    "suffix": "vLLM's suffix decoding is not supported; use lookup, which also copies past answers",
    "ngramgpu": "use ngram, which runs on the GPU where it can",
}
"""vLLM's other methods. The nearest of our names would not take their checkpoints."""


def _letters(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "").replace(" ", "")


def canonical_method(name: str) -> str:
    """`EAGLE-3` and `Draft-Model` as the table spells them; any other name as it is."""
    return next((known for known in METHODS if _letters(known) == _letters(name)), name)


def instead_of(name: str) -> str:
    """What to do about a method that is not in the table."""
    if _letters(name).endswith("mtp"):
        return "use mtp, which serves every family"
    return _UNSUPPORTED.get(_letters(name)) or suggest(name, METHODS)
