"""The answer of `adflow report clicks`, for a person."""

from typing import Any

from adflow.cli.render import print_table, show
from adflow.cli.rows import ledger_rows, top_rows, trend_rows, with_amounts

# A table for people shows no more rows than this. --json has them all.
_SHOWN_ROWS = {"blacklist": 100, "bill": 100, "counts": 20, "trend": 10}


def print_report(answer: dict[str, Any]) -> None:
    trend = answer["trend"]
    tables = [
        ("ledger", "Ledger", ledger_rows(answer["ledger"])),
        ("days", "Days", answer["days"]),
        *([("rules", "Rules", answer["rules"])] if len(answer["rules"]) > 1 else []),
        ("blacklist", "Blacklist", _with_rule_column(answer["blacklist"])),
        ("top", "Top ads", list(top_rows(answer["top"]))),
        ("counts", "Largest counts", sorted(answer["counts"], key=lambda row: -row["gross"])),
        *([("bill", "Bill", list(with_amounts(answer["bill"])))] if "bill" in answer else []),
        ("trend", f"The hour to {trend['end']}", trend_rows(trend)),
    ]
    for index, (key, title, rows) in enumerate(tables):
        if index:
            show()
        shown = rows[: _SHOWN_ROWS.get(key)]
        print_table(shown, title=title)
        if len(shown) < len(rows):
            show(f"... and {len(rows) - len(shown):,} more, which --json lists.")


def _with_rule_column(bans: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [ban | {"rule": ban.get("rule")} for ban in bans] if any("rule" in ban for ban in bans) else bans
