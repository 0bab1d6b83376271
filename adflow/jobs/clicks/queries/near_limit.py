"""The users who are closest to a ban on the open days."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Days, Limit
from adflow.engine.queries.sorting import Leaders, Offset, Order, Sort, leaders, order_by, sorted_page
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.jobs.clicks.tables import USERS, WATCHED
from adflow.jobs.clicks.verdict import BanState, is_offence, is_valid, watched_from
from adflow.jobs.clicks.wording import detail_gone

_LOAD_ROWS = 1000


async def near_limit(
    cluster: Cluster, *, day: Days = (), sort: Sort = None, offset: Offset = 0, limit: Limit = 100
) -> Answer:
    """Most clicks first: those past half the threshold on an ad, whom more clicks there would ban."""
    order = order_by(sort or "-clicks", ["user", "day", "ad"], ["clicks"], offset, limit)
    parts = await cluster.gather(leading_near_users_part, day, order)
    rows, paging = sorted_page([near for near, _ in parts], order)
    gone = sorted({name for _, names in parts for name in names})
    return {
        "near_limit": rows,
        **paging,
        "threshold": cluster.settings.ban_threshold,
        **detail_gone(gone, "adflow cannot tell who was near the limit then"),
    }


def leading_near_users_part(view: View, days: Sequence[str], order: Order) -> tuple[Leaders, list[str]]:
    """It also gives the days whose detail is gone."""
    states = {
        name: state for name, state in read_day_states(view, "screen").items() if name in days or not days
    }
    rows = (row for name, state in states.items() if state == "open" for row in _near(view, name))
    return leaders(rows, order), [name for name, state in states.items() if state != "open"]


def _near(view: View, day: str) -> Iterator[dict[str, Any]]:
    threshold = view.settings.ban_threshold
    watched = view.rows(WATCHED).scan(day)
    while page := dict(islice(watched, _LOAD_ROWS)):
        ban_states = view.rows(USERS).load({split_key(key)[1] for key in page})
        for key, (clicks, _) in page.items():
            _, user, ad = split_key(key)
            ban_state = BanState(**ban_states.get(user, {}))
            can_offend = is_offence(user, threshold + 1, threshold) and ban_state.ban_day([day]) == day
            if (
                can_offend
                and is_valid(day, ban_state.banned_from)
                and watched_from(threshold) <= clicks <= threshold
            ):
                yield {"user": user, "day": day, "ad": ad, "clicks": clicks, "left": threshold - clicks}
