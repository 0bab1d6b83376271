"""The columns and sentences that the click job's queries and commands share.

A command starts quickly only while it imports no query, so this module imports none either.
"""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal

from adflow.engine.queries.parameters import Answer, money_text
from adflow.jobs.clicks.verdict import FIRST_DAY

# Unless it is sorted, a listing of counts is in the order of these columns, and then of the user's own.
COUNTED_BY = (
    *("day", "hour", "advertiser", "campaign", "ad", "publisher", "reason"),
    *("area", "province", "city", "user", "ip", "subnet", "agent"),
)
CLICKS = ("gross", "valid", "invalid")
SHARES = ("invalid_share", "invalid_bound")
MONEY = ("amount", "waived")
EVENTS = ("impressions", "ctr", "conversions", "cvr")
# An hour is within a day, and the name of a city is unique only within its province.
_IMPLIED = {"hour": "day", "city": "province"}
MAX_TOP = 100_000

Level = Literal["advertiser", "campaign", "ad", "day", "publisher"]
# What a line of a bill is the sum of, at each level.
BILL_COLUMNS = {
    "advertiser": ("advertiser",),
    "campaign": ("advertiser", "campaign"),
    "ad": ("advertiser", "campaign", "ad", "name"),
    "day": ("advertiser", "campaign", "ad", "name", "day"),
    "publisher": ("publisher",),
}

# What a listed click has after its verdict.
OF_BILLS = ("price", "credited", "billed", "name", "campaign", "advertiser")

_UNITS = (("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1))


def split_commas(texts: Iterable[str]) -> list[str]:
    return [name for text in texts for name in map(str.strip, text.split(",")) if name]


def columns_of(by: Sequence[str]) -> list[str]:
    """The columns that tell the rows of a listing apart."""
    wanted = {*by, *(_IMPLIED.get(name, name) for name in by)} or {"day", "ad", "province", "city"}
    return [name for name in COUNTED_BY if name in wanted] + sorted(wanted.difference(COUNTED_BY))


def since(day: str) -> str:
    return "on all open days" if day == FIRST_DAY else f"from {day}"


def describe_limit(offence: Mapping[str, Any]) -> str:
    counted = f"distinct values of {offence['distinct']}" if offence["distinct"] else "clicks"
    shared = " and ".join(field for field in offence["by"] if field != "user")
    unit, unit_ms = next(each for each in _UNITS if not offence["per_ms"] % each[1])
    window = f"{offence['per_ms'] // unit_ms}{unit}" if offence["per_ms"] else "the day"
    return f"over {offence['over']:,} {counted}{shared and f' for one {shared}'} in {window}"


def figure_in_words(figure: float, unit: str) -> str:
    if unit == "count":
        return f"{figure:,.0f}"
    return f"{figure:.2%}" if 0 < figure < 0.1 else f"{figure:.0%}"


def describe_one(command: Mapping[str, Any]) -> list[str]:
    """What a command for one user did."""
    user, before, after = command["user"], command["banned_before"], command["banned_from"]
    if after:
        lines = [f"{user} is banned {since(after)}."]
    else:
        lines = [f"{user} is {'allowed' if command['action'] == 'allow' else 'not banned'}."]
    if command["action"] == "ban" and before and after and before < after:
        lines.append(f"This replaces the ban {since(before)}, so the clicks before {after} are valid again.")
    if command["ended_allow"]:
        lines.append("This ends the allow.")
    lines += _describe_clicks([command])
    if command["seen"] is False:
        lines.append("This id was never seen on the open days; check its spelling.")
    return lines


def describe_many(commands: Sequence[Mapping[str, Any]], action: str) -> list[str]:
    """What one action did for many users."""
    applied = sum(not command["ignored"] for command in commands)
    banned = sum(command["ignored"] and not command["skipped"] for command in commands)
    verb = {"ban": "Banned", "unban": "Unbanned", "allow": "Allowed"}[action]
    already = f" Already banned: {banned:,}." if banned else ""
    lines = [f"{verb}: {applied:,}.{already}"]
    for why, said in (("allowed", "they are allowed"), ("shared", "they stand for many people")):
        if skipped := [command["user"] for command in commands if command["skipped"] == why]:
            lines.append(f"Skipped, as {said}: {', '.join(skipped)}.")
    moves = [
        (c["banned_before"], c["banned_from"]) for c in commands if action == "ban" and c["banned_before"]
    ]
    if earlier := sum(after < before for before, after in moves):
        lines.append(f"Bans moved to an earlier day: {earlier:,}.")
    if later := sum(after > before for before, after in moves):
        lines.append(f"Bans moved to a later day, so that earlier clicks are valid again: {later:,}.")
    lines += _describe_clicks(commands)
    if unseen := [command["user"] for command in commands if command["seen"] is False]:
        lines.append(f"Ids never seen on the open days: {len(unseen):,}, such as {', '.join(unseen[:3])}.")
    return lines


def _describe_moved(commands: Sequence[Mapping[str, Any]], name: str) -> str:
    clicks = sum(command[name] for command in commands)
    amount = sum((Decimal(command[f"{name}_amount"]) for command in commands), Decimal())
    return f"Clicks {name.replace('_', ' ')}: {clicks:,}{f', for {money_text(amount)}' if amount else ''}."


def _describe_clicks(commands: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = []
    if all(command["taken_back_amount"] for command in commands):
        lines.append(f"{_describe_moved(commands, 'taken_back')} {_describe_moved(commands, 'restored')}")
    if not all(command["settled"] for command in commands):
        lines.append(
            "The work is still under way, so these figures may grow; the user's history has the last."
        )
    if days := sorted(set().union(*(command["final_days"] for command in commands))):
        cut = " and earlier ones" if any(command["more_final_days"] for command in commands) else ""
        lines.append(f"These days are final, and did not change: {', '.join(days)}{cut}.")
    return lines


def by_whom(version: Answer) -> str:
    return f" by {version['actor']}" if version["actor"] else ""
