"""Follows the logs of a local Ray, for how far the engine is and why it failed."""

from pathlib import Path

import click

from drafting.engine.support.logs import error_in, points_at_the_log, stage_in
from drafting.errors import NOTE_PREFIX, START_FAILED, WARNING_PREFIX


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
        if self._failure and points_at_the_log(self._failure) and self._root_cause:
            return START_FAILED + self._root_cause
        return self._failure

    def read(self) -> list[str]:
        """Catch up, and return the Autotuner's new warnings."""
        warnings = []
        for path in sorted(self.folder.glob("worker-*.[oe][ur][tr]")):
            text = click.unstyle(self._new_text(path))
            if START_FAILED in text:
                self.failed_starts += 1
                self._failure = text[text.index(START_FAILED) :].strip()[:2000]
            for line in text.splitlines():
                if line.startswith(WARNING_PREFIX):
                    warnings.append(line.removeprefix(WARNING_PREFIX))
                elif line.startswith(NOTE_PREFIX):
                    self.notes[line.removeprefix(NOTE_PREFIX)] = None
                elif not self._root_cause:
                    self._root_cause = error_in(line)
                self.stage = stage_in(line) or self.stage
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
