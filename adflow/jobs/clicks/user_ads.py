"""The rows of `user_ads`: their parts, how to find some users' rows, and what a final day keeps of them."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from adflow.engine.access.forget import forgotten_through
from adflow.engine.batch import Batch
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.click import TIME, Click
from adflow.jobs.clicks.rules.versions import Versions
from adflow.jobs.clicks.tables import EVIDENCE, USER_ADS, USERS
from adflow.jobs.clicks.verdict import Verdict

# The parts of a row. Its clicks are counted by its STANDING and its VERSION of the rules, whatever these are
# by now. An entry is one click, in order of arrival: [time, province, city, extras, the numbers of the rules
# that mark it]. The last two may be None.
CLICKS, STANDING, ENTRIES, VERSION = range(4)
# So many entries move to a further row, whose key ends in the number of the last, and whose CLICKS is None.
PAGE_CLICKS = 16
# The extras of a click that format 1 stored. Its time is the start of its minute.
MINUTE_ONLY: Any = False

# Starting a scan takes about as long as reading this many rows, even if it finds none.
SCAN_ROWS = 16


def page_key(key: str, last_number: int) -> str:
    return f"{key}\t{last_number:012}"


def first_number(key: str, row: list[Any]) -> int:
    """The number of the row's first entry among its user's clicks on its ad that day, from 1."""
    return int(row[CLICKS] or key.rpartition("\t")[2]) - len(row[ENTRIES]) + 1


def clicks_of(key: str, row: list[Any]) -> list[Click]:
    _, user, ad, *_ = split_key(key)
    return [
        (time_ms, province, city, user, ad, extras) for time_ms, province, city, extras, _ in row[ENTRIES]
    ]


def verdicts_of(versions: Versions, row: list[Any], standing: int | None = None) -> list[Verdict]:
    """What each of the row's clicks is counted as, or would be under another standing."""
    version, standing = versions[row[VERSION]], row[STANDING] if standing is None else standing
    return [version.verdict(marks, standing) for _, _, _, _, marks in row[ENTRIES]]


class UserRows:
    """Iterates in key order over some users' rows, as (key, row), until it has used up a budget of rows.

    The table is ordered by day first. Each day is read once for all of the users, with a new scan only to
    jump over a long run of other users' rows. So a day costs the lesser of its rows and the number of users.

    `first_days` gives each user's first day of interest. After the iteration `budget` is what is left, and
    `after` is where to continue, or None if every row was given.
    """

    def __init__(
        self, view: View, days: Iterable[str], first_days: Mapping[str, str], after: str, budget: int
    ) -> None:
        self.after: str | None = after
        self.budget = budget
        self._table = view.rows(USER_ADS)
        self._days = days
        self._first_days = first_days

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        later = sorted(((day, user) for user, day in self._first_days.items()), reverse=True)
        users: list[str] = []
        for day in self._days:
            while later and later[-1][0] <= day:
                insort(users, later.pop()[1])
            # A line feed sorts after the tab that follows a key's part, and before any character of an id.
            end = join_key(day, users[-1]) + "\n" if users else ""
            while self.after is not None and self.after < end:
                if self.budget <= 0:
                    return
                yield from self._scan(day, users, max(self.after, join_key(day, users[0])), end)
        self.after = None

    def _scan(self, day: str, users: list[str], after: str, end: str) -> Iterator[tuple[str, Any]]:
        """Read on until the day ends, the budget ends, or a jump is cheaper. Always advances `self.after`."""
        self.budget -= SCAN_ROWS
        others = 0
        for key, row in self._table.scan(day, after=after, before=end):
            user = split_key(key)[1]
            next_user = users[bisect_left(users, user)]
            self.after = key
            self.budget -= 1
            if next_user == user:
                others = 0
                self.budget -= len(row[ENTRIES])
                yield key, row
            else:
                others += 1
                if others == SCAN_ROWS or self.budget <= 0:
                    self.after = join_key(day, next_user)
                    return
            if self.budget <= 0:
                return
        self.after = end


def add_evidence(evidence: dict[str, Any] | None, versions: Versions, row: list[Any]) -> dict[str, Any]:
    """Add a row of `user_ads` to a row of `evidence`. Format 1 stored no `reasons` and no `standing`."""
    evidence = evidence or {"gross": 0, "invalid": 0, "minutes": {}}
    evidence["standing"] = row[STANDING]
    minutes, reasons = evidence["minutes"], evidence.setdefault("reasons", {})
    for entry, (reason, _) in zip(row[ENTRIES], verdicts_of(versions, row), strict=True):
        minute = str(entry[TIME] // MINUTE_MS)
        minutes[minute] = minutes.get(minute, 0) + 1
        evidence["gross"] += 1
        if reason:
            evidence["invalid"] += 1
            reasons[reason] = reasons.get(reason, 0) + 1
    return evidence


def keep_evidence(batch: Batch, rows: list[tuple[str, Any]]) -> None:
    """Before a final day's rows are deleted, sum those of the users who have an offence or a command."""
    known_users = batch.rows(USERS).load({split_key(key)[1] for key, _ in rows})
    forgotten = forgotten_through(batch, known_users)
    evidence, versions = batch.rows(EVIDENCE), Versions(batch)
    for detail_key, row in rows:
        day, user, ad, *_ = split_key(detail_key)
        if user in known_users and day > forgotten.get(user, ""):
            key = join_key(day, user, ad)
            evidence.put(key, add_evidence(evidence.get(key), versions, row))
