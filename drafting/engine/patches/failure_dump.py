"""When a step fails, vLLM logs it with its draft tokens, which may be copies of users' text."""

import copy
from typing import Any

from drafting.engine.patches.apply import Patch
from drafting.engine.versions import SUPPORTED


def _without_drafts(vllm_dump: Any) -> Any:
    def dump(config: Any, scheduled: Any, *args: Any, **kwargs: Any) -> None:
        drafts, scheduled = scheduled.scheduled_spec_decode_tokens, copy.copy(scheduled)
        scheduled.scheduled_spec_decode_tokens = {name: len(row) for name, row in drafts.items()}
        vllm_dump(config, scheduled, *args, **kwargs)

    return dump


FAILURE_DUMP = Patch("vllm.v1.engine.core:dump_engine_exception", SUPPORTED, _without_drafts)
