"""What another threshold would do to the open days. It changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import merge, nsmallest
from itertools import groupby
from operator import itemgetter
from typing import Any

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import MAX_PAGE_ROWS, PAGE_ROWS
from adflow.engine.queries.parameters import Answer, check_number
from adflow.engine.ranking import id_order, top
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key, shard_of, split_key
from adflow.errors import UnavailableError
from adflow.jobs.clicks.blacklist import ban_state_of, offence_days
from adflow.jobs.clicks.queries.days import days, open_days_of
from adflow.jobs.clicks.queries.places import areas_of
from adflow.jobs.clicks.queries.top import name_ranking
from adflow.jobs.clicks.tables import JUDGED_BY, PROVINCE_ADS, USER_ADS, WATCHED
from adflow.jobs.clicks.verdict import is_offence, is_valid, watched_from

_MAX_THRESHOLD = 10**12
# A probe reads about this many rows and hands back, so that no call outlasts a timeout between workers.
_STEP_ROWS = 50_000
# Judging one user again costs about as much as reading this many rows.
_USER_ROWS = 20
_CHANGES = ("banned", "freed", "earlier", "later")


async def what_if(cluster: Cluster, *, threshold: int | str, limit: int | str = PAGE_ROWS) -> Answer:
    """`changes` counts every user. `users` lists the first `limit`, most clicks on one ad first."""
    threshold = check_number("threshold", threshold, 0, _MAX_THRESHOLD)
    size = check_number("limit", limit, 1, MAX_PAGE_ROWS)
    users: list[dict[str, Any]] = []
    changes = dict.fromkeys(_CHANGES, 0)
    # The change in valid clicks, by day and then by province and ad.
    gains: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for shard in range(cluster.settings.partitions):
        after: str | None = ""
        while after is not None:
            part: dict[str, Any] | None = await cluster.ask(shard, rejudged_part, threshold, after)
            if part is None:
                raise UnavailableError("the open days are being judged by a new threshold; ask again soon")
            for user in part["users"]:
                changes[user["change"]] += 1
            users = nsmallest(size, users + part["users"], key=lambda u: (-u["clicks"], id_order(u["user"])))
            for day, gain in part["gains"].items():
                gains[day].update(gain)
            after = part["after"]
    open_days = [row for row in (await days(cluster))["days"] if not row["final"]]
    return {
        "what_if": {
            "threshold": threshold,
            "current_threshold": cluster.settings.ban_threshold,
            "changes": changes,
            "users": users,
            "days": [
                {"day": d["day"], "valid": d["valid"], "valid_after": d["valid"] + gains[d["day"]].total()}
                for d in open_days
            ],
            "top": [row for d in open_days for row in await _moves(cluster, d["day"], gains[d["day"]])],
        }
    }


def rejudged_part(view: View, threshold: int, after: str) -> dict[str, Any] | None:
    """The next users beyond `after` whose ban would change, and what that would do to the valid clicks."""
    judged = view.rows(JUDGED_BY).get("screen")
    if judged is None or judged["after"] is not None:
        return None
    open_days = open_days_of(view)
    lowest = min(threshold, judged["threshold"])
    # Only a row over the lower threshold can change a verdict, and the watch list may hold all of those.
    table = WATCHED if lowest + 1 >= watched_from(judged["threshold"]) else USER_ADS
    users, budget, last = [], _STEP_ROWS, None
    gains: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for user, group in groupby(merge(*(_by_user(view, table, d, after) for d in open_days)), itemgetter(0)):
        # The user's most clicks on one ad, by day. A bot's rows may not fit in memory, so none is kept.
        peaks: dict[str, int] = {}
        for _, key, row in group:
            budget -= 1
            clicks = (row if table is USER_ADS else view.rows(USER_ADS).get(key, [0]))[0]
            if clicks and is_offence(clicks, lowest):
                day = split_key(key)[0]
                peaks[day] = max(clicks, peaks.get(day, 0))
        if peaks and (change := _rejudge(view, user, peaks, open_days, threshold)):
            change["valid_change"] = _add_gains(view, user, open_days, change["day_after"], gains)
            users.append(change)
            budget -= _USER_ROWS
        if budget <= 0:
            last = user
            break
    return {"users": users, "gains": gains, "after": last}


def _by_user(view: View, table: Table, day: str, after: str) -> Iterator[tuple[str, str, Any]]:
    rows = view.rows(table).scan(day, after=after and join_key(day, after) + "\n")
    return ((key.split("\t", 2)[1], key, row) for key, row in rows)


def _rejudge(
    view: View, user: str, peaks: dict[str, int], open_days: list[str], threshold: int
) -> dict[str, Any] | None:
    ban_state = ban_state_of(view, user)
    offended = {day for day, clicks in peaks.items() if is_offence(clicks, threshold)}
    if ban_state.banned_from:
        offended |= {day for day in offence_days(view, user) if day not in open_days}
    before, after = ban_state.banned_from, ban_state.ban_day(sorted(offended))
    if before == after:
        return None
    if before and after:
        change = "earlier" if after < before else "later"
    else:
        change = "banned" if after else "freed"
    return {"user": user, "change": change, "clicks": max(peaks.values()), "day": before, "day_after": after}


def _add_gains(
    view: View, user: str, open_days: list[str], banned_from: str | None, gains: dict[str, Counter[str]]
) -> int:
    """Add what the new verdict would do to the user's valid clicks, and give its sum."""
    total = 0
    for day in open_days:
        for key, (_, valid, entries) in view.rows(USER_ADS).scan(day, user):
            if sign := is_valid(day, banned_from) - valid:
                ad = split_key(key)[2]
                for _, province, _, clicks in entries:
                    gains[day][join_key(province, ad)] += sign * clicks
                    total += sign * clicks
    return total


def moved_leaders_part(view: View, day: str, provinces: list[str], gain: dict[str, int]) -> dict[str, Any]:
    """For the provinces and their areas: the leaders among this shard's ads, without the gain and with it."""
    areas, size = areas_of(view), view.settings.top_n
    leaders = {}
    for area in {areas.area_of(province) for province in provinces}:
        in_area: list[Counter[str]] = [Counter(), Counter()]
        for province in areas.provinces_of(area):
            now = {split_key(key)[2]: g - i for key, (g, i) in view.rows(PROVINCE_ADS).scan(day, province)}
            then = {ad: clicks + gain.get(f"{province}\t{ad}", 0) for ad, clicks in now.items()}
            leaders[join_key("province", province)] = [top(now, size), top(then, size)]
            in_area[0].update(now)
            in_area[1].update(then)
        leaders[join_key("area", area)] = [top(clicks, size) for clicks in in_area]
    return leaders


async def _moves(cluster: Cluster, day: str, gain: Counter[str]) -> list[dict[str, Any]]:
    """The places whose top ads would differ, in order or in clicks."""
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
