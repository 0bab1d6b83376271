"""The top categories, and the sessions that clicked most on each."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from heapq import nlargest, nsmallest
from typing import Any

from adflow.engine.ranking import id_order
from adflow.engine.state.table import split_key
from adflow.jobs.sessions.selection import Sessions
from adflow.jobs.sessions.tables import CLICKS, ORDERS, PAYMENTS

TOP = 10
MEASURES = {"clicks": CLICKS, "orders": ORDERS, "payments": PAYMENTS}

# The cutoffs are sent with every slice, so only a few thousand categories can be followed at once.
_MAX_CUTOFF_CHARACTERS = 200_000

# [clicks, session, user]
Clicker = Sequence[Any]


def count_categories(sessions: Sessions) -> dict[str, dict[str, int]]:
    """For each measure, each category's total."""
    measures: dict[str, dict[str, int]] = {}
    for measure, column in MEASURES.items():
        totals = measures[measure] = {}
        for counts in [row[column] for row in sessions.values() if row[column]]:
            for category in counts:
                totals[category] = totals.get(category, 0) + counts[category]
    return measures


def top_categories(measures: Mapping[str, Mapping[str, int]]) -> list[dict[str, Any]]:
    """The top categories by clicks, then orders, then payments, then id."""
    clicks, orders, payments = (measures[measure] for measure in MEASURES)

    def score(category: str) -> tuple[int, int, int]:
        return clicks.get(category, 0), orders.get(category, 0), payments.get(category, 0)

    categories = {*clicks, *orders, *payments}
    floor = min(nlargest(TOP, map(score, categories)), default=(0, 0, 0))
    contenders = (category for category in categories if score(category) >= floor)
    ranked = nsmallest(TOP, contenders, key=lambda each: (*(-count for count in score(each)), id_order(each)))
    return [
        {"category": category, **dict(zip(MEASURES, score(category), strict=True))} for category in ranked
    ]


class TopSessions:
    """Follows the given categories; or else every category, unless there turn out to be too many."""

    def __init__(self, categories: Collection[str] | None = None) -> None:
        self.follows_all = categories is None
        # By category, the clicks and id of the last session in a full top.
        self.cutoffs: dict[str, tuple[int, str]] = dict.fromkeys(categories or (), (0, ""))
        self._tops: dict[str, list[Clicker]] = {}

    def add(self, found: Mapping[str, list[Clicker]]) -> None:
        for category, clickers in found.items():
            top = self._tops[category] = _top([*self._tops.get(category, ()), *clickers])
            self.cutoffs[category] = (top[-1][0], top[-1][1]) if len(top) == TOP else (0, "")
        if self.follows_all and found and len(str(self.cutoffs)) > _MAX_CUTOFF_CHARACTERS:
            self.follows_all, self.cutoffs, self._tops = False, {}, {}

    def of(self, category: str) -> list[dict[str, Any]]:
        top = self._tops.get(category, ())
        return [{"session": session, "user": user, "clicks": clicks} for clicks, session, user in top]


def find_clickers(
    sessions: Sessions, cutoffs: Mapping[str, Sequence[Any]], follows_all: bool
) -> dict[str, list[Clicker]]:
    """For each category that is followed, the top sessions among those that reach its cutoff."""
    floors = {category: clicks for category, (clicks, _) in cutoffs.items()}
    last = {category: id_order(session) for category, (_, session) in cutoffs.items()}
    otherwise = 0 if follows_all else float("inf")
    found: dict[str, list[Clicker]] = {}
    for who, row in sessions.items():
        for category, clicks in row[CLICKS].items():
            if clicks >= (floor := floors.get(category, otherwise)):
                user, session = split_key(who)
                if clicks > floor or id_order(session) <= last[category]:
                    found.setdefault(category, []).append((clicks, session, user))
    return {category: _top(each) if len(each) > TOP else each for category, each in found.items()}


def _top(clickers: Iterable[Clicker]) -> list[Clicker]:
    return nsmallest(TOP, clickers, key=lambda each: (-each[0], id_order(each[1]), id_order(each[2])))
