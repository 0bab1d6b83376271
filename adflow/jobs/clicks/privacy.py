"""What forgetting a user deletes of their clicks, and what it must leave."""

from collections.abc import Collection, Iterator

from adflow.engine.access.forget import Remnant, erase_rows, user_of
from adflow.engine.batch import Batch
from adflow.engine.state.shard import View
from adflow.jobs.clicks.listing import kept_topic
from adflow.jobs.clicks.store import Clicks, stored_days
from adflow.jobs.clicks.tables import COMMANDS, EVIDENCE, USERS


def _erase_evidence(batch: Batch, users: Collection[str], after: str) -> tuple[list[str], str]:
    """`keep_evidence` adds no more for the days that are still open."""
    rows, after = erase_rows(batch, EVIDENCE, users, after)
    return [user_of(EVIDENCE, key) for key in rows], after


ERASERS = {"evidence": _erase_evidence}


def remains(view: View, user: str) -> Iterator[Remnant]:
    if days := [day for day in stored_days(view) if list(Clicks(view.shard, day).of_users([user], ["user"]))]:
        yield Remnant("The clicks of open days, with any IP and agent, and what rules noted of them", days)
    if view.rows(USERS).get(user) or any(view.rows(COMMANDS).scan(user)):
        yield Remnant(
            "The ban state, offences and commands, and a ban's copy in Redis and MySQL",
            until="for good, since verdicts rest on them",
        )
    if view.settings.keep_clicks:
        until = f"for about {view.settings.history_days:g} days after their day closes"
        yield Remnant(f"Any clicks in the topic {kept_topic(view.settings)}", until=until)
