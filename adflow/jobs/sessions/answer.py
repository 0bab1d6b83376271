"""Runs a task: a pass over the sessions, in slices small enough that other work goes on between them."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from itertools import count, pairwise
from math import ceil
from typing import Any

from adflow.engine.queries.cluster import Cluster
from adflow.engine.state.table import shard_of, split_key
from adflow.errors import UserError
from adflow.jobs.sessions.tables import SLOTS, STEP_BUCKETS, VISIT_BUCKETS_S
from adflow.jobs.sessions.tally import (
    Candidate,
    Draw,
    TopSessions,
    describe_sessions,
    session_days,
    share_out,
    tally_sessions,
    top_categories,
)
from adflow.jobs.sessions.task import Task

MAX_SAMPLE = 100_000
SLICE_ROWS = 5_000

# The candidates for the sample that a first pass holds: for each hour, and beyond twice the sample's size.
_HELD_PER_HOUR = 8
_HELD_SPARE = 2_000
_DESCRIBED_AT_ONCE = 250

# It is called after each slice with how much of the task is done, from 0 to 1.
OnProgress = Callable[[float], Awaitable[None]]
_Counts = Mapping[str, Counter[str]]


async def run_task(cluster: Cluster, task_id: str, task: Task, on_progress: OnProgress) -> dict[str, Any]:
    """Raises UserError for a sample past the limit."""
    await on_progress(0)
    scan = _Scan(cluster, task, on_progress)
    for attempt in count():
        overall = 2 * min(task["sampleSize"], MAX_SAMPLE) + _HELD_SPARE
        draw, tops = Draw(_HELD_PER_HOUR * 4**attempt, overall), TopSessions()
        counts = await scan.tally(draw, tops)
        total = counts["hours"].total()
        size = min(task["sampleSize"], total)
        if size > MAX_SAMPLE:
            raise UserError(
                f"task: sampleSize: a sample holds at most {MAX_SAMPLE:,} sessions; ask for fewer"
            )
        if (winners := draw.winners(share_out(size, counts["hours"]))) is not None:
            break
    categories = top_categories(counts)
    if not tops.follows_all:
        tops = TopSessions([entry["category"] for entry in categories])
        await scan.tally(Draw(1, 1), tops)
    sample = await scan.describe(winners or [])
    await on_progress(1)
    return {
        "task_id": task_id,
        "task": task,
        "timezone": cluster.settings.timezone,
        "sessions": total,
        **_lengths("visit_length", VISIT_BUCKETS_S, counts, total),
        **_lengths("step_length", STEP_BUCKETS, counts, total),
        "categories": [entry | {"sessions": tops.of(entry["category"])} for entry in categories],
        "sample": sample,
    }


def _lengths(name: str, buckets: Mapping[str, float], counts: _Counts, total: int) -> dict[str, Any]:
    return {
        name: {bucket: counts[name][bucket] for bucket in buckets},
        f"{name}_ratio": {bucket: counts[name][bucket] / (total or 1) for bucket in buckets},
    }


class _Scan:
    def __init__(self, cluster: Cluster, task: Task, on_progress: OnProgress) -> None:
        self._cluster, self._task, self._on_progress = cluster, task, on_progress
        self._done = 0.0

    async def tally(self, draw: Draw, tops: TopSessions) -> _Counts:
        """Make one pass over the sessions, which fills `draw` and `tops`."""
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        slices = await self._slices()
        # A pass is usually the last, so it takes most of the progress that is left.
        step = 0.9 * (1 - self._done) / (len(slices) or 1)
        for shard, slots in slices:
            tally = await self._cluster.ask(
                shard, tally_sessions, self._task, slots, draw.cutoffs, tops.cutoffs, tops.follows_all
            )
            for name, part in tally["counts"].items():
                counts[name].update(part)
            draw.add(tally["candidates"])
            tops.add(tally["clickers"])
            self._done += step
            await self._on_progress(self._done)
        return counts

    async def describe(self, winners: list[Candidate]) -> list[dict[str, Any]]:
        positions = defaultdict(list)
        for position, (_, _, who, *_) in enumerate(winners):
            positions[shard_of(split_key(who)[0], self._cluster.settings.partitions)].append(position)
        entries: dict[int, dict[str, Any]] = {}
        for shard, own in positions.items():
            for start in range(0, len(own), _DESCRIBED_AT_ONCE):
                page = own[start : start + _DESCRIBED_AT_ONCE]
                found = await self._cluster.ask(shard, describe_sessions, [winners[at] for at in page])
                entries.update(zip(page, found, strict=True))
                await self._on_progress(self._done + 0.9 * (1 - self._done) * len(entries) / len(winners))
        return [entries[position] for position in range(len(winners))]

    async def _slices(self) -> list[tuple[int, tuple[int, int]]]:
        """Cut the sessions into slices. Each is a shard and a range of slots."""
        slices = []
        for shard, rows in enumerate(await self._cluster.gather(session_days, self._task)):
            if parts := min(ceil(sum(rows.values()) / SLICE_ROWS), SLOTS):
                edges = [SLOTS * index // parts for index in range(parts + 1)]
                slices += [(shard, slots) for slots in pairwise(edges)]
        return slices
