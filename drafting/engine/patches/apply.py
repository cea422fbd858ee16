"""The one way in which Paceline changes another library. Loads none of them by itself."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from drafting.engine.versions import vllm_release
from drafting.errors import PacelineError

Wrap = Callable[[Any], Any]
"""Takes the original, and returns what is to stand in its place."""

_INHERITED = object()


def override(owner: Any, name: str, wrap: Wrap) -> Callable[[], None]:
    """Replace an attribute, and return what puts it back. Plain assignment would succeed even
    after the library had renamed it, and then do nothing."""
    if not hasattr(owner, name):
        raise _missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    own = vars(owner).get(name, _INHERITED)
    setattr(owner, name, wrap(getattr(owner, name)))
    return lambda: delattr(owner, name) if own is _INHERITED else setattr(owner, name, own)


def attach(owner: Any, name: str, value: Any) -> None:
    """Add an attribute, under a name that the library does not use."""
    if getattr(owner, name, value) is not value:
        raise PacelineError(f"Paceline adds {name} to {owner!r}, which already has one")
    setattr(owner, name, value)


@dataclass
class Patch:
    target: str
    """Such as `package.module:Class.method`."""
    versions: tuple[str, ...]
    """The releases that need it. For a patch of vLLM or torch these are vLLM's, and it is left out
    on the others."""
    wrap: Wrap
    _undo: Callable[[], None] | None = field(default=None, init=False, repr=False)

    @property
    def needed(self) -> bool:
        return not self.target.startswith(("vllm.", "torch.")) or vllm_release() in self.versions

    def apply(self) -> None:
        """A second call does nothing."""
        if self._undo or not self.needed:
            return
        module, _, path = self.target.partition(":")
        parents, _, name = path.rpartition(".")
        try:
            owner = pkgutil.resolve_name(f"{module}:{parents}")
        except (ImportError, AttributeError) as error:
            raise _missing(self.target) from error
        self._undo = override(owner, name, self.wrap)

    def undo(self) -> None:
        if self._undo:
            self._undo()
        self._undo = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For the length of a block."""
        self.apply()
        try:
            yield
        finally:
            self.undo()


def _missing(target: str) -> PacelineError:
    return PacelineError(
        f"Paceline patches {target}, which the installed library lacks; "
        "install a version that docs/install.md names"
    )
