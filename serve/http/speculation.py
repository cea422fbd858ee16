"""Answers `GET` and `PUT /speculation`, for every release that is running."""

import asyncio

from drafting.errors import PacelineError
from drafting.fleet.status import DatedStatus, Status, across_releases
from serve.deployments.autotuner_client import AutotunerFailedError, AutotunerUnreachableError
from serve.deployments.control_loop import ControlLoop


async def read_status(loop: ControlLoop) -> Status:
    own, others = await asyncio.gather(
        _own_status(loop), loop.autotuner.call_other_releases("dated_status")
    )
    newest_first = sorted([own, *others], key=lambda dated: -dated.since)
    return across_releases([dated.status for dated in newest_first])


async def _own_status(loop: ControlLoop) -> DatedStatus:
    if loop.state.connected:  # otherwise a restarted Autotuner may not have its state back yet
        try:
            dated: DatedStatus = await loop.call("dated_status")
            return dated
        except AutotunerFailedError as error:
            return DatedStatus(0.0, loop.state.status_alone(str(error)))
        except AutotunerUnreachableError:
            pass
    return DatedStatus(0.0, loop.state.status_alone())


async def set_pin(loop: ControlLoop, k: int | None) -> Status:
    outcome: Status | PacelineError = await loop.call("pin", k)
    if isinstance(outcome, PacelineError):
        raise outcome
    others = await loop.autotuner.call_other_releases("pin", k)
    await loop.catch_up()  # from here on, this replica would restore the pin
    if loop.state.failure:  # then no replica hears of it
        raise AutotunerFailedError(loop.state.failure)
    if not loop.state.connected:  # it may have died with the pin
        raise AutotunerUnreachableError
    return await read_status(loop) if others else across_releases([outcome])
