"""`what-if`: what another ban threshold would do to the open days, or other rules to any days.

A threshold moves only bans, so each shard looks at its users near it, and at their clicks. Other rules may
mark any click, so `trial.py` judges each day whole. Neither changes anything.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import date
from heapq import merge, nsmallest
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import Field

from adflow.engine.days.dates import name_days
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Limit
from adflow.engine.ranking import id_order, top
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.errors import UnavailableError
from adflow.jobs.clicks.api.days import days, name_ranking
from adflow.jobs.clicks.api.files import versions_part
from adflow.jobs.clicks.api.rule_file import Lists, Text, read_request
from adflow.jobs.clicks.api.rules import RuleFigures, figures, judging_part, modes_of
from adflow.jobs.clicks.api.scan import without_clicks
from adflow.jobs.clicks.api.shared import (
    ROUTES,
    DayFilter,
    DetailGone,
    FirstDay,
    LastDay,
    Month,
    Paged,
    RankedAd,
    Tally,
    day_range,
    detail_gone,
    local_query,
    open_days_of,
    pages,
    tally,
)
from adflow.jobs.clicks.api.trial import Trial
from adflow.jobs.clicks.blacklist import ban_state_of, offence_days
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.rules.file import MAX_REQUEST_BYTES
from adflow.jobs.clicks.rules.model import RESENT, RuleFile
from adflow.jobs.clicks.store import VERDICT_COLUMNS, Clicks
from adflow.jobs.clicks.tables import OFFENCES, PROVINCE_ADS, RULE_OFFENCES, USERS, WATCHED
from adflow.jobs.clicks.top import areas_of
from adflow.jobs.clicks.verdict import (
    ALLOWED,
    BanState,
    Verdict,
    is_offence,
    standing_on,
    verdict_of,
    watched_from,
)
from adflow.lazy import pl
from adflow.web.route import ConcurrencyLimit, Shape

_MAX_THRESHOLD = 10**12
# Where every pair has to be counted, one call to a shard takes the users of about so many clicks.
_STEP_ROWS = 500_000
_CHANGES = ("banned", "freed", "earlier", "later")
_STEP_USERS = 2000

_WHAT_IFS = ConcurrencyLimit("what-ifs", running=1, waiting=16, scans=True, wait_s=3)


# Another threshold.


class ChangeCounts(Shape):
    banned: int
    freed: int
    earlier: int
    later: int


class ChangedUser(Shape):
    user: str
    change: Literal["banned", "freed", "earlier", "later"]
    clicks: int
    day: date | None
    day_after: date | None
    valid_change: int


class ChangedDay(Shape):
    day: date
    valid: int
    valid_after: int


class ChangedRanking(Shape):
    day: date
    by: Literal["area", "province"]
    place: str
    ads: list[RankedAd]
    ads_after: list[RankedAd]
    reordered: bool


class Changes(DetailGone):
    threshold: int
    current_threshold: int
    changes: ChangeCounts
    users: list[ChangedUser]
    more_users: int
    days: list[ChangedDay]
    top: list[ChangedRanking]


class WhatIf(Shape):
    what_if: Changes


@ROUTES.get("/api/what-if", "What another threshold would change on the open days", WhatIf, limit=_WHAT_IFS)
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
    async for part in pages(cluster, changed_bans_part, threshold, start=(0, 0)):
        for day, gain in part["gains"].items():
            gains[day].update(gain)
        for user in part["users"]:
            changes[user["change"]] += 1
        users = nsmallest(limit, users + part["users"], key=lambda u: (-u["clicks"], id_order(u["user"])))
    calendar = await days(cluster)
    open_days = [row for row in calendar["days"] if not row["final"]]
    gone = sorted(calendar["expired"] + [row["day"] for row in calendar["days"] if row["final"]])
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


@local_query
def changed_bans_part(view: View, threshold: int, position: tuple[int, int]) -> Paged:
    """The users whose ban would change, of one share of this shard's users.

    `position` is that share and the number of shares. The first call passes (0, 0), and chooses the number.
    """
    share, shares = position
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
    after = (share + 1, shares) if share + 1 < shares else None
    return {"users": list(users.values()), "gains": gains}, after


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


@local_query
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


# Other rules.


class _Figures:
    """Counts of clicks by rule and by day, under one set of rules."""

    def __init__(self) -> None:
        self.marked, self.invalid = Counter[str](), Counter[str]()
        self.day_gross, self.day_invalid = Counter[str](), Counter[str]()

    def add(self, day: str, verdict: Verdict, clicks: int) -> None:
        self.marked.update(dict.fromkeys(verdict.marked, clicks))
        self.day_gross[day] += clicks
        if verdict.reason:
            self.invalid[verdict.reason] += clicks
            self.day_invalid[day] += clicks


class _Bans:
    """Each user's ban as it is, and as it would be if the trials gave the offences against rules."""

    def __init__(self) -> None:
        self.states: dict[str, BanState] = {}
        # Each user's days of offence, and by rule those whom it would ban.
        self._offences: defaultdict[str, list[str]] = defaultdict(list)
        self.by_rule: defaultdict[str, set[str]] = defaultdict(set)

    async def read(self, cluster: Cluster, final_days: list[str]) -> None:
        async for part in pages(cluster, ban_states_part, final_days):
            for user, row, offences in part:
                self.states[user], self._offences[user] = BanState(**row), offences

    def add(self, day: str, offenders: dict[str, set[str]]) -> None:
        for rule, users in offenders.items():
            for user in users:
                state = self.states.setdefault(user, BanState())
                if not state.allowed and day > state.forgiven_through:
                    self._offences[user].append(day)
                    self.by_rule[rule].add(user)

    def day_after(self, user: str) -> str | None:
        return self.states[user].ban_day(sorted(self._offences[user]))

    def standings(self, row: Answer) -> dict[str, int]:
        """Users' standings on a day under the tried rules. For a final day, just those that they change."""
        found = {}
        for user, state in self.states.items():
            after = standing_on(row["day"], self.day_after(user), state.allowed)
            if not row["final"] or after != standing_on(row["day"], state.banned_from, state.allowed):
                found[user] = after
        return found


class TriedDay(Tally):
    day: date
    valid_after: int
    invalid_after: int
    final: bool


class TriedBan(Shape):
    rule: str
    users: int
    """Those whom it would ban, of whom some may be banned already."""


class TriedRules(DetailGone):
    rules: list[RuleFigures]
    rules_now: list[RuleFigures]
    days: list[TriedDay]
    bans: list[TriedBan]
    """For each rule that bans."""
    banned: int
    """The users whom the rules would ban, and who are not banned now."""
    warnings: list[str]


@ROUTES.post(
    "/api/what-if",
    "What other rules would mark, on the open days or on any that are named",
    TriedRules,
    limit=_WHAT_IFS,
    role="read",
    max_body_bytes=MAX_REQUEST_BYTES,
)
async def what_if_rules(
    cluster: Cluster,
    *,
    text: Text,
    lists: Lists = None,
    day: DayFilter = (),
    month: Month = None,
    from_: FirstDay = None,
    to: LastDay = None,
) -> Answer:
    """`rules` are the figures under the file, and `rules_now` those of the same clicks as they stand.

    By default it takes the open days. A final day is tried only if it is named, alone or in a range.
    """
    file, warnings = await read_request(cluster, text, lists)
    from_, to = day_range(month, from_, to)
    covered = await days(cluster, day=day, from_=from_, to=to)
    is_named = bool(day or from_ or to)
    asked = [row for row in covered["days"] if is_named or not row["final"]]
    gone = await without_clicks(cluster, asked)
    shown = tried = [row for row in asked if row["day"] not in gone]
    if shown and any(rule.bans for rule in file.rules):
        # An offence on an earlier day makes the clicks of a later one invalid.
        earlier = [row for row in (await days(cluster, to=shown[-1]["day"]))["days"] if not row["final"]]
        tried = [row for _, row in sorted({row["day"]: row for row in earlier + shown}.items())]
    open_days = [row["day"] for row in tried if not row["final"]]
    version = await _require_settled(cluster, open_days)
    now, then, bans = await _try(cluster, file, tried, shown)
    await _require_settled(cluster, open_days, version)
    versions = sorted(
        {row.get("rules_version", 0) if row["final"] else version for row in shown} or {version}
    )
    modes = modes_of(await cluster.ask(0, versions_part, versions[::-1]))
    after = {user: bans.day_after(user) for user in bans.states}
    gone = sorted([*gone, *covered["expired"]]) if is_named else []
    return {
        "rules": figures({rule.name: rule.mode for rule in file.rules}, then.marked, then.invalid),
        "rules_now": figures(modes, now.marked, now.invalid),
        "days": [_compare(row, now, then) for row in shown],
        "bans": [
            {"rule": rule.name, "users": len(bans.by_rule[rule.name])} for rule in file.rules if rule.bans
        ],
        "banned": sum(bool(after[user] and not state.banned_from) for user, state in bans.states.items()),
        "warnings": warnings,
        "detail_gone": gone,
        "note": f"No rules can be tried on {name_days(gone)}, whose clicks are not kept." if gone else None,
    }


async def _require_settled(cluster: Cluster, open_days: list[str], expected: int | None = None) -> int:
    """The version in force. Raises UnavailableError if the open days' clicks are not all judged by it."""
    parts = await cluster.gather(judging_part)
    version = parts[0][0] if expected is None else expected
    if open_days and any(number != version or not is_judged for number, is_judged, _ in parts):
        raise UnavailableError("The open days are being judged by new rules; ask again soon")
    return version


async def _try(
    cluster: Cluster, file: RuleFile, tried: list[Answer], shown: list[Answer]
) -> tuple[_Figures, _Figures, _Bans]:
    """The figures of the `shown` days now and under the file. The other `tried` days only give offences."""
    now, then, bans = _Figures(), _Figures(), _Bans()
    await bans.read(cluster, [row["day"] for row in tried if row["final"]])
    names = [row["day"] for row in shown]

    def count(row: Answer, clicks: pl.DataFrame, standings: pl.DataFrame) -> None:
        standing = pl.col("standing")
        if len(standings):
            clicks = clicks.join(standings, on="user", how="left")
            kept = (standing == ALLOWED) & row["final"]
            standing = pl.when(kept).then(standing).otherwise(pl.coalesce("after", standing))
        sums = clicks.lazy().group_by("reason", "marked_by", "marks", standing).len()
        for reason, text, marks, after, size in sums.collect(engine="streaming").rows():
            marked = tuple(text.split(",")) if text else ()
            rules = [(rule.name, rule.mode) for place, rule in enumerate(file.rules) if marks >> place & 1]
            now.add(row["day"], Verdict(reason, marked), size)
            then.add(row["day"], verdict_of(rules, RESENT in marked, after), size)

    for row in tried:
        trial = Trial(cluster, row, [*VERDICT_COLUMNS, "user"])
        await trial.judge(file.rules if row["day"] in names else [rule for rule in file.rules if rule.bans])
        await off_loop(bans.add, row["day"], trial.offenders)
        if row["day"] in names:
            changed = await off_loop(bans.standings, row)
            standings = pl.DataFrame({"user": list(changed), "after": list(changed.values())})
            async for clicks in trial.clicks():
                await off_loop(count, row, clicks, standings)
    return now, then, bans


def _compare(row: Answer, now: _Figures, then: _Figures) -> dict[str, Any]:
    day = row["day"]
    gross, invalid_after = now.day_gross[day], then.day_invalid[day]
    after = {"valid_after": gross - invalid_after, "invalid_after": invalid_after}
    return {"day": day, **tally(gross, now.day_invalid[day]), **after, "final": row["final"]}


@local_query
def ban_states_part(view: View, final_days: list[str], after: str) -> Paged:
    """The next rows of `users`, each with its first offence that other rules would leave standing.

    Those rules replace the offences against rules on the open days, and on these final ones.
    """
    without, users = {RULE_OFFENCES: [*open_days_of(view), *final_days]}, []
    for user, row in islice(view.rows(USERS).scan(after=after), _STEP_USERS):
        users.append((user, row, list(islice(offence_days(view, user, BanState(**row), without), 1))))
    return users, users[-1][0] if len(users) == _STEP_USERS else None
