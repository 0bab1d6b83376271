"""The rows of `user_ads`: their parts, how to find some users' rows, and what a final day keeps of them."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key, split_key
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.tables import EVIDENCE, USER_ADS

# The parts of a row. An entry is [minute, province, city, clicks]. Older entries move to further rows, whose
# key ends in a page number and whose CLICKS is None.
CLICKS, VALID, ENTRIES = range(3)

# Starting a scan takes about as long as reading this many rows, even if it finds none.
SCAN_ROWS = 16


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


def add_evidence(evidence: dict[str, Any] | None, row: list[Any]) -> dict[str, Any]:
    """Add a row of `user_ads` to a row of `evidence`."""
    evidence = evidence or {"gross": 0, "invalid": 0, "minutes": {}}
    _, valid, entries = row
    for minute, _, _, clicks in entries:
        evidence["gross"] += clicks
        evidence["invalid"] += 0 if valid else clicks
        evidence["minutes"][str(minute)] = evidence["minutes"].get(str(minute), 0) + clicks
    return evidence


def keep_evidence(batch: Batch, table: Table, rows: list[tuple[str, Any]]) -> None:
    """Before a final day's rows are deleted, sum those of the users who have an offence or a command."""
    if table is not USER_ADS:
        return
    known_users = blacklist.bans(batch)
    evidence = batch.rows(EVIDENCE)
    for detail_key, row in rows:
        day, user, ad, *_ = split_key(detail_key)
        if user in known_users:
            key = join_key(day, user, ad)
            evidence.put(key, add_evidence(evidence.get(key), row))
