"""Reads a text file as people really save it."""

import json
from pathlib import Path

from drafting.errors import PacelineError


def read_text(path: Path, max_mib: int) -> str:
    """UTF-8 or UTF-16, with any line endings turned into `\\n`."""
    try:
        with path.open("rb") as file:
            raw = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(raw) > max_mib << 20:
        raise PacelineError(f"{path} is larger than the limit of {max_mib} MiB; use a smaller file")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise PacelineError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise PacelineError(f"{path} holds zero bytes, so it is not plain text; save it as UTF-8")
    # DOS editors end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
