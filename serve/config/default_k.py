"""The largest K where a config gives none, and its method's default does not suit the drafter."""

import os

from drafting.checks.checkpoint import UnreachableError, read_config
from drafting.checks.lengths import fitting_k
from drafting.errors import PacelineError
from drafting.methods import METHODS
from drafting.step import MAX_K
from serve.config import Config
from serve.config.revisions import uses_modelscope


def with_fitting_k(config: Config) -> Config:
    """Reads one config.json, if the method's K depends on it. A default that suits stays unwritten,
    and so does one whose checkpoint cannot be read from here."""
    drafter = config.drafter
    if not drafter or drafter.num_speculative_tokens:
        return config
    method = METHODS[drafter.method]
    if method.name != "mtp" and method.anchor_slots is None:
        return config
    name = drafter.model or config.target.model
    if uses_modelscope(os.environ) and not os.path.isdir(name):
        return config
    revision = drafter.speculative_args.get("revision")
    if not drafter.model:
        revision = revision or config.target.engine_args.get("revision")
    try:
        model = read_config(name, str(revision or "main"))
    except (PacelineError, UnreachableError):
        return config
    k = fitting_k(method, model, drafter.max_k)
    if k == drafter.max_k or not max(config.autotune.lengths or [0]) <= k <= MAX_K:
        return config
    fitted = drafter.model_copy(update={"num_speculative_tokens": k})
    return config.model_copy(update={"drafter": fitted})
