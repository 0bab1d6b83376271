"""The users who are closest to a ban on the open days."""

from collections.abc import Iterator, Sequence
from heapq import nsmallest
from itertools import count, islice
from typing import Any

from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Days, Limit
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.jobs.clicks.tables import USER_ADS, USERS, WATCHED
from adflow.jobs.clicks.verdict import BanState, is_offence, is_valid, watched_from
from adflow.jobs.clicks.wording import detail_gone

_LOAD_ROWS = 1000


def near_users_part(view: View, days: Sequence[str], limit: int) -> dict[str, Any]:
    states = {
        name: state for name, state in read_day_states(view, "screen").items() if name in days or not days
    }
    rows = (row for name, state in states.items() if state == "open" for row in _near(view, name))
    numbers = count()
    closest = nsmallest(limit, (row for row, _ in zip(rows, numbers, strict=False)), key=_order)
    gone = [name for name, state in states.items() if state != "open"]
    return {"rows": closest, "total": next(numbers), "gone": gone}


async def near_limit(cluster: Cluster, *, day: Days = (), limit: Limit = 100) -> Answer:
    """Most clicks first: those past half the threshold on an ad, whom more clicks there would ban."""
    parts = await cluster.gather(near_users_part, day, limit)
    rows = nsmallest(limit, (row for part in parts for row in part["rows"]), key=_order)
    gone = sorted({name for part in parts for name in part["gone"]})
    return {
        "near_limit": rows,
        "more": sum(part["total"] for part in parts) - len(rows),
        "threshold": cluster.settings.ban_threshold,
        **detail_gone(gone, "adflow cannot tell who was near the limit then"),
    }


def _near(view: View, day: str) -> Iterator[dict[str, Any]]:
    threshold = view.settings.ban_threshold
    watched = view.rows(WATCHED).scan(day)
    while keys := [key for key, _ in islice(watched, _LOAD_ROWS)]:
        ban_states = view.rows(USERS).load({split_key(key)[1] for key in keys})
        for key, (clicks, *_) in view.rows(USER_ADS).load(keys).items():
            _, user, ad = split_key(key)
            ban_state = BanState(**ban_states.get(user, {}))
            can_offend = is_offence(user, threshold + 1, threshold) and ban_state.ban_day([day]) == day
            if (
                can_offend
                and is_valid(day, ban_state.banned_from)
                and watched_from(threshold) <= clicks <= threshold
            ):
                yield {"user": user, "day": day, "ad": ad, "clicks": clicks, "left": threshold - clicks}


def _order(row: dict[str, Any]) -> tuple[Any, ...]:
    return -row["clicks"], id_order(row["user"]), row["day"], id_order(row["ad"])
