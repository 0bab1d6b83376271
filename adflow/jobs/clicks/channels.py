"""What the click job's agents send each other."""

from typing import Any, NotRequired, TypedDict

from adflow.engine.channel import Channel
from adflow.formats.schema import Row
from adflow.jobs.clicks.verdict import Action


class Command(TypedDict):
    """An operator's command for one user."""

    # A repeat of an id for the same user does nothing.
    id: str
    user: str
    action: Action
    reason: str
    time_ms: int
    # The first day of a ban; by default the day of `time_ms`.
    day: NotRequired[str | None]
    # Leave a user as they are who is on the blacklist, or has left it since `time_ms`.
    unless_banned: NotRequired[bool]
    # With `unless_banned`: do apply the ban to a user who is banned only from a later day.
    move_earlier: NotRequired[bool]
    # "mysql" for a row that was inserted into `black_list`. By default, "operator".
    source: NotRequired[str]


# To the shard of the user.
CLICKS: Channel[Row] = Channel("screen", "clicks")
COMMANDS: Channel[Command] = Channel("screen", "commands")

# To the shard of the ad, as sums, so that a hot ad costs one item per city or minute. An invalid sum is
# negative when clicks are restored. An item is (the key of ad, province and city; clicks).
GROSS_BY_CITY: Channel[tuple[str, int]] = Channel("count", "gross")
INVALID_BY_CITY: Channel[tuple[str, int]] = Channel("count", "invalid")
# An item is ((ad, minute), clicks).
GROSS_BY_MINUTE: Channel[tuple[tuple[str, int], int]] = Channel("trend", "gross")
INVALID_BY_MINUTE: Channel[tuple[tuple[str, int], int]] = Channel("trend", "invalid")

# To the shard of the day. An item is (the key of a place, the sender's shard, its top [ad, clicks] there).
LEADERS: Channel[tuple[str, int, list[Any]]] = Channel("rank", "leaders")
# An item is the gross and invalid clicks that a round has added to the day.
TOTALS: Channel[tuple[int, int]] = Channel("rank", "totals")
