"""What a ban, an unban or an allow would do to one user's clicks, if it were given now."""

from collections import Counter
from typing import get_args

from adflow.engine.days.dates import day_of
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer
from adflow.engine.state.shard import View
from adflow.engine.state.table import shard_of
from adflow.jobs.clicks.blacklist import ban_state_of, offence_days
from adflow.jobs.clicks.queries.why import User
from adflow.jobs.clicks.rules.versions import Versions
from adflow.jobs.clicks.tables import USER_ADS
from adflow.jobs.clicks.user_ads import verdicts_of
from adflow.jobs.clicks.verdict import Action, BanState, is_valid, standing_on


async def preview(cluster: Cluster, *, user: User) -> Answer:
    return {"preview": await cluster.ask(shard_of(user, cluster.settings.partitions), preview_part, user)}


def preview_part(view: View, user: str) -> list[Answer]:
    states = {action: _state_after(view, user, action) for action in get_args(Action)}
    days, versions = read_day_states(view, "screen"), Versions(view)
    # By action, and by whether the clicks become valid.
    moved: Counter[tuple[str, bool]] = Counter()
    for day in (day for day, state in days.items() if state == "open"):
        for _, row in view.rows(USER_ADS).scan(day, user):
            now = verdicts_of(versions, row)
            for action, state in states.items():
                then = verdicts_of(versions, row, standing_on(day, state.banned_from, state.allowed))
                moved.update(
                    (action, b.is_valid) for a, b in zip(now, then, strict=True) if a.is_valid != b.is_valid
                )
    before, closed = ban_state_of(view, user).banned_from, [day for day in days if days[day] == "closed"]
    return [
        {
            "action": action,
            "banned_from": state.banned_from,
            "taken_back": moved[action, False],
            "restored": moved[action, True],
            "final_days": [
                day for day in closed if is_valid(day, before) != is_valid(day, state.banned_from)
            ],
        }
        for action, state in states.items()
    ]


def _state_after(view: View, user: str, action: Action) -> BanState:
    state = ban_state_of(view, user)
    state.apply_command(action, day_of(view.now_ms, view.settings.zone), None)
    state.banned_from = state.ban_day(offence_days(view, user, state))
    return state
