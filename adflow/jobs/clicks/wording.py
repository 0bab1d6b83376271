"""The sentences about bans that the API, the command line and the dashboard share."""

from collections.abc import Mapping, Sequence
from typing import Any

from adflow.engine.days.dates import name_days
from adflow.jobs.clicks.verdict import FIRST_DAY

_UNITS = (("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1))


def ban_day(day: str | None) -> str | None:
    """A ban's first day, for a table."""
    return "all open days" if day == FIRST_DAY else day


def since(day: str) -> str:
    return "on all open days" if day == FIRST_DAY else f"from {day}"


def detail_gone(days: Sequence[str], consequence: str) -> dict[str, Any]:
    """The keys by which an answer names the final or expired days that it could not look at."""
    note = f"The per-user detail of final days is gone, so {consequence}: {name_days(days)}."
    return {"detail_gone": days, "note": note if days else None}


def describe_offence(offence: Mapping[str, Any]) -> str:
    """An offence against the threshold, or against a rule, as `why` gives it."""
    if "rule" in offence:
        return f"broke the rule {offence['rule']} that day, with {describe_limit(offence)}"
    clicks = f"{offence['clicks']:,} clicks" if offence["clicks"] else "clicks"
    return f"{clicks} on ad {offence['ad']} that day, over the limit of {offence['threshold']:,}"


def describe_limit(offence: Mapping[str, Any]) -> str:
    counted = f"distinct values of {offence['distinct']}" if offence["distinct"] else "clicks"
    shared = " and ".join(field for field in offence["by"] if field != "user")
    unit, unit_ms = next(each for each in _UNITS if not offence["per_ms"] % each[1])
    window = f"{offence['per_ms'] // unit_ms}{unit}" if offence["per_ms"] else "the day"
    return f"over {offence['over']:,} {counted}{shared and f' for one {shared}'} in {window}"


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


def _describe_clicks(commands: Sequence[Mapping[str, Any]]) -> list[str]:
    if any(command["taken_back"] is None for command in commands):
        lines = ["An earlier release applied this command, and did not count the clicks that it moved."]
    else:
        taken_back, restored = (sum(c[name] for c in commands) for name in ("taken_back", "restored"))
        lines = [f"Clicks taken back: {taken_back:,}. Clicks restored: {restored:,}."]
    if not all(command["settled"] for command in commands):
        lines.append(
            "The work is still under way, so these figures may grow; the user's history has the last."
        )
    if days := sorted(set().union(*(command["final_days"] for command in commands))):
        cut = " and earlier ones" if any(command["more_final_days"] for command in commands) else ""
        lines.append(f"These days are final, and did not change: {', '.join(days)}{cut}.")
    return lines
