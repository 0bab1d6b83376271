"""Runs a task: two passes over the sessions, in slices small enough that other work goes on between them."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from itertools import pairwise
from math import ceil
from typing import Any

from adflow.engine.cluster import Cluster
from adflow.engine.table import shard_of, split_key
from adflow.errors import UserError
from adflow.jobs.sessions.pick import TOP_SESSIONS, Clicker, pick_sessions, top_sessions
from adflow.jobs.sessions.sample import Candidate, Draw, describe_sessions
from adflow.jobs.sessions.selection import session_days
from adflow.jobs.sessions.tables import SLOTS, STEP_BUCKETS, VISIT_BUCKETS_S
from adflow.jobs.sessions.tally import Tally, tally_sessions, top_categories
from adflow.jobs.sessions.task import Task

MAX_SAMPLE = 100_000
SLICE_ROWS = 5_000

_DESCRIBED_AT_ONCE = 250

# Told after each slice how much of the task is done, from 0 to 1.
Progress = Callable[[float], Awaitable[None]]


async def run_task(cluster: Cluster, task_id: str, task: Task, on_progress: Progress) -> dict[str, Any]:
    """Raises UserError for a sample past the limit."""
    await on_progress(0)
    scan = _Scan(cluster, task, on_progress, await cluster.gather(session_days, task))
    tally = await scan.tally()
    total = sum(tally["hours"].values())
    size = min(task["sampleSize"], total)
    if size > MAX_SAMPLE:
        raise UserError(f"task: sampleSize: a sample holds at most {MAX_SAMPLE:,} sessions; ask for fewer")
    draw, categories = Draw(size, tally["hours"]), top_categories(tally)
    clickers = await scan.pick(draw, [entry["category"] for entry in categories])
    for entry in categories:
        entry["sessions"] = [
            {"session": split_key(who)[1], "user": split_key(who)[0], "clicks": clicks}
            for who, clicks in clickers[entry["category"]]
        ]
    return {
        "task_id": task_id,
        "task": task,
        "timezone": cluster.settings.timezone,
        "sessions": total,
        **_lengths("visit_length", VISIT_BUCKETS_S, tally, total),
        **_lengths("step_length", STEP_BUCKETS, tally, total),
        "categories": categories,
        "sample": await scan.describe(draw.winners()),
    }


def _lengths(name: str, buckets: Mapping[str, float], tally: Tally, total: int) -> dict[str, Any]:
    counts = {bucket: tally[name].get(bucket, 0) for bucket in buckets}
    return {name: counts, f"{name}_ratio": {bucket: n / (total or 1) for bucket, n in counts.items()}}


class _Scan:
    def __init__(
        self, cluster: Cluster, task: Task, on_progress: Progress, days: list[dict[str, int]]
    ) -> None:
        self._cluster, self._task, self._on_progress = cluster, task, on_progress
        self._slices: list[tuple[int, list[int]]] = []
        for shard, rows in enumerate(days):
            if count := min(ceil(sum(rows.values()) / SLICE_ROWS), SLOTS):
                edges = [SLOTS * index // count for index in range(count + 1)]
                self._slices += [(shard, list(slots)) for slots in pairwise(edges)]

    async def tally(self) -> Tally:
        tally: defaultdict[str, Counter[str]] = defaultdict(Counter)
        async for shard, slots in self._pass(0, 0.5):
            for name, counts in (await self._cluster.ask(shard, tally_sessions, self._task, slots)).items():
                tally[name].update(counts)
        return tally

    async def pick(self, draw: Draw, categories: list[str]) -> dict[str, list[Clicker]]:
        """Fill the draw, and give each category's top sessions."""
        best: dict[str, list[Clicker]] = {category: [] for category in categories}
        async for shard, slots in self._pass(0.5, 1):
            floors = {name: top[-1][1] if len(top) == TOP_SESSIONS else 1 for name, top in best.items()}
            candidates, found = await self._cluster.ask(
                shard, pick_sessions, self._task, slots, draw.bars, floors
            )
            draw.add(candidates)
            best = {category: top_sessions(top + found[category]) for category, top in best.items()}
        return best

    async def describe(self, winners: list[Candidate]) -> list[dict[str, Any]]:
        positions = defaultdict(list)
        for position, winner in enumerate(winners):
            positions[shard_of(split_key(winner[2])[0], self._cluster.settings.partitions)].append(position)
        entries: dict[int, dict[str, Any]] = {}
        for shard, own in positions.items():
            for start in range(0, len(own), _DESCRIBED_AT_ONCE):
                page = own[start : start + _DESCRIBED_AT_ONCE]
                found = await self._cluster.ask(shard, describe_sessions, [winners[at] for at in page])
                entries.update(zip(page, found, strict=True))
                await self._on_progress(1)
        return [entries[position] for position in range(len(winners))]

    async def _pass(self, start: float, end: float) -> AsyncIterator[tuple[int, list[int]]]:
        for done, slice_ in enumerate(self._slices, 1):
            yield slice_
            await self._on_progress(start + (end - start) * done / len(self._slices))
