"""The order in which tenants' generations leave the engine's queue."""

from collections import deque
from collections.abc import Callable


class Turns:
    """Start-time fair queueing: each sender's waiting generations have successive turns, and one
    who has none waiting joins at the turn that is being served. Turns only rise, so nobody starves,
    and a lone sender is served in order of arrival."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[tuple[int, Callable[[], bool]]]] = {}
        self._last = 0

    def take(self, sender: str, is_waiting: Callable[[], bool]) -> int:
        """The lowest goes first."""
        for name, queue in list(self._queues.items()):
            while queue and not queue[0][1]():
                queue.popleft()
            while queue and not queue[-1][1]():  # abandoned
                queue.pop()
            if not queue:
                del self._queues[name]
        if own := self._queues.get(sender):
            turn = own[-1][0] + 1
        else:
            turn = min((queue[0][0] for queue in self._queues.values()), default=self._last + 1)
        self._queues.setdefault(sender, deque()).append((turn, is_waiting))
        self._last = max(self._last, turn)
        return turn
