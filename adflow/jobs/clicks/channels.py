"""What the click job's agents send each other."""

from typing import Any, NamedTuple, NotRequired, TypedDict

from adflow.engine.channel import Channel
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


class Rekeyed(NamedTuple):
    """What a frame of rekeyed clicks is about."""

    # The rule's number, as text.
    key: str
    version: int
    # Whether the clicks were stored before that version came, so that it judges them as a backfill.
    is_backfill: bool
    # The part of the rule that counts.
    rule: dict[str, Any]
    # How often the day had been cleared.
    clears: int = 0


# To shard 0: a request to apply a file, and then its parts as (the request's id, index, text).
RULE_REQUESTS: Channel[dict[str, Any]] = Channel("rulebook", "requests")
FILE_PARTS: Channel[tuple[str, int, str]] = Channel("rulebook", "parts")
# To every shard: the parts as (version, index, text), and then the row of `rule_versions`.
VERSION_PARTS: Channel[tuple[int, int, str]] = Channel("screen", "version_parts")
VERSIONS: Channel[dict[str, Any]] = Channel("screen", "versions")
# The same for the ads, and what shard 0 knows of ADFLOW_ADS: see `pricing.last_watched`.
ADS_PARTS: Channel[tuple[int, int, str]] = Channel("count", "ads_parts")
ADS_VERSIONS: Channel[dict[str, Any]] = Channel("count", "ads_versions")
ADS_WATCHED: Channel[dict[str, Any]] = Channel("count", "ads_watched")
# From a worker to its own shards. An item is a day that may close, since ADFLOW_ADS is in force.
ADS_LOOKED: Channel[str] = Channel("route", "ads_looked")

# To the shard of the user: frames of clicks (see `click.py`), about how often their day has been cleared.
CLICKS: Channel[int | None] = Channel("screen", "click_frames")
COMMANDS: Channel[Command] = Channel("screen", "commands")

# To the shard of a rule's key: frames about a `Rekeyed`, with the fields that the rule counts, and each
# click's shard and number as `home` and `click`.
REKEYED: Channel[tuple[Any, ...]] = Channel("judge", "rekeyed_frames")
# Back to the user's shard: frames of `click`, about the rule's number, whether they are a backfill, and
# how often the day has been cleared.
MARKS: Channel[tuple[Any, ...]] = Channel("mark", "mark_frames")

# To the shard of the ad: frames of ad, province, city, minute, reason ("" for a valid click) and any
# publisher and cost. `clicks` is 1 for a click that is counted so, and -1 for one that no longer is.
CHANGES: Channel[None] = Channel("count", "changes")
# On the same shard. An item is ((ad, minute), clicks), which are negative where clicks are restored.
GROSS_BY_MINUTE: Channel[tuple[tuple[str, int], int]] = Channel("trend", "gross")
INVALID_BY_MINUTE: Channel[tuple[tuple[str, int], int]] = Channel("trend", "invalid")

# To the shard of the day. An item is (the key of a place, the sender's shard, its top [ad, clicks] there).
LEADERS: Channel[tuple[str, int, list[Any]]] = Channel("rank", "leaders")
# An item is the gross and invalid clicks that a round has added to the day.
TOTALS: Channel[tuple[int, int]] = Channel("rank", "totals")
# An item is the version of the rules under which the day has closed.
FINAL_VERSION: Channel[int] = Channel("rank", "version")
