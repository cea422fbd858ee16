"""What the lines of vLLM's log say about a start."""

import re

_STAGES = (
    ("Initializing a V1 LLM engine", "Starting vLLM"),
    ("Starting to load model|Loading model from", "Loading the target, after any download"),
    ("Loading drafter model", "Loading the drafter"),
    (
        "Warming up model|Dynamo bytecode transform",
        "Compiling; the result is kept for the next start",
    ),
    ("Capturing .*graphs", "Capturing GPU graphs"),
    ("init engine .* took", "Warming up"),
)
_ERROR = re.compile(r"\b([\w.]*(?:Error|Exception): \S.*)")


def stage_in(line: str) -> str | None:
    return next((stage for mark, stage in _STAGES if re.search(mark, line)), None)


def error_in(line: str) -> str | None:
    found = _ERROR.search(line) if " ERROR " in line else None
    return found[1] if found else None


def points_at_the_log(failure: str) -> bool:
    """Whether vLLM's exception says only that the cause was logged."""
    return "root cause" in failure
