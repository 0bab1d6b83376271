"""Runs a task: a pass over the sessions, in slices small enough that other work goes on between them.

The first half works on one slice of a shard. The second sums the slices, on the worker that was asked.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from hashlib import sha256
from heapq import nsmallest
from itertools import chain
from operator import itemgetter
from typing import Any, TypedDict
from zoneinfo import ZoneInfo

from adflow.engine.days.dates import day_of
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.groups import sort_keys
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import shard_of
from adflow.errors import UserError
from adflow.jobs.sessions import store
from adflow.jobs.sessions.store import MEASURES, SESSION, Slots, read, stored_days
from adflow.jobs.sessions.tables import PROFILES, STEP_BUCKETS, VISIT_BUCKETS_S
from adflow.jobs.sessions.task import PROFILE_KEYS, Task, has_day
from adflow.lazy import np, pl

TOP = 10
MAX_SAMPLE = 100_000
# The most keywords, and the most categories, that are listed for one session.
MAX_LISTED = 100

# The top categories are known only after the last slice. So each slice gives the top sessions of this many
# of its most clicked categories. If that misses a top category, a second pass asks for it by name.
_FOLLOWED = 100
_QUARTER_HOUR_MS = 900_000

# A session that may be drawn: its start hour, SHA-256, slot, user, session, first ms, last ms and steps.
Candidate = Sequence[Any]

# The candidates for the sample that a first pass holds: for each hour, and beyond twice the sample's size.
_HELD_PER_HOUR = 8
_HELD_SPARE = 2_000
_DESCRIBED_AT_ONCE = 1000

# It is called after each slice with how much of the task is done, from 0 to 1.
OnProgress = Callable[[float], Awaitable[None]]


class Tally(TypedDict):
    # Under "visit_length", "step_length", "hours" and each measure, pairs of a key and a count.
    counts: dict[str, list[tuple[Any, ...]]]
    candidates: list[Candidate]
    # By category: the clicks, session and user of its top sessions.
    clickers: dict[str, list[Sequence[Any]]]


def session_days(view: View, task: Task) -> dict[str, int]:
    """The stored days within the task's dates, and about how many entries each has."""
    return {day: entries for day, entries in stored_days(view.shard).items() if has_day(task, day)}


def tally_sessions(
    view: View, task: Task, days: list[str], slots: Slots, room: Sequence[int], followed: list[str]
) -> Tally:
    """Sum one slice, and give the top sessions of the `followed` categories, or else of its most clicked.

    `room` is how many candidates for the sample to give for each hour, and how many for all hours together.
    """
    sessions, categories = select(view, task, days, slots)
    if sessions.is_empty():
        return Tally(counts={}, candidates=[], clickers={})
    sessions = sessions.with_columns(hour=_start_hours(sessions["first_ms"], view.settings.zone))
    totals = categories.group_by("category").agg(pl.col(MEASURES).sum())
    counts = {
        "visit_length": _bucket((sessions["last_ms"] - sessions["first_ms"]) // 1000, VISIT_BUCKETS_S),
        "step_length": _bucket(sessions["steps"], STEP_BUCKETS),
        "hours": sessions["hour"].value_counts().rows(),
        **{measure: totals.select("category", measure).rows() for measure in MEASURES},
    }
    followed = followed or totals.top_k(_FOLLOWED, by="clicks")["category"].to_list()
    return Tally(
        counts=counts,
        candidates=_candidates(sessions, task["seed"], *room),
        clickers=_clickers(categories, followed),
    )


def select(view: View, task: Task, days: list[str], slots: Slots) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The sessions that pass every filter, and their entries that have a category."""
    matches = {}
    if "keywords" in task:
        matches["has_keyword"] = pl.col("keyword").is_in(task["keywords"])
    if "categoryIds" in task:
        matches["has_click"] = pl.col("category").is_in(task["categoryIds"]) & (pl.col("clicks") > 0)
    sums = [pl.col("first_ms").min(), pl.col("last_ms", "slot", *matches).max(), pl.col("steps").sum()]
    rows = pl.DataFrame()
    for entries in read(view.shard, days, [slots]):
        part = entries.with_columns(first_ms="time_ms", last_ms="time_ms", **matches)
        if len(rows) > store.MAX_SLICE_ENTRIES:
            # Only a giant session makes a slice so large. Its sums are far fewer than its entries.
            rows = rows.group_by(*SESSION, "category").agg(*sums, pl.col(MEASURES).sum())
        rows = pl.concat([rows, part.select(rows.columns)]) if len(rows) else part
    if rows.is_empty():
        return rows, rows
    sessions = every = rows.group_by(SESSION).agg(sums)
    sessions = sessions.filter(*matches) if matches else sessions
    if not PROFILE_KEYS.isdisjoint(task):
        profiles = view.rows(PROFILES).load(sessions["user"].unique().to_list())
        sessions = sessions.filter(pl.col("user").is_in(_fitting_users(task, profiles)))
    categories = rows.select(*SESSION, "category", *MEASURES).drop_nulls("category")
    if len(sessions) < len(every):
        categories = categories.join(sessions, SESSION, how="semi")
    return sessions, categories


def _fitting_users(task: Task, profiles: Mapping[str, Sequence[Any]]) -> list[str]:
    """The users whose profiles pass the task's filters. A missing value fails only the filters on it."""
    any_age = "startAge" not in task and "endAge" not in task
    youngest, oldest = task.get("startAge", -np.inf), task.get("endAge", np.inf)
    professionals, cities = set(task.get("professionals", ())), set(task.get("cities", ()))
    return [
        user
        for user, (age, professional, city, sex) in profiles.items()
        if (any_age or (age is not None and youngest <= age <= oldest))
        and (not professionals or professional in professionals)
        and (not cities or city in cities)
        and task.get("sex", sex) == sex
    ]


def _bucket(values: pl.Series, buckets: Mapping[str, float]) -> list[tuple[Any, ...]]:
    counts = np.bincount(np.searchsorted(list(buckets.values()), values.to_numpy()))
    return list(zip(buckets, counts.tolist(), strict=False))


def _start_hours(times_ms: pl.Series, zone: ZoneInfo) -> pl.Series:
    """Each time's local hour, such as 2020081509. Every zone's hours begin on a quarter hour of UTC."""
    quarters = times_ms - times_ms % _QUARTER_HOUR_MS
    hours = {ms: int(f"{datetime.fromtimestamp(ms // 1000, zone):%Y%m%d%H}") for ms in quarters.unique()}
    return quarters.replace_strict(hours)


def _candidates(sessions: pl.DataFrame, seed: str, per_hour: int, overall: int) -> list[Candidate]:
    """The sessions with the lowest hashes. The first 8 bytes of each are enough to rule the others out."""
    texts = sessions.select(pl.concat_str(SESSION, separator="\0").cast(pl.Binary)).to_series()
    # To copy a hash takes half as long as to start one.
    seeded, digests = sha256(f"{seed}\0".encode()), bytearray()
    for text in texts.to_list():
        hash_ = seeded.copy()
        hash_.update(text)
        digests += hash_.digest()
    lead = pl.col("lead")
    lowest = sessions.with_columns(lead=np.frombuffer(digests, ">u8")[::4].astype(np.uint64))
    lowest = lowest.with_row_index().filter(
        (lead <= lead.bottom_k(overall).max()) | (lead <= lead.bottom_k(per_hour).max().over("hour"))
    )
    rows = lowest.select("index", "hour", "slot", *SESSION, "first_ms", "last_ms", "steps").iter_rows()
    return [(hour, digests[32 * at : 32 * at + 32].hex(), *rest) for at, hour, *rest in rows]


def _clickers(categories: pl.DataFrame, followed: list[str]) -> dict[str, list[Sequence[Any]]]:
    clicks = pl.col("clicks")
    rows = categories.filter(clicks > 0, pl.col("category").is_in(followed))
    rows = rows.group_by("category", *SESSION).agg(clicks.sum())
    rows = rows.filter(clicks >= clicks.top_k(TOP).min().over("category"))
    rows = rows.sort(-clicks, *sort_keys(rows, "session"), *sort_keys(rows, "user"))
    tops = rows.group_by("category").head(TOP).select("category", "clicks", "session", "user")
    return dict(tops.rows_by_key("category"))


def describe_sessions(view: View, days: list[str], winners: Sequence[Candidate]) -> list[dict[str, Any]]:
    """The sample's entries for sessions of this shard. `days` are in order."""
    zone, described = view.settings.zone, {}
    slots_of_day: defaultdict[str, list[Slots]] = defaultdict(list)
    for _, _, slot, user, session, first_ms, last_ms, steps in winners:
        first, last = day_of(first_ms, zone), day_of(last_ms, zone)
        for day in days[bisect_left(days, first) : bisect_right(days, last)]:
            slots_of_day[day].append((slot, slot + 1))
        described[user, session] = {
            "session": session,
            "user": user,
            "start_time": datetime.fromtimestamp(first_ms // 1000, zone).isoformat(),
            "seconds": (last_ms - first_ms) // 1000,
            "steps": steps,
            "search_keywords": [],
            "click_category_ids": [],
            "truncated": False,
        }
    wanted = pl.DataFrame(list(described), SESSION, orient="row")
    keywords = pl.col("keyword").drop_nulls().unique()
    clicked = pl.col("category").filter(pl.col("clicks") > 0).unique()
    orders: dict[str, Any] = {"search_keywords": None, "click_category_ids": id_order}
    for entries in chain.from_iterable(read(view.shard, [day], each) for day, each in slots_of_day.items()):
        own = entries.join(wanted, SESSION, how="semi")
        for user, session, *lists in own.group_by(SESSION).agg(keywords, clicked).rows():
            entry = described[user, session]
            for (name, order), more in zip(orders.items(), lists, strict=True):
                ids = {*entry[name], *more}
                entry[name] = nsmallest(MAX_LISTED, ids, key=order)
                entry["truncated"] |= len(ids) > MAX_LISTED
    return list(described.values())


class Totals:
    """The sum of one pass's slices.

    It holds the lowest hashes of each hour, and more of all hours together. An hour's quota in the sample is
    known only at the end, and is in proportion to its sessions. Its share of the lowest hashes is nearly in
    that proportion too, so with room to spare they almost always hold the whole sample.
    """

    def __init__(self, per_hour: int, overall: int) -> None:
        self.room = (per_hour, overall)
        self.counts: defaultdict[str, Counter[Any]] = defaultdict(Counter)
        self.clickers: dict[str, list[Sequence[Any]]] = {}
        # The categories with clicks in a slice that gave no top sessions for them.
        self.unfollowed: set[str] = set()
        self._lowest: list[Candidate] = []

    def add(self, tally: Tally) -> None:
        for name, pairs in tally["counts"].items():
            self.counts[name].update(dict(pairs))
        clicked = {category for category, clicks in tally["counts"].get("clicks", ()) if clicks}
        self.unfollowed |= clicked - tally["clickers"].keys()
        for category, clickers in tally["clickers"].items():
            clickers = [*self.clickers.get(category, ()), *clickers]
            self.clickers[category] = nsmallest(TOP, clickers, lambda c: (-c[0], *map(id_order, c[1:])))
        candidates, self._lowest = sorted(self._lowest + tally["candidates"], key=itemgetter(1)), []
        (per_hour, overall), held = self.room, Counter[int]()
        for candidate in candidates:
            held[candidate[0]] += 1
            if held[candidate[0]] <= per_hour or len(self._lowest) < overall:
                self._lowest.append(candidate)

    def winners(self, size: int) -> list[Candidate]:
        """The sample, by start hour and then by hash. It is too short if an hour has too few candidates."""
        quotas, winners = share_out(size, self.counts["hours"]), []
        for candidate in self._lowest:
            if quotas[candidate[0]]:
                quotas[candidate[0]] -= 1
                winners.append(candidate)
        return sorted(winners, key=itemgetter(0))

    def top_categories(self) -> list[str]:
        """By clicks, then orders, then payments, then id."""
        counts = [self.counts[measure] for measure in MEASURES]
        return nsmallest(TOP, counts[0], lambda id_: (*(-each[id_] for each in counts), id_order(id_)))

    def describe_category(self, category: str) -> dict[str, Any]:
        top = self.clickers.get(category, ())
        return {
            "category": category,
            **{measure: self.counts[measure][category] for measure in MEASURES},
            "sessions": [{"session": session, "user": user, "clicks": count} for count, session, user in top],
        }

    def lengths(self, name: str, buckets: Mapping[str, float]) -> dict[str, Any]:
        counts = self.counts[name]
        return {
            name: {bucket: counts[bucket] for bucket in buckets},
            f"{name}_ratio": {bucket: counts[bucket] / (counts.total() or 1) for bucket in buckets},
        }


def share_out(size: int, hours: Mapping[int, int]) -> Counter[int]:
    """Each hour's quota in the sample. It goes by largest remainder, and a tie to the earlier hour."""
    total = sum(hours.values())
    quotas = Counter({hour: size * count // total for hour, count in hours.items()})
    by_remainder = sorted(hours, key=lambda hour: (-(size * hours[hour] % total), hour))
    return quotas + Counter(by_remainder[: size - quotas.total()])


async def run_task(cluster: Cluster, task_id: str, task: Task, on_progress: OnProgress) -> dict[str, Any]:
    """The task's answer. Raises UserError for a sample past the limit.

    One pass nearly always does. Another follows if it held too few candidates, or missed a top category.
    """
    await on_progress(0)
    scan = _Scan(cluster, task, await cluster.gather(session_days, task), on_progress)
    per_hour, followed = _HELD_PER_HOUR, list[str]()
    while True:
        totals = Totals(per_hour, 2 * min(task["sampleSize"], MAX_SAMPLE) + _HELD_SPARE)
        await scan.tally(totals, followed)
        sessions = totals.counts["hours"].total()
        if (size := min(task["sampleSize"], sessions)) > MAX_SAMPLE:
            raise UserError(
                f"task: sampleSize: a sample holds at most {MAX_SAMPLE:,} sessions; ask for fewer"
            )
        winners, categories = totals.winners(size), totals.top_categories()
        if len(winners) == size and totals.unfollowed.isdisjoint(categories):
            break
        per_hour, followed = per_hour * 4, followed + categories
    sample = await scan.describe(winners)
    await on_progress(1)
    return {
        "task_id": task_id,
        "task": task,
        "timezone": cluster.settings.timezone,
        "sessions": sessions,
        **totals.lengths("visit_length", VISIT_BUCKETS_S),
        **totals.lengths("step_length", STEP_BUCKETS),
        "categories": [totals.describe_category(category) for category in categories],
        "sample": sample,
    }


class _Scan:
    """Asks the shards for their slices, and reports progress. `days` has `session_days` of each shard."""

    def __init__(
        self, cluster: Cluster, task: Task, days: list[dict[str, int]], on_progress: OnProgress
    ) -> None:
        self._cluster, self._task, self._days, self._on_progress = cluster, task, days, on_progress
        self._done = 0.0

    async def tally(self, totals: Totals, followed: list[str]) -> None:
        slices = [
            (shard, list(days), slots)
            for shard, days in enumerate(self._days)
            for slots in store.slices_of_days(days.values())
        ]
        # A pass is usually the last, so it takes most of the progress that is left.
        step = 0.9 * (1 - self._done) / len(slices)
        for shard, days, slots in slices:
            totals.add(
                await self._cluster.ask(shard, tally_sessions, self._task, days, slots, totals.room, followed)
            )
            self._done += step
            await self._on_progress(self._done)

    async def describe(self, winners: list[Candidate]) -> list[dict[str, Any]]:
        """Sessions of one day with near slots are asked for together, since they lie in the same blocks."""
        by_shard = defaultdict(list)
        for winner in sorted(winners, key=lambda winner: (winner[0] // 100, winner[2])):
            by_shard[shard_of(winner[3], len(self._days))].append(winner)
        entries = {}
        for shard, own in by_shard.items():
            for start in range(0, len(own), _DESCRIBED_AT_ONCE):
                page = own[start : start + _DESCRIBED_AT_ONCE]
                for entry in await self._cluster.ask(shard, describe_sessions, list(self._days[shard]), page):
                    entries[entry["user"], entry["session"]] = entry
                await self._on_progress(self._done + 0.9 * (1 - self._done) * len(entries) / len(winners))
        return [entries[user, session] for _, _, _, user, session, *_ in winners]
