"""The users who are closest to a ban on the open days."""

from collections.abc import Iterator
from heapq import nsmallest
from itertools import islice
from typing import Any

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import PAGE_ROWS
from adflow.engine.queries.parameters import Answer, check_day, check_number
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.jobs.clicks.queries.days import open_days_of
from adflow.jobs.clicks.tables import USER_ADS, USERS, WATCHED
from adflow.jobs.clicks.verdict import BanState, is_offence, is_valid, watched_from


def near_limit_part(view: View, day: str | None, limit: int) -> list[dict[str, Any]]:
    days = [open_day for open_day in open_days_of(view) if day in (None, open_day)]
    return nsmallest(limit, (row for open_day in days for row in _near(view, open_day)), key=_order)


async def near_limit(cluster: Cluster, *, day: str | None = None, limit: int | str = 100) -> Answer:
    """Most clicks first: those past half the threshold on an ad, whom more clicks there would ban."""
    size = check_number("limit", limit, 1, PAGE_ROWS)
    parts = await cluster.gather(near_limit_part, check_day("day", day) if day else None, size)
    rows = nsmallest(size, (row for part in parts for row in part), key=_order)
    return {"near_limit": rows, "threshold": cluster.settings.ban_threshold}


def _near(view: View, day: str) -> Iterator[dict[str, Any]]:
    threshold = view.settings.ban_threshold
    watched = view.rows(WATCHED).scan(day)
    while keys := [key for key, _ in islice(watched, PAGE_ROWS)]:
        ban_states = view.rows(USERS).load({split_key(key)[1] for key in keys})
        for key, (clicks, _, _) in view.rows(USER_ADS).load(keys).items():
            _, user, ad = split_key(key)
            ban_state = BanState(**ban_states.get(user, {}))
            at_risk = is_valid(day, ban_state.banned_from) and ban_state.ban_day([day]) == day
            if at_risk and clicks >= watched_from(threshold) and not is_offence(clicks, threshold):
                yield {"user": user, "day": day, "ad": ad, "clicks": clicks, "left": threshold - clicks}


def _order(row: dict[str, Any]) -> tuple[Any, ...]:
    return -row["clicks"], id_order(row["user"]), row["day"], id_order(row["ad"])
