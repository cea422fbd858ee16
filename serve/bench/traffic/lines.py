"""The text of a file of any size, compressed or not, a line or a piece at a time."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from drafting.errors import PacelineError

MAX_RECORD_MIB = 64
COMPRESSED: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_MAGIC = {
    b"\x1f\x8b": gzip,
    **{b"BZh%d1AY&SY" % level: bz2 for level in range(1, 10)},
    b"\xfd7zXZ": lzma,
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the latter stand for bytes that are not UTF-8
_CURE = "save it as UTF-8 text, JSON Lines or CSV"


@contextmanager
def opened(path: Path, name: str) -> Iterator[TextIO]:
    """UTF-8 or UTF-16, with any line endings turned into `\\n`. Errors call the file `name`."""
    try:
        with path.open("rb") as raw:
            start = raw.peek()
            codec = next((c for magic, c in _MAGIC.items() if start.startswith(magic)), None)
            plain = codec.open(raw) if codec else raw
            encoding = json.detect_encoding(plain.peek(4)[:4])
            yield io.TextIOWrapper(plain, encoding, "surrogateescape")
    except UnicodeError:
        raise PacelineError(f"{name} is not text; {_CURE}") from None
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise PacelineError(f"{name} is cut short or damaged ({error}); copy it again") from None
    except OSError as error:
        why = error.strerror or error
        raise PacelineError(f"cannot read {name}: {why}; check the path") from None


def too_long(place: str) -> PacelineError:
    return PacelineError(
        f"{place}: one request is larger than the limit of {MAX_RECORD_MIB} MiB; "
        "put each on a line of its own"
    )


def lines(text: TextIO, name: str) -> Iterator[str]:
    """With their endings."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_MIB << 20), ""), 1):
        if _NOT_TEXT.search(line):
            raise PacelineError(f"{name}, line {number}: this is not UTF-8; {_CURE}")
        if len(line) == MAX_RECORD_MIB << 20:
            raise too_long(f"{name}, line {number}")
        # Joined files keep their marks, and DOS editors end one with Ctrl-Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")
