"""What commands share: their common flags, asking before a change, and printing an answer in each form."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from functools import wraps
from itertools import chain, islice
from typing import Any, Literal, TypeVar
from zoneinfo import ZoneInfo

import click

from adflow.cli.render import Row, print_csv, print_json, print_json_listing, print_table, show, warn
from adflow.engine.days.dates import name_days
from adflow.engine.queries.parameters import Answer, is_time
from adflow.errors import UserError

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
Form = Literal["table", "json", "csv"]

_BARS = "·▁▂▃▄▅▆▇█"


def filter_option(name: str, help_text: str, metavar: str | None = None) -> Callable[[F], F]:
    """An option that may be repeated, and keeps the rows that match any of its values."""
    return click.option(name, metavar=metavar, multiple=True, help=f"{help_text} May be repeated.")


day_filter = filter_option("--day", "Only this day, such as 2020-08-15.", "DAY")
from_option = click.option("--from", "from_", metavar="DAY", help="The first day.")
to_option = click.option("--to", metavar="DAY", help="The last day, included.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_flag = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
reason_option = click.option("--reason", metavar="TEXT", help="Why. It is kept in the audit.")


def form_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--json` and `--csv`, as its argument `form`."""

    @json_flag
    @click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet.")
    @wraps(command)
    def with_form(*arguments: Any, as_json: bool, as_csv: bool, **options: Any) -> None:
        if as_json and as_csv:
            raise click.UsageError("give either --json or --csv")
        command(*arguments, form="json" if as_json else "csv" if as_csv else "table", **options)

    return with_form


def confirm(question: str, yes: bool, lines: Iterable[str] = ()) -> None:
    """Show the lines, and raise UserError unless the user agrees or has given --yes."""
    for line in lines:
        show(line)
    if not (yes or click.confirm(question, err=True)):
        raise UserError("nothing was changed")


def run_asking(work: Coroutine[Any, Any, T]) -> T:
    """For work that may ask a question. Under `asyncio.run`, Ctrl-C would leave the question waiting."""
    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(work)


def print_listing(
    form: Form,
    pages: Iterable[Answer],
    key: str,
    columns: Sequence[str],
    *,
    flatten: Callable[[Iterable[Row]], Iterable[Row]] = iter,
    empty: str = "None.",
    limit: int | None = None,
) -> Answer:
    """Print the rows under `key` as their pages come, and give the first page.

    The first page is the one that says which days are final, since those were final on every later page too.
    """
    pages = iter(pages)
    first = next(pages)
    found = (row for page in chain([first], pages) for row in page[key])
    head = list(islice(found, 1))
    rows = islice(chain(head, found), limit)
    empty = why_empty(first, empty)
    if form == "json":
        print_json_listing(key, rows, {name: first[name] for name in first if name not in (key, "next")})
    elif any(f"{name}_ms" in row for row in head for name in columns):
        print_rows(form, with_times(flatten(rows), first["timezone"]), columns, empty)
    else:
        print_rows(form, flatten(rows), columns, empty)
    return first


def why_empty(answer: Answer, usual: str) -> str:
    """What to print for an answer with no rows. It must not say "none" of a day whose results are gone."""
    if expired := answer.get("expired"):
        return f"Nothing to show. The detail of {name_days(expired)} is gone."
    return usual


def print_rows(form: Form, rows: Iterable[Row], columns: Sequence[str], empty: str = "None.") -> None:
    if form == "csv":
        print_csv(rows, columns)
    else:
        print_table(rows, columns, empty=empty)


def print_footer(form: Form, answer: Answer) -> None:
    """The answer's time zone, freshness and final days: under a table, or beside CSV on standard error."""
    if form == "table":
        show()
    if form != "json":
        for line in _footer(answer):
            remark(form, line)


def _footer(answer: Answer) -> Iterator[str]:
    zone = answer["timezone"]
    days = [day for day in answer.get("days", []) if "closes_ms" in day]
    if final := [day["day"] for day in days if day["final"]]:
        yield f"Final: {name_days(final)}."
    if still_open := [day for day in days if not day["final"]]:
        closes = local_time(max(day["closes_ms"] or 0 for day in still_open) or None, zone)
        names = name_days([day["day"] for day in still_open])
        yield f"Still open, so the numbers may change: {names}" + (f" (until {closes})." if closes else ".")
    empty_days = answer.get("empty_days", [])
    if closed := [run for run in empty_days if run["final"]]:
        yield f"Final, with no clicks: {_name_runs(closed)}."
    if not_closed := [run for run in empty_days if not run["final"]]:
        yield (
            f"No clicks yet, so not final: {_name_runs(not_closed)}. "
            "`adflow days close --through DAY` makes such days final."
        )
    if expired := answer.get("expired"):
        yield describe_expired(expired)
    if valid_only := answer.get("valid_only"):
        yield f"Stored by release 1, so only valid clicks are known by hour: {name_days(valid_only)}."
    yield from answer.get("notes", ())
    as_of = answer.get("as_of")
    fresh = f"Input is counted up to {as_of}." if as_of else "The workers have not caught up with the input."
    yield f"Times are in {zone}. {fresh}"


def remark(form: Form, line: str) -> None:
    """Print a line under a table, or on standard error beside CSV."""
    (show if form == "table" else warn)(line)


def print_summary(answer: Answer, as_json: bool, lines: Iterable[str] | None = None) -> None:
    """What a change has done: the answer as JSON, or else the lines, which are by default its `summary`."""
    if as_json:
        print_json(answer)
    else:
        for line in answer["summary"] if lines is None else lines:
            show(line)


def describe_expired(days: list[str]) -> str:
    return f"Gone after ADFLOW_HISTORY_DAYS, and left out: {name_days(days)}."


def _name_runs(runs: list[Row]) -> str:
    return ", ".join(" to ".join(dict.fromkeys([run["first"], run["last"]])) for run in runs)


def keyword_rows(days: Iterable[Row]) -> Iterator[Row]:
    for day in days:
        for position, entry in enumerate(day["keywords"], 1):
            final = {"final": day["final"]} if "final" in day else {}
            yield {"day": day["day"], "total": day["total"], "position": position, **entry, **final}


def sparkline(counts: Sequence[int]) -> str:
    """Scaled to its own peak. Only a zero is a dot."""
    peak = max(1, *counts)
    return "".join(_BARS[-(-max(count, 0) * (len(_BARS) - 1) // peak)] for count in counts)


def local_time(time_ms: int | None, timezone: str) -> str | None:
    if time_ms is None:
        return None
    return datetime.fromtimestamp(time_ms // 1000, ZoneInfo(timezone)).strftime("%Y-%m-%d %H:%M:%S")


def with_times(rows: Iterable[Row], timezone: str) -> Iterator[dict[str, Any]]:
    """Beside each `NAME_ms`, a `NAME` that a person can read."""
    for row in rows:
        times = {key.removesuffix("_ms"): local_time(row[key], timezone) for key in row if is_time(key)}
        yield {**row, **times}


def with_amounts(rows: Iterable[Row]) -> Iterator[Row]:
    """JSON has money as text, and a table or a spreadsheet should have it as a number."""
    names = ("amount", "waived", "adjusted", "net", "cost", "price", "billed")
    for row in rows:
        converted = dict(row)
        for name in names:
            if text := row.get(name):
                converted[name] = Decimal(text)
        yield converted
