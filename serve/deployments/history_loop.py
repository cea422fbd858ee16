"""Swaps past answers between a replica's engine and its peers, by way of the Autotuner."""

import asyncio
import logging
from typing import TYPE_CHECKING

from drafting.sources.history import Answer, is_full
from serve.deployments.autotuner_client import AutotunerClient, AutotunerUnreachableError

if TYPE_CHECKING:
    from drafting.engine.server import Engine

logger = logging.getLogger("ray.serve")

# Each swap wakes three processes, which on a CPU stalls the model.
SWAP_SECONDS, _BUSY_SECONDS = 5.0, 0.2


async def share_history(engine: "Engine", replica: str) -> None:
    """Until it is cancelled. What a failed call held is lost, which costs only speed."""
    autotuner = AutotunerClient()
    theirs: list[Answer] = []
    while not engine.dead:
        ours, given, theirs = [], theirs, []
        try:
            ours = await engine.share(given)
            theirs = await autotuner.call("share", replica, ours)
        except AutotunerUnreachableError:
            pass  # the control loop says that it is away, and it tells of its own failures
        except Exception as error:
            logger.warning("Paceline could not share its history: %s", type(error).__name__)
        await asyncio.sleep(_BUSY_SECONDS if theirs or is_full(ours) else SWAP_SECONDS)
