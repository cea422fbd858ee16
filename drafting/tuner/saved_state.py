"""What a tuner has learned, in the form that is handed to replicas and saved to disk."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from drafting.step import MAX_K

Share = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class RememberedAcceptance(Record):
    rounds: int = Field(gt=0)
    chances: list[Share] = Field(min_length=1, max_length=MAX_K)
    """For each position of one K, the chance of acceptance once it is reached."""


class RememberedCost(Record):
    batch_size: int = Field(gt=0, le=1_000_000)
    k: int = Field(ge=0, le=MAX_K)
    seconds: float = Field(gt=0)
    """Of decoding alone."""
    steps: int = Field(gt=0)
    context_tokens: int = Field(default=0, ge=0, le=10**12)
    """Of the whole batch."""


class RememberedPrompts(Record):
    tokens: int = Field(gt=0, le=10**12)
    """Prompt tokens in one step."""
    k: int = Field(ge=0, le=MAX_K)
    token_seconds: float = Field(gt=0)
    steps: int = Field(gt=0)


class Memory(Record):
    acceptance: list[RememberedAcceptance]
    coverage: list[Share]
    """For each position, the share of rounds in which the drafter delivered a token."""
    costs: list[RememberedCost]
    prompts: list[RememberedPrompts] = []
    catch_up_token_seconds: float | None = Field(default=None, ge=0)
    """What leaving K=0 costs for each token that the drafter skipped, if that was seen."""
