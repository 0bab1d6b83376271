"""Takes over an output that holds the results of an earlier state of this app.

After a restore the output may hold results that the tables lack, and after a repartition it may have missed
deletions. So the worker of shard 0 does what `adflow resync` would, while the other workers' sinks wait.
"""

import asyncio
import time
from contextlib import suppress
from datetime import date
from threading import Event

from adflow.admin.app import open_app
from adflow.admin.replica import ChangelogReplica, open_replica
from adflow.engine.days.dates import DAY_MS, day_of, next_day
from adflow.outputs.compare import repair
from adflow.outputs.findings import Check
from adflow.outputs.output import Output
from adflow.outputs.ownership import Ownership
from adflow.runtime.manifest import read_manifest
from adflow.runtime.tasks import run_beside
from adflow.settings import Settings


async def take_over(kind: type[Output], settings: Settings) -> None:
    """It runs on a thread with a loop of its own, as it may compute for longer than a heartbeat can wait."""
    cancelled = Event()

    async def until_cancelled() -> None:
        while not cancelled.is_set():
            await asyncio.sleep(0.1)
        raise InterruptedError

    def run() -> None:
        with suppress(InterruptedError):
            asyncio.run(run_beside(_repair(settings, kind), until_cancelled()))

    try:
        await asyncio.to_thread(run)
    finally:
        cancelled.set()


async def _repair(settings: Settings, kind: type[Output]) -> None:
    tables = {table for spec in kind.sinks(settings) for table in spec.tables}
    async with (
        open_app(settings) as app,
        open_replica(app, tables) as replica,
        kind.connect(settings) as output,
    ):
        manifest = await read_manifest(settings) or {}
        replica.extra_days = {job: _later_days(replica, job, manifest["copied_ms"]) for job in settings.jobs}
        if (await Ownership.read(output.offset_store, settings.app_id, app.epoch)).is_inherited:
            await repair(replica, output, Check(kind.name), confirm=lambda question: None)


def _later_days(replica: ChangelogReplica, job: str, copied_ms: int) -> set[str]:
    """The days that the earlier state may have begun after the copy. An older unknown day is history."""
    settings = replica.app.settings
    after_newest = next_day(max(replica.steps(job), default=day_of(copied_ms, settings.zone)))
    oldest_open = day_of(copied_ms - int(settings.keep_days * DAY_MS), settings.zone)
    first = date.fromisoformat(min(day_of(copied_ms, settings.zone), max(after_newest, oldest_open)))
    last = date.fromisoformat(next_day(day_of(int(time.time() * 1000), settings.zone)))
    days = {date.fromordinal(n).isoformat() for n in range(first.toordinal(), last.toordinal() + 1)}
    return days - replica.steps(job).keys()
