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
    # It comes from a list of users, so it skips one who is allowed, and bans no id that many people share.
    bulk: NotRequired[bool]
    # "mysql" for a row that was inserted into `black_list`. By default, "operator".
    source: NotRequired[str]
    # The name of the token that it was given with.
    actor: NotRequired[str | None]


class RuleRequest(TypedDict):
    """An operator's request to apply a rules file. The file follows in `parts` parts."""

    id: str
    reason: str
    time_ms: int
    actor: str | None
    digest: str
    # The name, mode and digest of each.
    rules: list[dict[str, Any]]
    parts: int


# (ad, publisher, reason, clicks, those that have a cost, their cost in millionths). The cost is text, since
# JSON's numbers cannot hold every sum.
Tally = tuple[str, str, str, int, int, str]

# To shard 0. An item of FILE_PARTS is (the request's id, the part's index, its text).
RULE_REQUESTS: Channel[RuleRequest] = Channel("rulebook", "requests")
FILE_PARTS: Channel[tuple[str, int, str]] = Channel("rulebook", "parts")
# To every shard: the parts as (version, index, text), and then the row of `rule_versions`.
VERSION_PARTS: Channel[tuple[int, int, str]] = Channel("screen", "version_parts")
VERSIONS: Channel[dict[str, Any]] = Channel("screen", "versions")

# To the shard of a rule's key, and back to that of the user. An item is (the rule, the cause, some clicks):
# see `rules/judging.py`.
SIGHTINGS: Channel[tuple[list[Any], int, list[Any]]] = Channel("judge", "sightings")
MARKS: Channel[tuple[list[Any], int, list[str]]] = Channel("mark", "marks")

# To the shard of the user.
CLICKS: Channel[Row] = Channel("screen", "clicks", is_packed=True)
COMMANDS: Channel[Command] = Channel("screen", "commands")

# To the shard of the ad, as sums, so that a hot ad costs one item per city or minute. An invalid sum is
# negative when clicks are restored. An item is (the key of ad, province and city; clicks).
GROSS_BY_CITY: Channel[tuple[str, int]] = Channel("count", "gross_by_city")
INVALID_BY_CITY: Channel[tuple[str, int]] = Channel("count", "invalid_by_city")
TALLIES: Channel[Tally] = Channel("count", "tallies")
# Format 1 sent the same sums by city, and no tallies.
GROSS_OF_FORMAT_1: Channel[tuple[str, int]] = Channel("count", "gross")
INVALID_OF_FORMAT_1: Channel[tuple[str, int]] = Channel("count", "invalid")
# An item is ((ad, minute), clicks).
GROSS_BY_MINUTE: Channel[tuple[tuple[str, int], int]] = Channel("trend", "gross")
INVALID_BY_MINUTE: Channel[tuple[tuple[str, int], int]] = Channel("trend", "invalid")

# To the shard of the value. An item is (a user, IP or publisher; the rule; the field; clicks marked).
MARKED_BY_VALUE: Channel[tuple[str, str, str, int]] = Channel("count", "marked")

# To the shard of the day. An item is (the key of a place, the sender's shard, its top [ad, clicks] there).
LEADERS: Channel[tuple[str, int, list[Any]]] = Channel("rank", "leaders")
# An item is the gross and invalid clicks that a round has added to the day.
TOTALS: Channel[tuple[int, int]] = Channel("rank", "totals")
# An item is the version of the rules under which the day has closed.
FINAL_VERSION: Channel[int] = Channel("rank", "version")
