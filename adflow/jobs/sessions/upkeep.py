"""The session job's part in `adflow table`, in forgetting a user, in repartitioning and in an upgrade."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from adflow.engine.access.forget import Remnant
from adflow.engine.batch import ROUND_ROWS, Batch
from adflow.engine.channel import Channel
from adflow.engine.frames import by_shard, concat
from adflow.engine.repartition import Move, Rule, leave_behind
from adflow.engine.state.migrations import Step
from adflow.engine.state.shard import View
from adflow.engine.state.table import Retention, Spread, Table, join_key, split_key
from adflow.jobs.sessions import store
from adflow.jobs.sessions.store import MEASURES, SESSION, Node, add_entries, read, slices, stored_days
from adflow.jobs.sessions.tables import FORGOTTEN, PROFILES, SUMMARY, TASK_RESULTS
from adflow.lazy import pl

_NOBODY = {"user": "(forgotten)", "session": "(forgotten)"}


def _pages(view: View, after: str, size: int) -> Iterator[tuple[str, store.Slots]]:
    """Days and slots with about `size` entries each, from the day and slot that a key starts with."""
    for day, entries in stored_days(view.shard).items():
        for first, end in slices(entries, size):
            if join_key(day, f"{end - 1:05}\n") > after:
                yield day, (first, end)


def _summaries(view: View, prefix: Sequence[str], after: str) -> Iterator[tuple[str, list[Any]]]:
    start = join_key(*prefix, "") if prefix else ""
    for day, slots in _pages(view, max(start, after), ROUND_ROWS):
        if prefix and join_key(day, f"{slots[0]:05}") > start + "\uffff":
            return
        rows: dict[str, list[Any]] = {}
        for entries in read(view.shard, [day], [slots]):
            for slot, user, session, time_ms, keyword, category, steps, *counts in entries.iter_rows():
                key = join_key(day, f"{slot:05}", user, session)
                first_ms, last_ms, before, keywords, *sums = rows.get(key, [time_ms, 0, 0, {}, {}, {}, {}])
                keywords[keyword] = None
                for by_category, count in zip(sums, counts, strict=True):
                    if count:
                        by_category[category] = by_category.get(category, 0) + count
                rows[key] = [min(first_ms, time_ms), max(last_ms, time_ms), before + steps, keywords, *sums]
        for key, row in sorted(rows.items()):
            if key > after and f"{key}\t".startswith(start):
                yield key, [*row[:3], sorted(filter(None, row[3])), *row[4:]]


def _session_counts(view: View, prefix: Sequence[str], after: str) -> Iterator[tuple[str, int]]:
    for day, entries in stored_days(view.shard).items():
        if day > after and (not prefix or day == prefix[0]):
            count = 0
            for slots in slices(entries, store.SLICE_ENTRIES):
                parts = [part.select(SESSION).unique() for part in read(view.shard, [day], [slots])]
                count += concat(parts).n_unique() if parts else 0
            if count:
                yield day, count


SESSIONS = Table(
    "sessions",
    "s",
    ("day", "slot", "user", "session", "page"),
    "[first ms, last ms, steps, keywords, clicks, orders, payments], summed from `session_blocks`. The last "
    "three count by category.",
    Retention.HISTORY,
    sharded_by="user",
    derive=_summaries,
)
SESSION_DAYS = Table(
    "session_days",
    "t",
    ("day",),
    "The rows that a day has in `sessions`.",
    Retention.HISTORY,
    sharded_by=Spread.LOCAL,
    derive=_session_counts,
)


def _erase_profiles(batch: Batch, users: Collection[str], after: str) -> tuple[list[str], str]:
    found = batch.rows(PROFILES).load(users)
    batch.rows(PROFILES).update(dict.fromkeys(found))
    return list(found), ""


def _erase_sessions(batch: Batch, users: Collection[str], after: str) -> tuple[list[str], str]:
    """A user's sessions may have any slots, so this reads all of the shard's sessions."""
    if not after:
        batch.broadcast(FORGOTTEN, [(list(users), "")])
    if not (page := next(_pages(batch, after, 5 * batch.page_rows), None)):
        return [], ""
    day, (first, end) = page
    is_theirs = pl.col("user").is_in(list(users)) & pl.col("slot").is_between(first, end - 1)
    sessions: set[tuple[str, ...]] = set()
    for key in store.nodes_of(batch.shard, day, [(first, end)]):
        for removed in Node(batch.shard, key).remove(is_theirs):
            sessions.update(removed.select(SESSION).unique().rows())
    return [user for user, _ in sessions], join_key(day, f"{end:05}")


ERASERS = {"profile": _erase_profiles, "sessions": _erase_sessions}


def blank_answers(batch: Batch, users: list[str], after: str) -> None:
    """Blank the users' sessions in the next page of the stored answers, whose figures stay as they are."""
    page = list(islice(batch.rows(TASK_RESULTS).scan(after=after), batch.page_rows))
    wanted = set(users)
    for key, row in page:
        if found := [session for session in _sessions_in(key, row) if session["user"] in wanted]:
            for session in found:
                session |= {name: [] for name, value in session.items() if isinstance(value, list)} | _NOBODY
            batch.rows(TASK_RESULTS).put(key, row)
    if len(page) == batch.page_rows:
        batch.send(FORGOTTEN, batch.shard.index, [(users, page[-1][0])])


def _sessions_in(key: str, row: dict[str, Any]) -> list[dict[str, Any]]:
    if split_key(key)[2] != SUMMARY:
        return [row]
    return [session for category in row.get("categories", ()) for session in category["sessions"]]


def remains(view: View, user: str) -> Iterator[Remnant]:
    if view.settings.mysql_url:
        what = "Any session that MySQL lists for a task older than ADFLOW_HISTORY_DAYS"
        yield Remnant(what, until="until you delete it from session_random_extract and top10_session")


def _plant_again(move: Move, table: Table) -> None:
    """Each new shard grows its own trees, from the entries of its users."""
    for old in move.old:
        for day, slots in _pages(View(old, move.settings, 0), "", store.SLICE_ENTRIES):
            for entries in read(old, [day], [slots]):
                for index, part in by_shard(entries, entries["user"], len(move.new)):
                    add_entries(move.new[index], day, part)
                move.flush()


RULES: dict[Table, Rule] = {
    store.SESSION_NODES: _plant_again,
    store.SESSION_BLOCKS: leave_behind,
    SESSION_DAYS: leave_behind,
}

# Formats 1 and 2 stored the rows of `sessions` and `session_days`, and sent each action as a row. A long
# session had further rows, each with a page in its key.

ACTION_ROWS: Channel[Sequence[Any]] = Channel("summarise", "actions")


def earlier_entries(batch: Batch) -> Iterator[tuple[str, None, pl.DataFrame]]:
    """The actions that an earlier release has left unread, as `Batch.received_frames` gives today's."""
    for day, actions in batch.received(ACTION_ROWS).items():
        schema: dict[str, Any] = {"user_id": pl.String, "session_id": pl.String, "action_time": pl.Int64}
        schema |= dict.fromkeys(("search_keyword", "click_category_id"), pl.String)
        schema |= dict.fromkeys(("order_category_ids", "pay_category_ids"), pl.List(pl.String))
        yield day, None, store.entries_of(pl.DataFrame(actions, schema, orient="row"))


def _rows_to_entries(batch: Batch, page: list[tuple[str, Any]]) -> None:
    by_day: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    for key, (first_ms, last_ms, steps, keywords, *sums) in page:
        day, slot, user, session, *_ = split_key(key)
        who = {"slot": int(slot), "user": user, "session": session, "time_ms": first_ms}
        by_day[day] += [who | {"time_ms": last_ms}, who | {"steps": steps}]
        by_day[day] += [who | {"keyword": keyword} for keyword in keywords]
        for measure, counts in zip(MEASURES, sums, strict=True):
            by_day[day] += [who | {"category": each, measure: count} for each, count in counts.items()]
        batch.rows(SESSIONS).delete(key)
    schema = {
        name: pl.String if name in (*SESSION, "keyword", "category") else pl.Int64 for name in store.COLUMNS
    }
    for day, entries in by_day.items():
        add_entries(batch.shard, day, pl.DataFrame(entries, schema).fill_null(0))
        batch.rows(SESSION_DAYS).delete(day)


STEPS = [Step(3, SESSIONS, _rows_to_entries, weight=2)]
