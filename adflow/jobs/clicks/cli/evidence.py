"""The answer of `adflow blacklist why`, for a person."""

from adflow.cli.render import Row, print_table, show
from adflow.cli.rows import local_time, sparkline, with_times
from adflow.engine.days.dates import MINUTE_MS, name_days
from adflow.engine.queries.parameters import Answer
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.wording import describe_limit, since

CLICK_COLUMNS = ("day", "ad", "gross", "valid", "invalid", "final")


def explain(answer: Answer) -> None:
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
        _show_minutes(answer["offences"][0])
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
        print_table(answer["clicks"], CLICK_COLUMNS, title)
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
    print_table(rows, ["day", "rule", "window", "forgiven", "limit"], "Offences against rules")
    if answer["more_rule_offences"]:
        show(f"And {answer['more_rule_offences']:,} more.")


def _pace(minutes: list[Row]) -> Row:
    return {"first": _clock(minutes[0]), "last": _clock(minutes[-1])} if minutes else {}


def _show_minutes(offence: Row) -> None:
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
    title = f"Clicks per minute on ad {offence['ad']}, {offence['day']}"
    print_table(rows, title=title, empty="No longer kept: the day is past ADFLOW_HISTORY_DAYS.")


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
