"""What another threshold would do to the open days. It changes nothing."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from heapq import merge, nsmallest
from typing import Annotated, Any

from pydantic import Field

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Limit
from adflow.engine.ranking import id_order, top
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.errors import UnavailableError
from adflow.jobs.clicks.areas import areas_of
from adflow.jobs.clicks.blacklist import ban_state_of, offence_days
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.queries.days import days, open_days_of
from adflow.jobs.clicks.queries.top import name_ranking
from adflow.jobs.clicks.store import Clicks
from adflow.jobs.clicks.tables import OFFENCES, PROVINCE_ADS, WATCHED
from adflow.jobs.clicks.verdict import is_offence, standing_on, watched_from
from adflow.jobs.clicks.wording import detail_gone
from adflow.lazy import pl

_MAX_THRESHOLD = 10**12
# Where every pair has to be counted, one call to a shard takes the users of about so many clicks.
_STEP_ROWS = 500_000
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
        share = [0, 0]
        while share[0] < max(1, share[1]):
            part: dict[str, Any] = await cluster.ask(shard, changed_bans_part, threshold, *share)
            for day, gain in part["gains"].items():
                gains[day].update(gain)
            for user in part["users"]:
                changes[user["change"]] += 1
            users = nsmallest(limit, users + part["users"], key=lambda u: (-u["clicks"], id_order(u["user"])))
            share = [share[0] + 1, part["shares"]]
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


def changed_bans_part(view: View, threshold: int, share: int, shares: int) -> dict[str, Any]:
    """The users in a share whose ban would change. The first call gives 0 `shares`, and is told them."""
    if not is_judged(view):
        raise UnavailableError(
            "the open days are being judged by a new threshold or new rules; ask again soon"
        )
    days = [Clicks(view.shard, day) for day in open_days_of(view)]
    # Only a pair over the lower threshold can change a ban. If all such pairs are watched, no click is read.
    lowest = min(threshold, view.settings.ban_threshold)
    is_watched = lowest + 1 >= watched_from(view.settings.ban_threshold)
    shares = shares or (1 if is_watched else sum(stored.rows for stored in days) // _STEP_ROWS + 1)
    # Each user's most clicks on one ad, by day.
    peaks: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for stored in days:
        for user, clicks in (
            _watched(view, stored.day) if is_watched else _pairs(stored, lowest, share, shares)
        ):
            if is_offence(user, clicks, lowest):
                peaks[user][stored.day] = max(clicks, peaks[user].get(stored.day, 0))
    open_days = {stored.day for stored in days}
    users = {
        user: change for user in peaks if (change := _judge(view, user, peaks[user], open_days, threshold))
    }
    gains = {stored.day: _gains(stored, users) for stored in days if users}
    return {"users": list(users.values()), "gains": gains, "shares": shares}


def _watched(view: View, day: str) -> Iterable[tuple[str, int]]:
    return ((split_key(key)[1], clicks) for key, (clicks, _) in view.rows(WATCHED).scan(day))


def _pairs(stored: Clicks, lowest: int, share: int, shares: int) -> Iterable[tuple[str, int]]:
    blocks = [block.filter(pl.col("user").hash() % shares == share) for block in stored.read(["user", "ad"])]
    if not blocks:
        return ()
    return pl.concat(blocks).group_by("user", "ad").len().filter(pl.col("len") > lowest).drop("ad").rows()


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
    days = {"day": before, "day_after": after}
    return {"user": user, "change": change, "clicks": max(peaks.values()), **days, "valid_change": 0}


def _gains(stored: Clicks, users: dict[str, dict[str, Any]]) -> Counter[str]:
    """What the new bans would do to the valid clicks, by province and ad. Each user is given their sum."""
    gains: Counter[str] = Counter()
    for clicks in stored.of_users(users, ["user", "province", "ad"]):
        for (user, *place), marking, count in stored.tally(clicks, "user", "province", "ad"):
            if gain := count * marking.gain(
                standing_on(stored.day, users[user]["day_after"], is_allowed=False)
            ):
                gains[join_key(*place)] += gain
                users[user]["valid_change"] += gain
    return gains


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
