"""Single clicks with their verdicts: those of open days from the tables, and of final days from their topic.

There is no index, since one would cost every click a further write. A filter reads its own columns of the
whole day, a bounded part in each call.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Annotated, Any

import click
from pydantic import AfterValidator

from adflow.cli.client import Client, connect
from adflow.cli.listing import (
    Form,
    day_filter,
    filter_option,
    form_options,
    from_option,
    print_footer,
    print_listing,
    to_option,
)
from adflow.cli.render import warn
from adflow.cli.rows import with_amounts
from adflow.engine.days.dates import name_days
from adflow.engine.days.day_state import DAY_STATES
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page, bad_cursor, cursor_after
from adflow.engine.queries.parameters import (
    DEFAULT_LIMIT,
    MAX_LIMIT,
    Answer,
    AnyOf,
    Cursor,
    Days,
    Id,
    Limit,
    about,
)
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.errors import UnavailableError, UserError
from adflow.formats.further import parse_address
from adflow.formats.rejects import quote
from adflow.jobs.clicks.api.days import days
from adflow.jobs.clicks.api.shared import (
    AdFilter,
    FirstDay,
    LastDay,
    PublisherFilter,
    ReasonFilter,
    ad_option,
    local_query,
    publisher_option,
    reason_option,
)
from adflow.jobs.clicks.click import UNKNOWN, further_fields
from adflow.jobs.clicks.listing import (
    FIRST_COLUMNS,
    LAST_COLUMNS,
    ClickFilter,
    Listed,
    describe_verdict,
    listed_clicks,
    verdict_passes,
)
from adflow.jobs.clicks.store import Clicks
from adflow.jobs.clicks.tables import CLICK_FIELDS, KEPT_CLICKS
from adflow.lazy import np, pl

# A search for a few clicks among many gives a shorter page after this long.
_PAGE_MS = 5000

_STEP_ROWS = 2_000_000
# The position after every click.
END = "~"


def _read_address(text: str) -> str:
    if (address := parse_address(text.strip())) is None:
        raise ValueError(f"{quote(text)} is not an IP address")
    return address


async def single_clicks(
    cluster: Cluster,
    *,
    day: Days = (),
    from_: FirstDay = None,
    to: LastDay = None,
    ad: AdFilter = (),
    user: Annotated[AnyOf[Id], about("Only these users.")] = (),
    publisher: PublisherFilter = (),
    ip: Annotated[AnyOf[Annotated[str, AfterValidator(_read_address)]], about("Only these addresses.")] = (),
    reason: ReasonFilter = (),
    rule: Annotated[AnyOf[Id], about("Only the clicks that these rules mark, in shadow too.")] = (),
    invalid: Annotated[bool, about("Only the invalid clicks.")] = False,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Answer:
    """By day, and within an open day by partition and arrival. A page may be short though more follow."""
    only = ClickFilter(
        user=user, ad=ad, publisher=publisher, ip=ip, reason=reason, rule=rule, invalid=invalid
    )
    covered = await days(cluster, day=day, from_=from_, to=to)
    written, fields = await _read_days(cluster, [row["day"] for row in covered["days"]])
    gone = [
        row["day"] for row in covered["days"] if row["final"] and written[row["day"]].total() != row["gross"]
    ]
    readable = {row["day"]: row["final"] for row in covered["days"] if row["day"] not in gone}
    clicks, next_ = await _read_page(cluster, readable, written, only, Page(limit, cursor))
    note = f"The single clicks of final days are gone, unless ADFLOW_KEEP_CLICKS was on: {name_days(gone)}."
    empty = dict.fromkeys([*FIRST_COLUMNS, *fields])
    return {
        # Every click has every field, so that the rows make a table.
        "clicks": [empty | click for click in clicks],
        "fields": fields,
        **covered,
        "detail_gone": gone,
        "note": note if gone else None,
        "next": next_,
    }


async def _read_days(cluster: Cluster, wanted: list[str]) -> tuple[dict[str, Counter[str]], list[str]]:
    """For each day the clicks that were kept in each minute, and the further fields that the days have."""
    written: defaultdict[str, Counter[str]] = defaultdict(Counter)
    parts: list[dict[str, Any]] = await cluster.gather(click_days_part, wanted)
    for day, minute, clicks in (row for part in parts for row in part["written"]):
        written[day][minute] += clicks
    return written, further_fields({field for part in parts for field in part["fields"]})


async def _read_page(
    cluster: Cluster,
    readable: dict[str, bool],
    written: dict[str, Counter[str]],
    only: ClickFilter,
    page: Page,
) -> tuple[list[Listed], str | None]:
    """`readable` says of each day whether it is final. A cursor is a day, that, and a position in the day."""
    first_day, was_final, after = _read_cursor(page.after)
    if after and readable.get(first_day) != was_final:
        raise UserError(f"cursor: {first_day} has closed or expired since the page before; start again")
    deadline_ms = cluster.now_ms() + _PAGE_MS
    found: list[Listed] = []

    def has_time() -> bool:
        return cluster.now_ms() < deadline_ms

    for day, is_final in ((day, is_final) for day, is_final in readable.items() if day >= first_day):
        position, room = after if day == first_day else "", page.limit - len(found)
        if room and (day == first_day or has_time()):
            if is_final:
                # This brings in the Kafka client, which `adflow clicks` does not need.
                from adflow.jobs.clicks.api.kept_clicks import kept_clicks

                clicks, position = await kept_clicks(
                    cluster.settings, day, written[day], only, position, room, has_time
                )
            else:
                clicks, position = await open_clicks(cluster, day, only, position, room, has_time)
            found += clicks
        if position != END:
            return found, cursor_after(f"{day}\n{int(is_final)}\n{position}")
    return found, None


def _read_cursor(text: str) -> tuple[str, bool, str]:
    parts = text.split("\n") if text else ["", "", ""]
    if len(parts) != 3:
        raise bad_cursor()
    return parts[0], parts[1] == "1", parts[2]


async def open_clicks(
    cluster: Cluster, day: str, only: ClickFilter, position: str, limit: int, has_time: Callable[[], bool]
) -> tuple[list[Listed], str]:
    """Up to `limit` clicks from a position on, and the position to go on from, or END.

    A position is a shard and a click's number.
    """
    count, found = cluster.settings.partitions, list[Listed]()
    try:
        first_shard, start = map(int, (position or "0 0").split())
    except ValueError:
        raise bad_cursor() from None
    for shard in sorted({shard_of(user, count) for user in only["user"]} or range(count)):
        number = None if shard < first_shard else start if shard == first_shard else 0
        while number is not None:
            part: dict[str, Any] = await cluster.ask(
                shard, open_clicks_part, day, only, number, limit - len(found)
            )
            found += part["clicks"]
            number = part["next"]
            if number is not None and (len(found) == limit or not has_time()):
                return found, f"{shard} {number}"
    return found, END


@local_query
def open_clicks_part(view: View, day: str, only: ClickFilter, start: int, limit: int) -> dict[str, Any]:
    """`next` is the number of the next click that may pass, or None if none does."""
    stored, numbers = Clicks(view.shard, day), np.empty(0, np.int64)
    wanted: dict[str, Any] = {name: only[name] for name in ("user", "ad", "publisher", "ip") if only[name]}
    end = min(stored.rows, start + _STEP_ROWS)
    for clicks in stored.read(list(wanted) or ["time"], start, end):
        tests = (pl.col(name).fill_null(UNKNOWN).is_in(values) for name, values in wanted.items())
        passed = (clicks.filter(*tests) if wanted else clicks)["n"].to_numpy()
        markings, which = stored.markings_of(passed)
        passes = np.array([verdict_passes(describe_verdict(marking.verdict), only) for marking in markings])
        if len(numbers := np.concatenate([numbers, passed[passes[which]]])) > limit:
            numbers, end = numbers[:limit], int(numbers[limit])
            break
    listed = listed_clicks(stored, stored.take(numbers, None)) if len(numbers) else []
    if view.rows(DAY_STATES).get(join_key("mark", day)):
        raise UnavailableError(f"{day} is closing, and its clicks are being deleted; ask again soon")
    return {"clicks": listed, "next": end if end < stored.rows else None}


@local_query
def click_days_part(view: View, days: list[str]) -> dict[str, Any]:
    """What the days have written to the topic of kept clicks, and the further fields of their clicks."""
    wanted = set(days)
    written = [(*split_key(key), clicks) for key, clicks in view.rows(KEPT_CLICKS).scan()]
    fields = [split_key(key) for key, _ in view.rows(CLICK_FIELDS).scan()]
    return {
        "written": [row for row in written if row[0] in wanted],
        "fields": sorted({field for day, field in fields if day in wanted}),
    }


@click.command("clicks")
@connect
@day_filter
@from_option
@to_option
@ad_option
@filter_option("--user", "Only this user.")
@publisher_option
@filter_option("--ip", "Only this IP address.")
@reason_option
@filter_option("--rule", "Only the clicks that this rule marks, in shadow too.")
@click.option("--invalid", is_flag=True, help="Only the invalid clicks.")
@click.option("--limit", metavar="N", type=click.IntRange(min=1), help="Stop after N clicks.")
@form_options
def clicks_command(client: Client, form: Form, limit: int | None, **query: Any) -> None:
    """List single clicks, each with its verdict and reason.

    \b
    Why were these not billed?
      adflow clicks --day 2020-08-15 --ad 101 --invalid --csv
    """
    pages = client.pages("/api/clicks", **query, limit=min(MAX_LIMIT, limit or MAX_LIMIT))
    first = next(pages)
    # People read the time, and a spreadsheet keeps its milliseconds too.
    times = ["time", "time_ms"] if form == "csv" else ["time"]
    columns = [*times, *FIRST_COLUMNS[1:], *first["fields"], *LAST_COLUMNS]
    empty = "No clicks on the days that are left." if first["note"] else "No such clicks."
    pages = chain([first], pages)
    print_footer(
        form, print_listing(form, pages, "clicks", columns, flatten=with_amounts, empty=empty, limit=limit)
    )
    if first["note"]:
        warn(first["note"])
