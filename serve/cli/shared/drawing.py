"""Draws which replica takes which GPUs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from cluster.placement.capacity import Node, Seat

_MAX_ROWS = 40


def _label(seat: Seat, with_app: bool) -> str:
    app = f"{seat.demand.app}:" if with_app else ""
    stage = f".{seat.stage}" if seat.demand.stages > 1 else ""
    return f"{app}{seat.demand.key[0].upper()}{seat.replica}{stage}"


def _cells(node: Node, seats: list[Seat], with_app: bool) -> list[str]:
    held = defaultdict[int, list[str]](list)
    for gpu in range(math.ceil(node.taken)):
        held[gpu].append("#")
    for seat in seats:
        for gpu in seat.gpus:
            held[gpu].append(_label(seat, with_app))
    cells = ["+".join(held[gpu]) or "." for gpu in range(node.gpus)]
    on_cpu = [_label(seat, with_app) for seat in seats if not seat.gpus]
    return [*cells, f"CPU: {' '.join(on_cpu)}"] if on_cpu else cells


def draw(nodes: Sequence[Node], seats: Sequence[Seat]) -> Iterator[str]:
    """A row for each node. Long runs of nodes that are laid out alike are folded."""
    by_node = defaultdict[int, list[Seat]](list)
    for seat in seats:
        by_node[seat.node].append(seat)
    with_app = len({seat.demand.app for seat in seats}) > 1

    def shape(index: int) -> Any:
        taken = [(s.demand.app, s.demand.key, s.gpus) for s in by_node[index]]
        return nodes[index].gpus, nodes[index].taken, taken

    rows: list[tuple[str, list[str]]] = []
    for _, run in itertools.groupby(range(len(nodes)), shape):
        indices = list(run)
        folded = len(nodes) > _MAX_ROWS and len(indices) > 3
        for index in (indices[0], indices[-1]) if folded else indices:
            rows.append((nodes[index].name, _cells(nodes[index], by_node[index], with_app)))
        if folded:
            rows.insert(-1, (f"... {len(indices) - 2} more alike", []))
    most = max(node.gpus for node in nodes)
    if most:
        rows.insert(0, ("GPU", [str(gpu) for gpu in range(most)]))
    names = max(len(name) for name, _ in rows)
    width = max((len(c) for _, cells in rows for c in cells if c[:4] != "CPU:"), default=1)
    for name, cells in rows:
        yield f"{name:<{names}}  {' '.join(f'{cell:<{width}}' for cell in cells)}".rstrip()
    stages = " (replica.stage)" if any(seat.stage for seat in seats) else ""
    others = ", # taken by others" if any(node.taken for node in nodes) else ""
    yield f"\nT target{stages}, D drafter, . free{others}"
