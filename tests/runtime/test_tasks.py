"""Ending the tasks of an assignment, for which the whole group waits."""

import asyncio
from contextlib import suppress

from adflow.runtime.session import _FINISH_ROUND_S
from adflow.runtime.tasks import run_beside


async def test_a_service_that_loses_a_cancellation_ends_well_before_the_rebalance_gives_up_on_it():
    events = []

    async def service():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        events.append("lost one")
        try:
            await asyncio.Event().wait()
        finally:
            events.append("ended")

    # The loop runs its timers in order, however slow the machine is.
    asyncio.get_running_loop().call_later(_FINISH_ROUND_S / 2, events.append, "half the time is up")
    await run_beside(asyncio.sleep(0), service())
    assert events[:2] == ["lost one", "ended"]
