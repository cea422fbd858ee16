"""The chance that a draft token is accepted, by its source and its evidence, learned live.

Every candidate is held against the tokens that the target then makes, whether or not it was
verified. So a source that does not pay today is still watched, at no cost to the target.
"""

import numpy as np
from numpy.typing import NDArray

from drafting.sources import CONTEXT, HISTORY, PREDICTION
from drafting.sources.compiling import compiled
from drafting.sources.index import CONTESTED, LONGEST_MATCH, MOST_VOTES, VOTE

Chances = NDArray[np.float32]

# A copy's token has a row by its source and by how far it has matched. Its column says how often
# the first token followed that n-gram, and whether this token is the first.
_MATCHES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 32)
MATCH_ROW = np.searchsorted(_MATCHES, np.arange(LONGEST_MATCH + 1), "right") - 1
MATCH_ROWS, EVIDENCE, COLUMNS = len(_MATCHES), 5, 10
_COPY_PRIORS = {
    CONTEXT: (0.2, 0.3, 0.45, 0.6, 0.67, 0.73, 0.8, 0.88, 0.94, 0.96),
    HISTORY: (0.2, 0.2, 0.35, 0.5, 0.6, 0.7, 0.78, 0.86, 0.92, 0.96),
    PREDICTION: (0.2, 0.4, 0.6, 0.75, 0.88, 0.9, 0.92, 0.95, 0.96, 0.97),
}
_ODDS_BY_EVIDENCE = (1.0, 1.5, 2.5, 0.4, 0.9, 1.0, 1.0, 1.0, 0.8, 0.9)

# A drafter's token has a row by its confidence or, where that is unknown, by its position.
CONFIDENCES = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97])
POSITIONS = 16
CONFIDENCE_ROW = len(_COPY_PRIORS) * MATCH_ROWS
POSITION_ROW = CONFIDENCE_ROW + len(CONFIDENCES) + 1
_DRAFTER_PRIORS = (0.2, 0.27, 0.35, 0.45, 0.52, 0.62, 0.7, 0.8, 0.87, 0.95, 0.98, *[0.7] * 16)

# A cell leans on its row, and a row on the prior, as on this many tokens.
_CELL_TOKENS, _ROW_TOKENS = 8, 12
_MEMORY_TOKENS = 1000

_ODDS = np.array(
    [
        *(p / (1 - p) * np.array(_ODDS_BY_EVIDENCE) for row in _COPY_PRIORS.values() for p in row),
        *([p / (1 - p)] * COLUMNS for p in _DRAFTER_PRIORS),
    ]
)
PRIOR: Chances = (_ODDS / (1 + _ODDS)).astype(np.float32).ravel()
"""By cell, which is `row * COLUMNS + column`."""


@compiled
def evidence_of(entry: int) -> int:
    votes = entry // VOTE & MOST_VOTES
    return 3 + (votes > 1) if entry & CONTESTED else (votes > 1) + (votes > 3)


@compiled
def copy_cell(source: int, match: int, evidence: int, position: int) -> int:
    row = (source - CONTEXT) * MATCH_ROWS + MATCH_ROW[min(match + position, LONGEST_MATCH)]
    return int(row * COLUMNS + evidence + EVIDENCE * (position > 0))


@compiled
def drafter_cell(confidence: float, position: int) -> int:
    if np.isnan(confidence):
        return (POSITION_ROW + min(position, POSITIONS - 1)) * COLUMNS
    return int(CONFIDENCE_ROW + np.searchsorted(CONFIDENCES, confidence)) * COLUMNS


@compiled
def learn(learned: Chances, cell: int, right: bool) -> None:
    """`learned` has the chances, the tokens tried and those that were right: [3, cell]."""
    chances, tried, won = learned[0], learned[1], learned[2]
    tried[cell] += 1
    won[cell] += right
    first = cell - cell % COLUMNS
    total = excess = 0.0
    for other in range(first, first + COLUMNS):
        total += tried[other]
        excess += won[other] - tried[other] * PRIOR[other]
    kept = 0.5 if total > _MEMORY_TOKENS else 1.0
    for other in range(first, first + COLUMNS):
        guess = min(max(PRIOR[other] + excess / (total + _ROW_TOKENS), 0.005), 0.995)
        chances[other] = (won[other] + _CELL_TOKENS * guess) / (tried[other] + _CELL_TOKENS)
        tried[other] *= kept
        won[other] *= kept
