"""One user: why they are banned or not, and what a ban, an unban or an allow would do to their clicks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from heapq import nsmallest
from itertools import chain
from operator import itemgetter
from typing import Any, get_args
from zoneinfo import ZoneInfo

from adflow.engine.days.dates import MINUTE_MS, day_of
from adflow.engine.days.day_state import read_day_states
from adflow.engine.frames import concat
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.parameters import Answer
from adflow.engine.ranking import id_order, top
from adflow.engine.state.shard import View
from adflow.engine.state.table import shard_of, split_key
from adflow.jobs.clicks import tables
from adflow.jobs.clicks.api.bans import User
from adflow.jobs.clicks.api.days import days
from adflow.jobs.clicks.api.operators import PastCommand, describe_command
from adflow.jobs.clicks.api.scan import scan, without_clicks
from adflow.jobs.clicks.api.shared import ROUTES, DetailGone, Moved, Tally, detail_gone, local_query, tally
from adflow.jobs.clicks.bills import as_money
from adflow.jobs.clicks.blacklist import ban_state_of, offence_days
from adflow.jobs.clicks.changes import prices_of, total
from adflow.jobs.clicks.click import Fields, columns_for
from adflow.jobs.clicks.history import add_evidence
from adflow.jobs.clicks.rules.kinds import WHOLE_DAY_MS
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.rules.versions import version_in_force
from adflow.jobs.clicks.store import Clicks
from adflow.jobs.clicks.trend import name_minute
from adflow.jobs.clicks.verdict import (
    FIRST_DAY,
    Action,
    BanState,
    is_shared,
    is_valid,
    standing_on,
    verdict_of,
)
from adflow.jobs.clicks.wording import describe_limit, since
from adflow.lazy import np, pl
from adflow.web.route import Shape

_MAX_OFFENCES = 50
_MAX_ROWS = 1000
# For each command of the history.
_MAX_FINAL_DAYS = 1000


class Minute(Shape):
    minute: datetime
    time_ms: int
    clicks: int


class Offence(Shape):
    day: date
    ad: str
    threshold: int
    time_ms: int
    forgiven: bool
    final: bool
    clicks: int | None
    minutes: list[Minute]


class RuleOffence(Shape):
    day: date
    rule: str
    by: list[str]
    distinct: str | None
    over: int
    per_ms: int
    """The length of the rule's windows, or 0 for the whole day."""
    window_ms: int
    """The start of the day's first window that passed the limit."""
    time_ms: int
    forgiven: bool
    final: bool
    clicks: int | None
    """The user's clicks that the rule counted in that window, or null if they are no longer kept."""
    counted: int | None
    """What passed `over`: those clicks, or their values of `distinct`."""
    minutes: list[Minute]


class ReasonClicks(Shape):
    reason: str
    clicks: int


class UserClicks(Tally):
    day: date
    ad: str
    final: bool


class Why(DetailGone):
    user: str
    banned: bool
    day: date | None
    rule: str
    threshold: int
    allowed: bool
    manual_day: date | None
    forgiven_through: date | None
    changed_ms: int | None
    settled: bool
    offences: list[Offence]
    more_offences: int
    rule_offences: list[RuleOffence]
    more_rule_offences: int
    totals: Tally
    reasons: list[ReasonClicks]
    clicks: list[UserClicks]
    more_clicks: int
    history: list[PastCommand]


@ROUTES.get("/api/blacklist/{user}", "Why a user is banned or not: the evidence and the history", Why)
async def why(cluster: Cluster, *, user: User) -> Answer:
    """For any user, banned or not. The offence that bans them comes first."""
    answer = await cluster.ask(shard_of(user, cluster.settings.partitions), why_part, user)
    for offence in answer["rule_offences"]:
        if offence["final"]:
            await _add_kept_window(cluster, user, offence)
    return answer


async def _add_kept_window(cluster: Cluster, user: str, offence: dict[str, Any]) -> None:
    """Give an offence on a final day the clicks of its window, if that day's clicks are still kept."""
    rows = (await days(cluster, day=(offence["day"],)))["days"]
    if any(row["final"] for row in rows) and not await without_clicks(cluster, rows):
        found = scan(cluster, rows, {"user": (user,), "rule": (offence["rule"],)}, _columns_of(offence))
        if marked := [clicks async for clicks in found]:
            offence |= await off_loop(_window_evidence, offence, concat(marked), cluster.settings.zone)


def _columns_of(offence: Mapping[str, Any]) -> list[str]:
    return columns_for(["time", *offence["by"], *filter(None, [offence["distinct"]])])


def _window_evidence(offence: Mapping[str, Any], marked: pl.DataFrame, zone: ZoneInfo) -> dict[str, Any]:
    """`marked` are the user's clicks that the rule marks. Of several keys, the worst is shown."""
    start, by, distinct = offence["window_ms"], offence["by"], offence["distinct"]
    in_window = pl.col("time").is_between(start, start + (offence["per_ms"] or WHOLE_DAY_MS), closed="left")
    clicks = Fields(marked.filter(in_window)).stored("time", *by, *filter(None, [distinct]))
    if clicks.is_empty():
        return {}
    counted = pl.col(distinct).n_unique() if distinct else pl.len()
    keys = clicks.group_by(by).agg(counted.alias("counted"), pl.col("time") // MINUTE_MS)
    worst = keys.sort(["counted", *by], descending=True).head(1)
    minutes = dict(worst["time"][0].value_counts().iter_rows())
    return {
        "clicks": sum(minutes.values()),
        "counted": worst["counted"][0],
        "minutes": _per_minute(minutes, zone),
    }


@local_query
def why_part(view: View, user: str) -> dict[str, Any]:
    ban_state, day_states = ban_state_of(view, user), read_day_states(view, "screen")
    offences = [
        {"day": day, "ad": ad, **row, "forgiven": day <= ban_state.forgiven_through or is_shared(user)}
        for key, row in view.rows(tables.OFFENCES).scan(user)
        for _, day, ad in [split_key(key)]
    ]
    offences.sort(key=lambda offence: (offence["forgiven"], offence["day"], id_order(offence["ad"])))
    shown = {(offence["day"], offence["ad"]): offence for offence in offences[:_MAX_OFFENCES]}
    for (day, _), offence in shown.items():
        # The clicks and minutes are filled in below, unless the day has expired.
        offence |= {"final": day_states.get(day) != "open", "clicks": None, "minutes": []}
    broken = _rule_offences(view, user, ban_state, day_states)
    totals: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    gone = []
    # A final day keeps evidence only for the users who had an offence or a command when it closed.
    readable = ("open", "closed") if view.rows(tables.USERS).get(user) else ("open",)

    def activity() -> Iterator[dict[str, Any]]:
        for day, state in day_states.items():
            of_day = [each for each in broken[:_MAX_OFFENCES] if each["day"] == day and state == "open"]
            by_ad = _evidence_on(view, day, user, of_day) if state in readable else {}
            if state != "open" and not by_ad:
                gone.append(day)
            for ad, evidence in by_ad.items():
                totals.update(gross=evidence["gross"], invalid=evidence["invalid"], rows=1)
                reasons.update(evidence["reasons"])
                if offence := shown.get((day, ad)):
                    minutes = _per_minute(evidence["minutes"], view.settings.zone)
                    offence |= {"clicks": evidence["gross"], "minutes": minutes}
                counts = tally(evidence["gross"], evidence["invalid"])
                yield {"day": day, "ad": ad, **counts, "final": state != "open"}

    clicks = nsmallest(_MAX_ROWS, activity(), key=lambda r: (-r["invalid"], -r["gross"], r["day"], r["ad"]))
    history = _history(view, user)
    left_out = detail_gone(gone, "any clicks of this user on them are left out")
    if gone:
        left_out["note"] += " `adflow clicks --user` lists those that are kept."
    return {
        "user": user,
        "banned": ban_state.banned_from is not None,
        "day": ban_state.banned_from,
        "rule": _explain(view, user, ban_state, offences + broken, history),
        "threshold": view.settings.ban_threshold,
        "allowed": ban_state.allowed,
        "manual_day": ban_state.manual_day,
        "forgiven_through": ban_state.forgiven_through or None,
        "changed_ms": ban_state.changed_ms or None,
        "settled": view.rows(tables.RETRACTIONS).get(user) is None,
        "offences": list(shown.values()),
        "more_offences": len(offences) - len(shown),
        "rule_offences": broken[:_MAX_OFFENCES],
        "more_rule_offences": len(broken[_MAX_OFFENCES:]),
        "totals": tally(totals["gross"], totals["invalid"]),
        "reasons": [{"reason": name, "clicks": n} for name, n in top(reasons, len(reasons))],
        "clicks": clicks,
        "more_clicks": totals["rows"] - len(clicks),
        "history": history,
        **left_out,
    }


def _rule_offences(
    view: View, user: str, ban_state: BanState, day_states: dict[str, str]
) -> list[dict[str, Any]]:
    """Those that still count come first, and of these the oldest."""
    offences = [
        {
            "day": day,
            **row,
            "forgiven": day <= ban_state.forgiven_through,
            "final": day_states.get(day) != "open",
            "clicks": None,
            "counted": None,
            "minutes": [],
        }
        for key, row in view.rows(tables.RULE_OFFENCES).scan(user)
        for _, day, _ in [split_key(key)]
    ]
    return sorted(offences, key=itemgetter("forgiven", "day", "window_ms", "rule"))


def _history(view: View, user: str) -> list[dict[str, Any]]:
    """The user's commands, oldest first."""
    unsettled = view.rows(tables.UNSETTLED_COMMANDS).get(user, [])
    history = [
        describe_command(row, unsettled, _MAX_FINAL_DAYS) for _, row in view.rows(tables.COMMANDS).scan(user)
    ]
    return sorted(history, key=itemgetter("number", "ignored", "time_ms"))


def _evidence_on(view: View, day: str, user: str, broken: list[dict[str, Any]]) -> dict[str, Any]:
    """The user's clicks of a day, by ad. While it closes, some are in its blocks and some in `evidence`.

    `broken` are the day's offences against rules. The same pass gives each the clicks of its window.
    """
    evidence, stored = dict(view.rows(tables.EVIDENCE).scan(day, user)), Clicks(view.shard, day)
    columns = list(dict.fromkeys(["time", "user", "ad", *chain.from_iterable(map(_columns_of, broken))]))
    marked: list[list[pl.DataFrame]] = [[] for _ in broken]
    for clicks in stored.of_users([user], columns):
        add_evidence(evidence, stored, clicks)
        for offence, parts in zip(broken, marked, strict=True):
            markings, which = stored.markings_of(clicks["n"].to_numpy())
            is_marked = np.array([offence["rule"] in dict(marking.rules) for marking in markings])
            parts.append(clicks.select(_columns_of(offence)).filter(is_marked[which]))
    for offence, parts in zip(broken, marked, strict=True):
        if parts:
            offence |= _window_evidence(offence, concat(parts), view.settings.zone)
    return {split_key(key)[2]: row for key, row in evidence.items()}


def _per_minute(clicks: Mapping[Any, int], zone: ZoneInfo) -> list[dict[str, Any]]:
    minutes = sorted((int(minute), count) for minute, count in clicks.items())
    return [
        {"minute": name_minute(minute, zone), "time_ms": minute * MINUTE_MS, "clicks": count}
        for minute, count in minutes
    ]


def _explain(
    view: View,
    user: str,
    ban_state: BanState,
    offences: list[dict[str, Any]],
    history: list[dict[str, Any]],
) -> str:
    day = ban_state.banned_from
    if ban_state.allowed:
        return "Not banned: an operator has allowed this user, whatever they click."
    if day is None and is_shared(user):
        return "Not banned: this id stands for many people, so no threshold and no rule bans it."
    if day is None and offences:
        return f"Not banned: an operator forgave every offence up to {ban_state.forgiven_through}."
    if day is None:
        rules = ", and no rule bans them" if version_in_force(view) else ""
        return f"Not banned: no day has more than {view.settings.ban_threshold:,} clicks on one ad{rules}."
    if first := next((each for each in offences if each["day"] == day and not each["forgiven"]), None):
        effect = "Every click of that day and later, on any ad, is invalid."
        return f"Banned from {day}: {describe_offence(first)}. {effect}"
    if day != ban_state.manual_day:
        return f"Banned from {day} by an offence that no longer counts; the ban is being lifted."
    ban = next(command for command in reversed(history) if not command["ignored"])
    source = "a row inserted into MySQL's black_list" if ban["source"] == "mysql" else "an operator"
    ended = ", which ended an allow" if ban["ended_allow"] else ""
    days = "the days that were still open, and of later ones" if day == FIRST_DAY else "that day and later"
    return f"Banned {since(day)} by {source}{ended}. Every click of {days}, on any ad, is invalid."


def describe_offence(offence: Mapping[str, Any]) -> str:
    """An offence against the threshold, or against a rule, as `why` gives it."""
    if "rule" in offence:
        counted = f" ({offence['counted']:,})" if offence["counted"] else ""
        return f"broke the rule {offence['rule']} that day, with {describe_limit(offence)}{counted}"
    clicks = f"{offence['clicks']:,} clicks" if offence["clicks"] else "clicks"
    return f"{clicks} on ad {offence['ad']} that day, over the limit of {offence['threshold']:,}"


class Effect(Moved):
    action: Action
    banned_from: date | None
    still_marked: int
    """The clicks of the open days that would stay invalid by a mark."""
    note: str | None
    final_days: list[date]
    """The days whose ban it would change, were they not final."""


class Preview(Shape):
    preview: list[Effect]


@ROUTES.get("/api/users/{user}/preview", "What a ban, unban or allow would do now", Preview)
async def preview(cluster: Cluster, *, user: User) -> Answer:
    return {"preview": await cluster.ask(shard_of(user, cluster.settings.partitions), preview_part, user)}


@local_query
def preview_part(view: View, user: str) -> list[Answer]:
    states = {action: _state_after(view, user, action) for action in get_args(Action)}
    day_states = read_day_states(view, "screen")
    figures = {action: Counter[str]() for action in states}
    for stored in (Clicks(view.shard, day) for day, state in day_states.items() if state == "open"):
        for clicks in stored.of_users([user], ["ad", "cost"]):
            markings, which = stored.markings_of(clicks["n"].to_numpy())
            prices = prices_of(view, stored.day, clicks)
            for at, marking in enumerate(markings):
                own = prices[which == at]
                for action, state in states.items():
                    standing = standing_on(stored.day, state.banned_from, state.allowed)
                    if gain := marking.gain(standing):
                        name = "restored" if gain > 0 else "taken_back"
                        figures[action].update({name: len(own), f"{name}_amount": total(own)})
                    if verdict_of(marking.rules, marking.is_resent, standing).reason not in ("", BLACKLIST):
                        figures[action]["still_marked"] += len(own)
    before = ban_state_of(view, user).banned_from
    closed = [day for day, state in day_states.items() if state == "closed"]
    return [
        {
            "action": action,
            "banned_from": state.banned_from,
            **{name: figures[action][name] for name in ("taken_back", "restored", "still_marked")},
            **{name: as_money(figures[action][name]) for name in ("taken_back_amount", "restored_amount")},
            "note": _note_marks(action, figures[action]["still_marked"]),
            "final_days": [
                day for day in closed if is_valid(day, before) != is_valid(day, state.banned_from)
            ],
        }
        for action, state in states.items()
    ]


def _note_marks(action: Action, clicks: int) -> str | None:
    if action != "unban" or not clicks:
        return None
    return (
        f"Marks stay: an unban forgives only offences, so {clicks:,} marked click(s) will still be invalid."
    )


def _state_after(view: View, user: str, action: Action) -> BanState:
    state = ban_state_of(view, user)
    state.apply_command(action, day_of(view.now_ms, view.settings.zone), None)
    state.banned_from = state.ban_day(offence_days(view, user, state))
    return state
