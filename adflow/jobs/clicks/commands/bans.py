"""`adflow blacklist`: who is banned and why, and the operators' commands."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any
from uuid import uuid4

import click

from adflow.cli.client import Client, connect, page_size, segment
from adflow.cli.listing import (
    Form,
    day_filter,
    form_options,
    json_flag,
    local_time,
    print_footer,
    print_listing,
    print_summary,
    sparkline,
    with_times,
)
from adflow.cli.render import Row, print_csv, print_json, print_table, show, warn
from adflow.engine.days.dates import MINUTE_MS, name_days
from adflow.engine.queries.parameters import Answer, read_id
from adflow.errors import UserError
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.verdict import FIRST_DAY
from adflow.jobs.clicks.wording import describe_limit, describe_many, since

# This many users fit in one request, even with the longest ids.
_IMPORT_USERS = 900
_CLICK_COLUMNS = ("day", "ad", "gross", "valid", "invalid", "final")

_reason = click.option("--reason", metavar="TEXT", required=True, help="Why. Kept in the user's history.")
_day = click.option("--day", metavar="DAY", help="The first day whose clicks are invalid.  [default: today]")


@click.group("blacklist")
def blacklist_command() -> None:
    """See who is banned and why; ban, unban or allow a user."""


@blacklist_command.command("list")
@connect
@click.option("--newest", is_flag=True, help="The newest bans first.  [default: by user]")
@click.option("--limit", metavar="N", type=click.IntRange(min=1), help="Only the first N.")
@form_options
def list_(client: Client, form: Form, newest: bool, limit: int | None) -> None:
    """List the banned users."""
    pages = client.pages("/api/blacklist", order="newest" if newest else "user", limit=page_size(limit))
    columns = ["user", "day", "cause", "ad", "changed"]
    first = print_listing(
        form, pages, "blacklist", columns, flatten=_with_ban_days, empty="No one is banned.", limit=limit
    )
    print_footer(form, first)
    if limit and first["next"]:
        warn(f"Listed at most the first {limit:,} users; without --limit, all are listed.")


def _with_ban_days(rows: Iterable[Row]) -> Iterator[Row]:
    return ({**row, "day": ban_day(row["day"])} for row in rows)


def ban_day(day: str | None) -> str | None:
    """A ban's first day, for a table."""
    return "all open days" if day == FIRST_DAY else day


@blacklist_command.command("near")
@connect
@day_filter
@click.option("--limit", metavar="N", type=click.IntRange(min=1), help="The most rows.  [default: 100]")
@form_options
def near(client: Client, form: Form, **query: Any) -> None:
    """List the users who are past half the threshold on an ad."""
    answer = client.get("/api/near-limit", **query)
    columns = ["user", "day", "ad", "clicks", "left"]
    is_gone = 0 < len(set(query["day"])) == len(answer["detail_gone"])
    empty = answer["note"] if is_gone else "No one is near the limit on the open days."
    print_footer(form, print_listing(form, [answer], "near_limit", columns, empty=empty))
    if answer["note"] and not (is_gone and form == "table"):
        warn(answer["note"])
    if answer["more"]:
        warn(f"{answer['more']:,} rows with fewer clicks are left out; raise --limit to see more.")


@blacklist_command.command()
@connect
@click.argument("user")
@_reason
@_day
@json_flag
def ban(client: Client, user: str, as_json: bool, **body: str | None) -> None:
    """Ban a user, and take back their clicks on the open days.

    A user who is banned from an earlier day keeps that day, unless --day gives another.
    """
    _command(client, "ban", user, body, as_json)


@blacklist_command.command()
@connect
@click.argument("user")
@_reason
@json_flag
def unban(client: Client, user: str, as_json: bool, **body: str | None) -> None:
    """Lift a ban, and forgive every offence up to and including today. The marks of rules stay."""
    _command(client, "unban", user, body, as_json)


@blacklist_command.command()
@connect
@click.argument("user")
@_reason
@json_flag
def allow(client: Client, user: str, as_json: bool, **body: str | None) -> None:
    """Exempt a user until the next ban or unban."""
    _command(client, "allow", user, body, as_json)


@blacklist_command.command("import")
@connect
@click.argument("file")
@_reason
@_day
@click.option("--action", type=click.Choice(["ban", "unban", "allow"]), default="ban", show_default=True)
@click.option("--move-earlier", is_flag=True, help="Also ban those who are banned only from a later day.")
@click.option("--column", metavar="NAME", help="The column of users: its header, or its number from 1.")
@click.option("--encoding", default="utf-8", show_default=True, help="The file's encoding, such as gbk.")
@json_flag
def import_(client: Client, file: str, column: str | None, encoding: str, as_json: bool, **body: Any) -> None:
    """Ban every user in FILE (- for standard input).

    FILE has one user a line, or a column headed `user`. An export of `blacklist list --csv` brings each
    user's day, unless --day is given. A user who is already banned keeps their ban day, so importing a list
    again changes nothing. Allowed users are skipped and named.
    """
    from adflow.formats.files import read_ban_list

    users = read_ban_list(file, encoding=encoding, column=column)
    if not users:
        raise UserError(f"{file} lists no user")
    is_ban = body["action"] == "ban"
    by_day = defaultdict(list)
    for user, day in users.items():
        by_day[body["day"] or (day if is_ban else None)].append(user)
    requests = [
        body | {"unless_banned": is_ban, "day": day, "users": group[at : at + _IMPORT_USERS]}
        for day, group in by_day.items()
        for at in range(0, len(group), _IMPORT_USERS)
    ]
    done: list[Row] = []
    try:
        for request in requests:
            done += _post_until_settled(client, "/api/blacklist", request)["commands"]
            if len(users) > _IMPORT_USERS:
                warn(f"{len(done):,} of {len(users):,} users")
    except UserError as error:
        if not done:
            raise
        raise UserError(f"stopped after {len(done):,} users, so run it again: {error}") from None
    summary = describe_many(done, body["action"])
    if later := sum(row["ignored"] and (row["banned_from"] or "") > row["day"] for row in done if row["day"]):
        summary.append(f"Banned from a later day than asked for: {later:,}. --move-earlier moves those bans.")
    print_summary({"commands": done, "summary": summary}, as_json)


def _command(client: Client, action: str, user: str, body: Row, as_json: bool) -> None:
    print_summary(_post_until_settled(client, f"{_user_path(user)}/{action}", body), as_json)


def _post_until_settled(client: Client, path: str, request: Row) -> Answer:
    """A request with the same id changes nothing more, and gives the figures as they are by then."""
    request = {**request, "id": uuid4().hex}
    while True:
        answer = client.post(path, request)
        commands = answer["commands"] if "commands" in answer else [answer["command"]]
        if all(command["settled"] for command in commands):
            return answer
        moved = sum(command["taken_back"] + command["restored"] for command in commands)
        warn(f"Applied; waiting for the clicks to follow ({moved:,} so far). Ctrl-C only ends the wait.")


def _user_path(user: str) -> str:
    try:
        return f"/api/blacklist/{segment(read_id(user))}"
    except ValueError as error:
        raise UserError(f"user: {error}") from None


@blacklist_command.command("why")
@connect
@click.argument("user")
@form_options
def why_command(client: Client, form: Form, user: str) -> None:
    """Show the evidence and the history of a user, banned or not."""
    answer = client.get(_user_path(user))
    if form == "json":
        print_json(answer)
        return
    if form == "csv":
        print_csv(answer["clicks"], _CLICK_COLUMNS)
        if answer["note"]:
            warn(answer["note"])
    else:
        _explain(answer)
    print_footer(form, answer)
    if answer["more_clicks"]:
        warn(f"{answer['more_clicks']:,} smaller rows of clicks are left out, but count in the totals.")


def _explain(answer: Answer) -> None:
    show(f"User {answer['user']}", bold=True)
    show(answer["rule"])
    if not answer["settled"]:
        show("Their clicks are still being taken back or restored.")
    if answer["offences"]:
        show()
        offences = (offence | _pace(offence["minutes"]) for offence in answer["offences"])
        print_table(offences, ["day", "ad", "clicks", "threshold", "forgiven", "first", "last"], "Offences")
        if answer["more_offences"]:
            show(f"And {answer['more_offences']:,} more.")
        _show_minutes(answer["offences"][0], f"on ad {answer['offences'][0]['ad']}")
    if answer["rule_offences"]:
        show()
        _show_rule_offences(answer)
    if any(row["reason"] != BLACKLIST for row in answer["reasons"]):
        show()
        print_table(answer["reasons"], title="Why their clicks are invalid")
    if answer["clicks"]:
        totals = answer["totals"]
        show()
        title = f"Clicks: {totals['invalid']:,} of {totals['gross']:,} are invalid"
        print_table(answer["clicks"], _CLICK_COLUMNS, title)
    if answer["note"]:
        show()
        show(answer["note"])
    if answer["history"]:
        show()
        history = (
            row | {"result": _result(row), "unchanged_final_days": name_days(row["final_days"])}
            for row in with_times(answer["history"], answer["timezone"])
        )
        final = ["unchanged_final_days"] if any(row["final_days"] for row in answer["history"]) else []
        print_table(
            history,
            ["time", "source", "action", "result", "taken_back", "restored", *final, "reason"],
            "History",
        )


def _show_rule_offences(answer: Answer) -> None:
    rows = (
        row | {"window": local_time(row["window_ms"], answer["timezone"]), "limit": describe_limit(row)}
        for row in answer["rule_offences"]
    )
    print_table(rows, ["day", "rule", "window", "clicks", "forgiven", "limit"], "Offences against rules")
    if answer["more_rule_offences"]:
        show(f"And {answer['more_rule_offences']:,} more.")
    _show_minutes(answer["rule_offences"][0], f"that broke {answer['rule_offences'][0]['rule']}")


def _pace(minutes: list[Row]) -> Row:
    return {"first": _clock(minutes[0]), "last": _clock(minutes[-1])} if minutes else {}


def _show_minutes(offence: Row, which: str) -> None:
    """Print an offence's clicks per minute, in a row for each stretch of up to an hour."""
    stretches: list[list[Row]] = []
    for minute in offence["minutes"]:
        if not stretches or minute["time_ms"] - stretches[-1][0]["time_ms"] >= 60 * MINUTE_MS:
            stretches.append([])
        stretches[-1].append(minute)
    rows = []
    for stretch in stretches:
        clicks = {(m["time_ms"] - stretch[0]["time_ms"]) // MINUTE_MS: m["clicks"] for m in stretch}
        counts = [clicks.get(offset, 0) for offset in range(max(clicks) + 1)]
        spelled = " ".join(map(str, counts)) if len(counts) <= 15 else sparkline(counts)
        rows.append(
            {"from": _clock(stretch[0]), "clicks": sum(counts), "peak": max(counts), "per_minute": spelled}
        )
    show()
    title = f"Clicks per minute {which}, {offence['day']}"
    print_table(rows, title=title, empty="These clicks are no longer kept.")


def _clock(minute: Row) -> str:
    return str(minute["minute"][11:16])


def _result(command: Row) -> str:
    if command["ignored"]:
        return f"skipped, as the id is {command['skipped']}" if command["skipped"] else "already banned"
    verdict = f"banned {since(command['banned_from'])}" if command["banned_from"] else "not banned"
    remarks = {
        "ended an allow": command["ended_allow"],
        "id never seen": command["seen"] is False,
        "under way": not command["settled"],
    }
    return "; ".join([verdict, *(remark for remark, holds in remarks.items() if holds)])
