"""Follows the logs of a local Ray, for how far the engine is and why it failed."""

import re
from pathlib import Path

from drafting.errors import NOTE_PREFIX, START_FAILED
from serve.deployments.autotuner import WARNING_PREFIX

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
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class RayLogs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stage = "Starting Ray Serve"
        self.failed_starts = 0
        self.notes: dict[str, None] = {}
        """What replicas have to tell the user, in order and once each."""
        self._offsets: dict[Path, int] = {}
        self._root_cause: str | None = None
        self._failure: str | None = None

    @property
    def failure(self) -> str | None:
        """Why a replica did not start. vLLM's own exception only points at its log."""
        if self._failure and "root cause" in self._failure and self._root_cause:
            return START_FAILED + self._root_cause
        return self._failure

    def read(self) -> list[str]:
        """Catch up, and return the Autotuner's new warnings."""
        warnings = []
        for path in sorted(self.folder.glob("worker-*.[oe][ur][tr]")):
            text = _COLOUR.sub("", self._new_text(path))
            if START_FAILED in text:
                self.failed_starts += 1
                self._failure = text[text.index(START_FAILED) :].strip()[:2000]
            for line in text.splitlines():
                if line.startswith(WARNING_PREFIX):
                    warnings.append(line.removeprefix(WARNING_PREFIX))
                elif line.startswith(NOTE_PREFIX):
                    self.notes[line.removeprefix(NOTE_PREFIX)] = None
                elif " ERROR " in line and not self._root_cause and (error := _ERROR.search(line)):
                    self._root_cause = error[1]
                self.stage = next((s for mark, s in _STAGES if re.search(mark, line)), self.stage)
        return warnings

    def _new_text(self, path: Path) -> str:
        offset = self._offsets.get(path, 0)
        try:
            with path.open("rb") as file:
                file.seek(offset)
                lines, newline, _ = file.read().rpartition(b"\n")
        except FileNotFoundError:  # rotated away
            return ""
        self._offsets[path] = offset + len(lines) + len(newline)
        return lines.decode(errors="replace")
