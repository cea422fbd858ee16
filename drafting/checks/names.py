"""What names tell of a head's target, where its config is silent."""

import re

from drafting.checks.checkpoint import Checkpoint

_BRAND = re.compile(r"qwen|llama|gemma|gptoss")
_RIVALS = (
    (r"qwen[-_]?25?(?!\d|[\d.]*b)", r"qwen[-_]?3(?!\d|[\d.]*b)"),
    (r"qwen3.?(coder.)?next", r"qwen3.?(coder.)?30b|qwen3_moe"),
    (r"llama.*scout", r"llama.*maverick"),
)
"""Series that share a width and nearly a vocabulary, some also their depth or their size."""
_SAME_SIZE = 1.5
"""Names round, and some count a vision tower or leave the embeddings out."""


def name_of_another_series(target: Checkpoint, drafter: Checkpoint) -> str | None:
    ours = _described(target)
    for name in _naming_its_target(drafter):
        for rivals in _RIVALS:
            found = {tuple(bool(re.search(r, s)) for r in rivals) for s in (ours, _title(name))}
            if found == {(True, False), (False, True)}:
                return name
    return None


def name_of_another_size(target: Checkpoint, drafter: Checkpoint) -> str | None:
    if not (named := next(filter(_sizes, _naming_its_target(drafter)), None)):
        return None
    if not (ours := _sizes(target.name)):
        return named if _is_far_in_size(target, named) else None
    series, size = ours[0]
    is_ours = size in (size for _, size in _sizes(named))
    return None if is_ours or _letters(series + size) in _letters(named) else named


def is_of_one_family(target: Checkpoint, named: str) -> bool:
    """As are Qwen3-32B and Qwen3-14B_eagle3. A pruned model may keep its head."""
    if re.search("prun|reap", target.name + named, re.I):
        return False
    series = next((series for series, _ in _sizes(target.name)), "")
    if series and _sizes(named)[0][0].endswith(series):
        return True
    brands = _BRAND.findall(_letters(_described(target)))
    return any(brand in _sizes(named)[0][0] for brand in brands) and _is_far_in_size(target, named)


def _naming_its_target(drafter: Checkpoint) -> list[str]:
    """Most heads do: as their verifier, or else in their own name."""
    return [str(drafter.verifier.get("name_or_path") or ""), drafter.name]


def _is_far_in_size(target: Checkpoint, named: str) -> bool:
    ours = next((float(size[:-1]) for _, size in _sizes(target.name)), _billions(target))
    theirs = [float(size[:-1]) for _, size in _sizes(named)]
    if min(ours, max(theirs)) < 1:  # a size so small may be the head's own
        return False
    return all(max(ours, n) > _SAME_SIZE * min(ours, n) for n in theirs)


def _billions(model: Checkpoint) -> float:
    """About its parameters, for a folder whose name gives none. 0 if they are not known."""
    kind = str(model.config.get("model_type"))
    if not re.fullmatch(r"llama|qwen[23].*|gpt_oss", kind):  # the names of others count otherwise
        return 0
    experts, inner = 1, model.number("intermediate_size") or 0
    if re.search("moe|next|oss", kind):
        experts = model.number("num_experts", "num_local_experts") or 0
        inner = inner if kind == "gpt_oss" else model.number("moe_intermediate_size") or 0
    width, layers = model.number("hidden_size") or 0, model.number("num_hidden_layers") or 0
    rows = layers * 3 * (experts * inner + width) + (model.number("vocab_size") or 0)
    return min(width * rows, 10**15) / 1e9 if experts * inner * layers else 0


def _described(model: Checkpoint) -> str:
    return f"{_title(model.name)} {model.config.get('model_type')}"


def _title(name: str) -> str:
    """Without its owner or the folders above it, also in the hub's cache."""
    path = re.sub(r"/snapshots/[^/]+$", "", name.rstrip("/"))
    return path.rpartition("/")[2].lower()


def _sizes(name: str) -> list[tuple[str, str]]:
    """Each size such as `8b`, after the letters that stand before it."""
    title = _title(name)
    found = re.finditer(r"(?<![a-z\d.])\d+(?:\.\d+)?b(?![a-z\d])", title)
    return [(_letters(title[: size.start()]), size[0]) for size in found]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
