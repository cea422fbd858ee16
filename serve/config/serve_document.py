"""Finds the Serve config in a file: the file itself, or the `serveConfigV2` of its RayService."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from drafting.errors import PacelineError
from serve.config.schema_faults import mappings
from serve.config.yaml_file import Document, Place, child, read_documents

MAX_MIB = 1


@dataclass(frozen=True)
class ServeDocument:
    node: yaml.Node | None
    value: Any
    place: Place
    ray_service: dict[str, Any] | None = None
    """The manifest that holds it."""


def read_serve_document(text: str, place: Place) -> ServeDocument:
    documents = read_documents(text, place)
    services = list(ray_services(documents))
    if len(services) > 1:
        lines = " and ".join(str(place.line(each.node.start_mark)) for each in services[:2])
        raise PacelineError(f"{place.path} has RayServices at lines {lines}; give one at a time")
    if services:
        return _inside(services[0], place)
    if kinds := {str(each.value["kind"]) for each in _objects(documents)}:
        raise PacelineError(
            f"{place.path} has no RayService among its Kubernetes objects "
            f"({', '.join(sorted(kinds)):.200}); give a RayService or a Serve config"
        )
    return _only(documents, place, None)


def ray_services(documents: list[Document]) -> Iterator[Document]:
    return (each for each in _objects(documents) if each.value["kind"] == "RayService")


def _objects(documents: list[Document]) -> Iterator[Document]:
    """Kubernetes' objects. `kubectl get` without a name prints a list of them."""
    for document in documents:
        match document.value, child(document.node, "items"):
            case {"kind": "List" | "RayServiceList", "items": items}, yaml.SequenceNode() as listed:
                yield from _objects(list(map(Document, listed.value, items)))
            case {"kind": str()} as value, _ if "applications" not in value:
                yield document


def _inside(service: Document, place: Place) -> ServeDocument:
    node = child(child(service.node, "spec") or service.node, "serveConfigV2")
    if not isinstance(node, yaml.ScalarNode):
        raise PacelineError(
            f"{place.path}, line {place.line((node or service.node).start_mark)}: a RayService "
            "holds its config as text; write `serveConfigV2: |` under `spec`, and the config below"
        )
    is_block = node.style == "|"
    inner = Place(place.path, place.line(node.start_mark) + is_block, keeps_lines=is_block)
    return _only(read_documents(node.value, inner), inner, service.value)


def _only(documents: list[Document], place: Place, service: dict[str, Any] | None) -> ServeDocument:
    if len(documents) > 1:
        raise PacelineError(
            f"{place.path}, line {place.line(documents[1].node.start_mark)}: a second YAML "
            "document starts here; list every application under one `applications`"
        )
    node, value = (documents[0].node, documents[0].value) if documents else (None, None)
    return ServeDocument(node, value, place, service)


def head_variables(ray_service: dict[str, Any]) -> dict[str, str]:
    """Those that a manifest writes out for the container in which Serve's controller runs."""
    match ray_service["spec"].get("rayClusterConfig"):
        case {"headGroupSpec": {"template": {"spec": {"containers": [{"env": listed}, *_]}}}}:
            return {
                str(v.get("name")): str(v["value"]) for _, v in mappings(listed) if "value" in v
            }
    return {}


def is_ray_llm(application: dict[str, Any]) -> bool:
    """Whether `ray.serve.llm` builds it, itself or behind a builder of the user's own."""
    args = application.get("args")
    return str(application.get("import_path")).startswith(("ray.serve.llm", "ray.llm.")) or (
        isinstance(args, dict) and "llm_configs" in args
    )
