"""What another threshold would do to the open days. It changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import merge, nsmallest
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any

from pydantic import Field

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Limit
from adflow.engine.ranking import id_order, top
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key, shard_of, split_key
from adflow.errors import UnavailableError
from adflow.jobs.clicks.areas import areas_of
from adflow.jobs.clicks.blacklist import ban_state_of, offence_days
from adflow.jobs.clicks.click import PROVINCE
from adflow.jobs.clicks.queries.days import days, open_days_of
from adflow.jobs.clicks.queries.top import name_ranking
from adflow.jobs.clicks.rules.rejudging import is_judged
from adflow.jobs.clicks.rules.versions import Versions
from adflow.jobs.clicks.tables import JUDGED_BY, OFFENCES, PROVINCE_ADS, USER_ADS, WATCHED
from adflow.jobs.clicks.user_ads import CLICKS, SCAN_ROWS, UserRows, clicks_of, verdicts_of
from adflow.jobs.clicks.verdict import is_offence, standing_on, watched_from
from adflow.jobs.clicks.wording import detail_gone

_MAX_THRESHOLD = 10**12
# One call to a shard reads about this many rows, so that it ends within the timeout between workers.
_STEP_ROWS = 50_000
# Judging a user again, and looking up a watched row, take about as long as reading this many rows.
_USER_ROWS, _WATCHED_ROWS = 20, 4
_CHANGES = ("banned", "freed", "earlier", "later")


async def what_if(
    cluster: Cluster,
    *,
    threshold: Annotated[int, Field(ge=0, le=_MAX_THRESHOLD, description="The threshold to try.")],
    limit: Limit = DEFAULT_LIMIT,
) -> Answer:
    """`changes` counts every user. `users` lists the first `limit`, most clicks on one ad first."""
    users: list[dict[str, Any]] = []
    changes = dict.fromkeys(_CHANGES, 0)
    # The change in valid clicks, by day and then by province and ad.
    gains: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for shard in range(cluster.settings.partitions):
        after: str | None = ""
        while after is not None:
            part: dict[str, Any] | None = await cluster.ask(shard, changed_bans_part, threshold, after)
            if part is None:
                raise UnavailableError(
                    "the open days are being judged by a new threshold or new rules; ask again soon"
                )
            await _add_gains(cluster, shard, part["users"], gains)
            for user in part["users"]:
                changes[user["change"]] += 1
            users = nsmallest(limit, users + part["users"], key=lambda u: (-u["clicks"], id_order(u["user"])))
            after = part["after"]
    calendar = await days(cluster)
    open_days = [row for row in calendar["days"] if not row["final"]]
    gone = sorted([*calendar["expired"], *(row["day"] for row in calendar["days"] if row["final"])])
    return {
        "what_if": {
            "threshold": threshold,
            "current_threshold": cluster.settings.ban_threshold,
            "changes": changes,
            "users": users,
            "more_users": sum(changes.values()) - len(users),
            "days": [
                {"day": d["day"], "valid": d["valid"], "valid_after": d["valid"] + gains[d["day"]].total()}
                for d in open_days
            ],
            "top": [row for d in open_days for row in await _moves(cluster, d["day"], gains[d["day"]])],
            **detail_gone(gone, "no other threshold can be tried on them"),
        }
    }


def changed_bans_part(view: View, threshold: int, after: str) -> dict[str, Any] | None:
    """The next users beyond `after` whose ban would change, or None while the open days are judged again."""
    judged = view.rows(JUDGED_BY).get("screen")
    if judged is None or judged["after"] is not None or not is_judged(view):
        return None
    open_days = set(open_days_of(view))
    lowest = min(threshold, judged["threshold"])
    # Only a row over the lower threshold can change a ban. If all such rows are watched, no other is read.
    table = WATCHED if lowest + 1 >= watched_from(judged["threshold"]) else USER_ADS
    # Each call starts a scan on every day, so with many days it goes further, to make up for that.
    users, budget = [], max(_STEP_ROWS, 2 * SCAN_ROWS * len(open_days))
    for user, rows in groupby(
        merge(*(_by_user(view, table, day, after) for day in open_days)), itemgetter(0)
    ):
        # The user's most clicks on one ad, by day. A bot's rows may not fit in memory, so none is kept.
        peaks: dict[str, int] = {}
        for _, day, key, row in rows:
            budget -= 1 if table is USER_ADS else _WATCHED_ROWS
            clicks = (row if table is USER_ADS else view.rows(USER_ADS).get(key, [0]))[CLICKS]
            if clicks and is_offence(user, clicks, lowest):
                peaks[day] = max(clicks, peaks.get(day, 0))
        if peaks:
            budget -= _USER_ROWS
            if change := _judge(view, user, peaks, open_days, threshold):
                users.append(change)
        if budget <= 0:
            return {"users": users, "after": user}
    return {"users": users, "after": None}


def _by_user(view: View, table: Table, day: str, after: str) -> Iterator[tuple[str, str, str, Any]]:
    """One day's rows of the users beyond `after`, as (user, day, key, row)."""
    rows = view.rows(table).scan(day, after=after and join_key(day, after) + "\n")
    return ((split_key(key)[1], day, key, row) for key, row in rows)


def _judge(
    view: View, user: str, peaks: dict[str, int], open_days: set[str], threshold: int
) -> dict[str, Any] | None:
    """How the user's ban would change, if at all."""
    ban_state = ban_state_of(view, user)
    offended = sorted(day for day, clicks in peaks.items() if is_offence(user, clicks, threshold))
    # Offences on final days, and those against a rule, stand whatever the threshold is.
    standing = offence_days(view, user, ban_state, {OFFENCES: open_days}) if ban_state.banned_from else ()
    before, after = ban_state.banned_from, ban_state.ban_day(merge(offended, standing))
    if before == after:
        return None
    if before and after:
        change = "earlier" if after < before else "later"
    else:
        change = "banned" if after else "freed"
    return {"user": user, "change": change, "clicks": max(peaks.values()), "day": before, "day_after": after}


async def _add_gains(
    cluster: Cluster, shard: int, users: list[dict[str, Any]], gains: dict[str, Counter[str]]
) -> None:
    """Add to `gains` what the users' new bans would do to the valid clicks, and give each user their sum."""
    bans = {user["user"]: (user["day"], user["day_after"]) for user in users}
    by_user: Counter[str] = Counter()
    after = "" if users else None
    while after is not None:
        part: dict[str, Any] = await cluster.ask(shard, gains_part, bans, after)
        for day, gain in part["by_day"].items():
            gains[day].update(gain)
        by_user.update(part["by_user"])
        after = part["after"]
    for user in users:
        user["valid_change"] = by_user[user["user"]]


def gains_part(view: View, bans: dict[str, tuple[str | None, str | None]], after: str) -> dict[str, Any]:
    """The change in valid clicks over the users' next rows. `bans` gives each one's ban day now and then."""
    first_days = {user: min(filter(None, ban_days)) for user, ban_days in bans.items()}
    rows = UserRows(view, open_days_of(view), first_days, after, _STEP_ROWS)
    by_day: defaultdict[str, Counter[str]] = defaultdict(Counter)
    by_user: Counter[str] = Counter()
    versions = Versions(view)
    for key, row in rows:
        day, user, ad, *_ = split_key(key)
        _, would_be_banned_from = bans[user]
        then = verdicts_of(versions, row, standing_on(day, would_be_banned_from, is_allowed=False))
        for click, old, new in zip(clicks_of(key, row), verdicts_of(versions, row), then, strict=True):
            if gain := new.is_valid - old.is_valid:
                by_day[day][join_key(click[PROVINCE], ad)] += gain
                by_user[user] += gain
    return {"by_day": by_day, "by_user": by_user, "after": rows.after}


def moved_leaders_part(view: View, day: str, provinces: list[str], gain: dict[str, int]) -> dict[str, Any]:
    """For the provinces and their areas: the leaders among this shard's ads, without the gain and with it."""
    areas, size = areas_of(view), view.settings.top_n
    leaders = {}
    for area in {areas.area_of(province) for province in provinces}:
        area_now: Counter[str] = Counter()
        area_then: Counter[str] = Counter()
        for province in areas.provinces_of(area):
            rows = view.rows(PROVINCE_ADS).scan(day, province)
            now = {split_key(key)[-1]: gross - invalid for key, (gross, invalid) in rows}
            then = {ad: clicks + gain.get(f"{province}\t{ad}", 0) for ad, clicks in now.items()}
            leaders[join_key("province", province)] = [top(now, size), top(then, size)]
            area_now.update(now)
            area_then.update(then)
        leaders[join_key("area", area)] = [top(area_now, size), top(area_then, size)]
    return leaders


async def _moves(cluster: Cluster, day: str, gain: Counter[str]) -> list[dict[str, Any]]:
    """The provinces and areas whose top ads would differ, in order or in clicks."""
    if not gain:
        return []
    shards, size = cluster.settings.partitions, cluster.settings.top_n
    by_shard: list[dict[str, int]] = [{} for _ in range(shards)]
    for key, clicks in gain.items():
        by_shard[shard_of(split_key(key)[1], shards)][key] = clicks
    provinces = sorted({split_key(key)[0] for key in gain})
    parts = [await cluster.ask(s, moved_leaders_part, day, provinces, own) for s, own in enumerate(by_shard)]
    moves = []
    for key in sorted({key for part in parts for key in part}):
        by, place = split_key(key)
        now, then = (
            top(dict(ad for part in parts if key in part for ad in part[key][side]), size) for side in (0, 1)
        )
        if now != then:
            rankings = {"ads": name_ranking(now), "ads_after": name_ranking(then)}
            reordered = [ad for ad, _ in now] != [ad for ad, _ in then]
            moves.append({"day": day, "by": by, "place": place, **rankings, "reordered": reordered})
    return moves
