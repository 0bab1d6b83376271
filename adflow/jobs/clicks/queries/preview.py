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
from adflow.jobs.clicks.store import Clicks
from adflow.jobs.clicks.verdict import Action, BanState, is_valid, standing_on


async def preview(cluster: Cluster, *, user: User) -> Answer:
    return {"preview": await cluster.ask(shard_of(user, cluster.settings.partitions), preview_part, user)}


def preview_part(view: View, user: str) -> list[Answer]:
    states = {action: _state_after(view, user, action) for action in get_args(Action)}
    days = read_day_states(view, "screen")
    # By action, and by whether the clicks become valid.
    moved: Counter[tuple[str, bool]] = Counter()
    for stored in (Clicks(view.shard, day) for day, state in days.items() if state == "open"):
        for clicks in stored.of_users([user], ["user"]):
            for _, marking, count in stored.tally(clicks):
                for action, state in states.items():
                    if gain := marking.gain(standing_on(stored.day, state.banned_from, state.allowed)):
                        moved[action, gain > 0] += count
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
