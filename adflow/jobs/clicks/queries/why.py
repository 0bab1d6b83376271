"""Why a user is banned or not: the rule, the offences, what was taken back, and the operators' commands."""

from collections import Counter
from collections.abc import Iterator
from heapq import nsmallest
from operator import itemgetter
from typing import Annotated, Any

from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Id, about
from adflow.engine.ranking import id_order, top
from adflow.engine.state.shard import View
from adflow.engine.state.table import shard_of, split_key
from adflow.jobs.clicks.blacklist import ban_state_of
from adflow.jobs.clicks.hours import name_minute
from adflow.jobs.clicks.listing import add_evidence
from adflow.jobs.clicks.queries.commands import describe_command
from adflow.jobs.clicks.queries.days import tally
from adflow.jobs.clicks.rules.versions import version_in_force
from adflow.jobs.clicks.store import Clicks
from adflow.jobs.clicks.tables import (
    COMMANDS,
    EVIDENCE,
    OFFENCES,
    RETRACTIONS,
    RULE_OFFENCES,
    UNSETTLED_COMMANDS,
    USERS,
)
from adflow.jobs.clicks.verdict import FIRST_DAY, BanState, is_shared
from adflow.jobs.clicks.wording import describe_offence, detail_gone, since

_MAX_OFFENCES = 50
_MAX_ROWS = 1000
# For each command of the history.
_MAX_FINAL_DAYS = 1000

User = Annotated[Id, about("The user's id, percent-encoded.")]


async def why(cluster: Cluster, *, user: User) -> Answer:
    """For any user, banned or not. The offence that bans them comes first."""
    return await cluster.ask(shard_of(user, cluster.settings.partitions), why_part, user)


def why_part(view: View, user: str) -> dict[str, Any]:
    ban_state, day_states = ban_state_of(view, user), read_day_states(view, "screen")
    offences = [
        {"day": day, "ad": ad, **row, "forgiven": day <= ban_state.forgiven_through or is_shared(user)}
        for key, row in view.rows(OFFENCES).scan(user)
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
    readable = ("open", "closed") if view.rows(USERS).get(user) else ("open",)

    def activity() -> Iterator[dict[str, Any]]:
        for day, state in day_states.items():
            by_ad = _evidence_on(view, day, user) if state in readable else {}
            if state != "open" and not by_ad:
                gone.append(day)
            for ad, evidence in by_ad.items():
                totals.update(gross=evidence["gross"], invalid=evidence["invalid"], rows=1)
                reasons.update(evidence["reasons"])
                if offence := shown.get((day, ad)):
                    offence |= {"clicks": evidence["gross"], "minutes": _per_minute(view, evidence)}
                counts = tally(evidence["gross"], evidence["invalid"])
                yield {"day": day, "ad": ad, **counts, "final": state != "open"}

    clicks = nsmallest(_MAX_ROWS, activity(), key=lambda r: (-r["invalid"], -r["gross"], r["day"], r["ad"]))
    history = _history(view, user)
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
        "settled": view.rows(RETRACTIONS).get(user) is None,
        "offences": list(shown.values()),
        "more_offences": len(offences) - len(shown),
        "rule_offences": broken[:_MAX_OFFENCES],
        "more_rule_offences": len(broken[_MAX_OFFENCES:]),
        "totals": tally(totals["gross"], totals["invalid"]),
        "reasons": [{"reason": name, "clicks": n} for name, n in top(reasons, len(reasons))],
        "clicks": clicks,
        "more_clicks": totals["rows"] - len(clicks),
        "history": history,
        **detail_gone(gone, "any clicks of this user on them are left out"),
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
        }
        for key, row in view.rows(RULE_OFFENCES).scan(user)
        for _, day, _ in [split_key(key)]
    ]
    return sorted(offences, key=itemgetter("forgiven", "day", "window_ms", "rule"))


def _history(view: View, user: str) -> list[dict[str, Any]]:
    """The user's commands, oldest first."""
    unsettled = view.rows(UNSETTLED_COMMANDS).get(user, [])
    history = [describe_command(row, unsettled, _MAX_FINAL_DAYS) for _, row in view.rows(COMMANDS).scan(user)]
    history.sort(key=lambda command: (command["number"], command["ignored"], command["time_ms"]))
    allowed = False
    for command in history:
        was_allowed, allowed = allowed, allowed if command["ignored"] else command["action"] == "allow"
        command["ended_allow"] = was_allowed and not allowed
    return history


def _evidence_on(view: View, day: str, user: str) -> dict[str, Any]:
    """By ad. While a day closes, part of it is still detail and part already evidence."""
    evidence, stored = dict(view.rows(EVIDENCE).scan(day, user)), Clicks(view.shard, day)
    for clicks in stored.of_users([user], ["time", "user", "ad"]):
        add_evidence(evidence, stored, clicks)
    return {split_key(key)[2]: row for key, row in evidence.items()}


def _per_minute(view: View, evidence: dict[str, Any]) -> list[dict[str, Any]]:
    minutes = sorted((int(minute), clicks) for minute, clicks in evidence["minutes"].items())
    return [
        {"minute": name_minute(minute, view.settings.zone), "time_ms": minute * MINUTE_MS, "clicks": clicks}
        for minute, clicks in minutes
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
