"""`report clicks --no-retract`: the blacklist of the Spark jobs, which keep the clicks before the offence.

The job judges the clicks as always. An offender's clicks from before the offending line are then restored.
"""

from __future__ import annotations

from dataclasses import replace

from adflow.engine.batch import Batch
from adflow.engine.days.dates import frames_by_day
from adflow.engine.driver import Driver
from adflow.engine.frames import concat
from adflow.engine.job import Job
from adflow.formats.frames import frame_of
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.schema import CLICK
from adflow.jobs.clicks.screen import days_open, finish_days
from adflow.lazy import np, pl


def numbering_lines(job: Job) -> Job:
    """The job, with a column `line` that puts the clicks of all days in the order of the files."""
    route, *later = job.stages
    lines = 0

    def number_and_route(batch: Batch) -> None:
        nonlocal lines
        for chunk in batch.chunks:
            frame = frame_of(CLICK, chunk).with_columns(line=pl.int_range(pl.len()) + lines)
            lines += len(frame)
            batch.frames = frames_by_day(frame, "time", batch.settings.zone)
        route.function(batch)

    return replace(job, stages=(replace(route, function=number_and_route), *later))


def keep_earlier_clicks(driver: Driver) -> None:
    batch = Batch(driver.shards[0], driver.settings, driver.now_ms(), "clicks", "screen", False, [], ())
    # Each offender's first offending line on the days so far.
    first_lines = pl.DataFrame(schema={"user": pl.String, "first": pl.Int64})
    for day in days_open(batch):
        if not (parts := list(day.clicks.of_users(blacklist.bans(batch), ["user", "ad", "line"]))):
            continue
        clicks = concat(parts)
        offending = clicks.filter(pl.int_range(pl.len()).over("user", "ad") == driver.settings.ban_threshold)
        first_lines = concat([first_lines, offending.select("user", first="line")]).group_by("user").min()
        kept = clicks.join(first_lines, on="user").filter(pl.col("line") < pl.col("first"))["n"].sort()
        day.changes.set_standing(kept.to_numpy(), np.zeros(len(kept), np.int64), np.zeros(len(kept), bool))
    finish_days(batch)
    for record in batch.sent:
        driver.deliver(record)
    driver.settle()
