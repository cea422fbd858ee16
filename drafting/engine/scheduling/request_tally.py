"""What speculation did for one traced request. It leaves the engine as a line of text."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class RequestTally:
    drafted: int = 0
    accepted: int = 0
    waited: float = 0.0
    """Seconds that its steps waited for separate drafters."""
    rounds_by_k: dict[int, int] = field(default_factory=dict)

    def add(self, k: int, drafted: int, accepted: int, waited: float) -> None:
        self.drafted += drafted
        self.accepted += accepted
        self.waited += waited
        self.rounds_by_k[k] = self.rounds_by_k.get(k, 0) + 1

    @property
    def k(self) -> int:
        """The K of most of its steps."""
        return max(self.rounds_by_k, key=self.rounds_by_k.__getitem__, default=0)

    def to_text(self) -> str:
        return f"{self.drafted} {self.accepted} {self.waited:.6f} {self.k}"

    @classmethod
    def from_text(cls, text: str) -> "RequestTally":
        if not text:
            return cls()
        drafted, accepted, waited, k = text.split()
        return cls(int(drafted), int(accepted), float(waited), {int(k): 1})
