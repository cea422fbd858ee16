"""`paceline init`."""

import os
import re
from pathlib import Path

import serve
from cluster.accelerators import accelerators, find_accelerator
from drafting.errors import PacelineError, suggest
from serve.cli.shared.output import complain, say
from serve.config.from_vllm import convert

_EXISTS = "exists; name another file, or pass --force"


def _shipped(name: str) -> Path:
    """A wheel carries these inside the package. In a checkout they lie beside it."""
    package = Path(serve.__file__).parent
    return package / name if (package / name).exists() else package.parent / name


def list_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_shipped("configs").glob("*.yaml"))}


def init(
    path: Path, recipe: str | None, command: str | None, accelerator: str | None, force: bool
) -> None:
    if recipe is not None and command is not None:
        raise PacelineError("--recipe and --from-vllm each write a whole config; give only one")
    if accelerator is not None:
        if not (found := find_accelerator(accelerator)):
            cure = suggest(accelerator, accelerators())
            raise PacelineError(f"--accelerator is {accelerator!r}; {cure}")
        accelerator = found.name

    if command is not None:
        _require_room(path, command, force)
        text, notes = convert(command, accelerator)
        for note in notes:
            complain("warning", note)
    else:
        source = _shipped("config.yaml") if recipe is None else _recipe(recipe)
        text = source.read_text(encoding="utf-8")
        if accelerator:
            text = re.sub(r"(?m)^( +accelerator: ).*", rf"\g<1>{accelerator}", text)
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise PacelineError(f"{path} {_EXISTS}") from None
    except OSError as error:
        raise PacelineError(f"cannot write {path}: {error.strerror}; name another file") from None
    say(f"Wrote {path}. Serve it with `paceline run {path}`.")


def _require_room(path: Path, command: str, force: bool) -> None:
    """Before vLLM is loaded, which takes a while."""
    if os.path.exists(path) and os.path.exists(command) and path.samefile(command):
        raise PacelineError(f"{path} is the file to convert; name another to write")
    if os.path.exists(path) and not force:
        raise PacelineError(f"{path} {_EXISTS}")


def _recipe(name: str) -> Path:
    recipes = list_recipes()
    if found := recipes.get(name.lower().removesuffix(".yaml")):
        return found
    raise PacelineError(
        f"--recipe is {name!r}; {suggest(name, recipes)} (`paceline init --recipes` lists all)"
    )
