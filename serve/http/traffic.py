"""What one replica holds and has refused, in all and for each tenant."""

from collections import Counter
from dataclasses import dataclass, field

from drafting.engine.generations import Sender

STATUSES = {
    "key": 401,
    "slow_body": 408,
    "too_large": 413,
    "engine": 503,
    "overload": 429,
    "tenant_limit": 429,
    "tenant_share": 429,
}
"""For each reason to refuse."""
_HELD_TO_FREE = 3


@dataclass
class Account(Sender):
    """A tenant's. The one without a name is that of all other clients."""

    in_flight: int = 0
    arriving: int = 0
    admitted: int = 0
    refused: Counter[str] = field(default_factory=Counter)


@dataclass
class Traffic:
    max_requests: int
    max_body_bytes: int
    max_body_seconds: float = 30.0
    in_flight: int = 0
    arriving: int = 0
    """Requests whose body is unfinished. They are not yet in flight."""
    refused: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(STATUSES, 0)))
    accounts: dict[str, Account] = field(default_factory=dict)

    def account(self, name: str) -> Account:
        return self.accounts.get(name) or self.accounts.setdefault(name, Account(name))

    def has_its_share(self, account: Account) -> bool:
        """Choudhury and Hahne's dynamic threshold. One account stops at three quarters of the
        slots, several tend to equal shares, and one that holds nothing may take the last slot."""
        return account.in_flight >= _HELD_TO_FREE * (self.max_requests - self.in_flight)

    def is_crowded_by(self, account: Account) -> bool:
        """Whether too many bodies are unfinished, and no fewer are this account's than the mean."""
        if self.arriving <= self.max_requests:
            return False
        senders = sum(other.arriving > 0 for other in self.accounts.values())
        return account.arriving * senders >= self.arriving
