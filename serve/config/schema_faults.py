"""Turns pydantic's findings into faults, and finds the keys that a lenient schema ignores."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from drafting.errors import Fault, suggest


def section_of(model: type[BaseModel], key: object) -> type[BaseModel] | None:
    """The model under a key, also inside an optional value or a list."""
    field = model.model_fields.get(str(key))
    pending = [field.annotation] if field else []
    while pending:
        annotation = pending.pop()
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return annotation
        pending += get_args(annotation)
    return None


def dotted(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def mappings(items: Any) -> list[tuple[int, dict[str, Any]]]:
    listed = items if isinstance(items, list) else []
    return [(index, item) for index, item in enumerate(listed) if isinstance(item, dict)]


def unknown_keys(model: type[BaseModel], data: Any, path: str = "") -> Iterator[Fault]:
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from unknown_keys(model, item, dotted(path, index))
    elif isinstance(data, Mapping):
        for key, value in data.items():
            if key not in model.model_fields:
                yield Fault(dotted(path, key), f"unknown key; {suggest(key, model.model_fields)}")
            elif section := section_of(model, key):
                yield from unknown_keys(section, value, dotted(path, key))


def value_faults(error: ValidationError) -> Iterator[Fault]:
    """Wrong and missing values. `unknown_keys` tells the rest better."""
    for item in error.errors():
        text = item["msg"].removeprefix("Value error, ")
        if item["type"] in ("extra_forbidden", "invalid_key"):
            continue
        if item["type"] == "missing":
            message = "is missing; add it"
        elif item["type"] in ("model_type", "dict_type"):
            message = f"is {item['input']!r:.60}; write a mapping of keys and values"
        elif isinstance(item["input"], Mapping | list):
            message = text
        else:
            start = text[:1] if text[:2].isupper() else text[:1].lower()
            message = f"is {item['input']!r:.60}; {start}{text[1:]}"
        yield Fault(dotted(*item["loc"]), message)
