"""The answers of `adflow report`, as tables for people."""

from typing import Any

from adflow.cli.render import print_table, show
from adflow.cli.rows import keyword_rows, ledger_rows, top_rows, trend_rows

# A table for people shows no more; --json has them all.
_SHOWN_ROWS = {"blacklist": 100, "counts": 20, "trend": 10}


def print_searches(answer: dict[str, Any]) -> None:
    columns = ("day", "total", "position", "keyword", "users")
    print_table(keyword_rows(answer["days"]), columns, empty="No search came from these cities.")


def print_clicks(answer: dict[str, Any]) -> None:
    trend = answer["trend"]
    tables = [
        ("ledger", "Ledger", ledger_rows(answer["ledger"])),
        ("days", "Days", answer["days"]),
        ("blacklist", "Blacklist", answer["blacklist"]),
        ("top", "Top ads", list(top_rows(answer["top"]))),
        ("counts", "Largest counts", sorted(answer["counts"], key=lambda row: -row["gross"])),
        ("trend", f"The hour to {trend['end']}", trend_rows(trend)),
    ]
    for index, (key, title, rows) in enumerate(tables):
        if index:
            show()
        shown = rows[: _SHOWN_ROWS.get(key)]
        print_table(shown, title=title)
        if len(shown) < len(rows):
            show(f"... and {len(rows) - len(shown):,} more, which --json lists.")
