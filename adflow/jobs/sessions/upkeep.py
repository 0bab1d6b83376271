"""The session job's part in forgetting a user, and in repartitioning."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from adflow.engine.access.forget import Remnant, erase_rows, user_of
from adflow.engine.batch import Batch
from adflow.engine.repartition import Move, Rule
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, split_key
from adflow.jobs.sessions.tables import (
    FORGOTTEN,
    PROFILES,
    SESSION_DAYS,
    SESSIONS,
    STEPS,
    SUMMARY,
    TASK_RESULTS,
)

_NOBODY = {"user": "(forgotten)", "session": "(forgotten)"}


def _erase_profiles(batch: Batch, users: Collection[str], after: str) -> tuple[list[str], str]:
    found = batch.rows(PROFILES).load(users)
    batch.rows(PROFILES).update(dict.fromkeys(found))
    return list(found), ""


def _erase_sessions(batch: Batch, users: Collection[str], after: str) -> tuple[list[str], str]:
    """A key does not start with its user, so this reads all of the shard's sessions."""
    if not after:
        batch.broadcast(FORGOTTEN, [(list(users), "")])
    rows, after = erase_rows(batch, SESSIONS, users, after)
    erased_by_day = Counter(split_key(key)[0] for key in rows)
    for day, stored in batch.rows(SESSION_DAYS).load(erased_by_day).items():
        batch.rows(SESSION_DAYS).put(day, (stored - erased_by_day[day]) or None)
    return [user_of(SESSIONS, key) for key, row in rows.items() if row[STEPS]], after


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


def _count_rows_again(move: Move, table: Table) -> None:
    """A task reads only the days that a shard has counted, so each shard needs its own true share."""
    rows: Counter[tuple[int, str]] = Counter()
    for shard in move.old:
        for key, _ in shard.rows(SESSIONS).scan():
            day, _, user, *_ = split_key(key)
            rows[move.shard_of(user), day] += 1
    for (index, day), count in rows.items():
        move.put(table, index, day, count)


RULES: dict[Table, Rule] = {SESSION_DAYS: _count_rows_again}
