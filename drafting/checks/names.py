"""What names tell of the size of a head's target, where its config is silent."""

import re

from drafting.checks.checkpoint import Checkpoint


def name_of_another_size(target: Checkpoint, drafter: Checkpoint) -> str | None:
    """Most heads name their target: as their verifier, or else in their own name."""
    names = (str(drafter.verifier.get("name_or_path")), drafter.name)
    named = next((name for name in names if _sizes(name)), None)
    if not named or not (ours := _sizes(target.name)):
        return None
    series, size = ours[0]
    is_ours = size in (size for _, size in _sizes(named))
    return None if is_ours or _letters(series + size) in _letters(named) else named


def is_of_one_series(target: str, named: str) -> bool:
    """As are Qwen3-32B and Qwen3-14B_eagle3. A pruned model may keep its head."""
    series = _sizes(target)[0][0]
    is_pruned = re.search("prun|reap", target + named, re.I)
    return bool(series and not is_pruned and _sizes(named)[0][0].endswith(series))


def _sizes(name: str) -> list[tuple[str, str]]:
    """Each size such as `8b`, after the letters that stand before it."""
    last = name.rstrip("/").rpartition("/")[2].lower()
    found = re.finditer(r"(?<![a-z\d.])\d+(?:\.\d+)?b(?![a-z\d])", last)
    return [(_letters(last[: size.start()]), size[0]) for size in found]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
