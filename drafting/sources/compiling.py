"""Compiles a function with numba, and keeps the result for later starts."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])


@cache
def _version() -> int:
    names = ("__init__", "compiling", "index", "chances", "store", "copies")
    return zlib.crc32(b"".join(Path(__file__).with_stem(name).read_bytes() for name in names))


def compiled(function: _Function) -> _Function:
    # numba's cache goes by a function's name and its own file, and misses a change in another.
    function.__qualname__ += f"_{_version():x}"
    return cast(_Function, numba.njit(cache=True)(function))
