"""Lists single clicks: those of open days from the tables, and those of final days from their topic."""

from collections import Counter, defaultdict
from typing import Annotated, Any

from pydantic import AfterValidator

from adflow.engine.days.dates import name_days
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page, bad_cursor, cursor_after
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, AnyOf, Cursor, Days, Id, Limit, about
from adflow.errors import UserError
from adflow.formats.further import parse_address
from adflow.formats.rejects import quote
from adflow.jobs.clicks.click import further_fields
from adflow.jobs.clicks.kept_clicks import kept_clicks
from adflow.jobs.clicks.listing import FIRST_COLUMNS, ClickFilter, Listed
from adflow.jobs.clicks.queries.days import FirstDay, LastDay, days
from adflow.jobs.clicks.queries.filters import AdFilter, PublisherFilter, ReasonFilter
from adflow.jobs.clicks.queries.open_clicks import END, click_days_part, open_clicks

# A search for a few clicks among many gives a shorter page after this long.
_PAGE_MS = 5000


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
