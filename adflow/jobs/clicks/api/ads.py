"""The routes of the ads file, and for other queries the terms by which each day is priced.

An ad's terms are its advertiser, campaign, name and price. A new version of the file changes those of the
open days shard by shard, so a reader first waits until the shards agree on one version.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, AnyOf, Cursor, Id, Limit, about
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.ads import COLUMNS, MAX_CHARACTERS, NO_ADS, NO_TERMS, parse_ads
from adflow.jobs.clicks.ads import Ads as AdsFile
from adflow.jobs.clicks.api import files
from adflow.jobs.clicks.api.days import days
from adflow.jobs.clicks.api.shared import ROUTES, DayFilter, FirstDay, LastDay, Paged, local_query, pages
from adflow.jobs.clicks.bills import REASONS, TERMS
from adflow.jobs.clicks.click import UNKNOWN, to_micros
from adflow.jobs.clicks.pricing import ads_of, ads_version, file_ads, is_priced
from adflow.jobs.clicks.rules.model import from_stored
from adflow.jobs.clicks.rules.rulebook import ADS
from adflow.jobs.clicks.tables import AD_DAYS, AD_MONTHS
from adflow.lazy import pl
from adflow.web.changes import CommandId, LiveCluster, Reason, comes_true
from adflow.web.route import Shape

MAX_ADS = 100

_STEP_ROWS = 100_000
# JSON writes a quote or a line end as two bytes.
_MAX_BODY_BYTES = 2 * MAX_CHARACTERS
# An answer waits this long for the open days to be priced.
_PRICING_S = 10
_BEING_PRICED = "the open days are being priced by another version of the ads; ask again soon"


# For other queries.


async def priced_version(cluster: Cluster, days: Sequence[str]) -> int | None:
    """The one version that the open ones of these days follow, or None if none is open.

    On a worker it waits for a file that is being applied. Raises UnavailableError if that takes long.
    """
    version = None

    async def is_known() -> bool:
        nonlocal version
        parts = await cluster.gather(pricing_part)
        has_open = any(set(days).intersection(still_open) for _, _, still_open in parts)
        version = _agreed_version(parts) if has_open else None
        return not has_open or (version is not None and not _watched_file(cluster).get("pending"))

    is_ready = await is_known() or (hasattr(cluster, "worker") and await comes_true(is_known, _PRICING_S))
    if not is_ready and version is None:
        raise UnavailableError(_BEING_PRICED)
    return version


def _agreed_version(parts: Sequence[Sequence[Any]]) -> int | None:
    """The version by which every shard has priced its open days, if there is one."""
    version: int = parts[0][0]
    return version if all(number == version and is_done for number, is_done, _ in parts) else None


@local_query
def pricing_part(view: View) -> tuple[int, bool, list[str]]:
    still_open = [day for day, state in read_day_states(view, "count").items() if state == "open"]
    return ads_version(view), is_priced(view), still_open


def require_version(view: View, version: int | None) -> None:
    """Call it after reading rows, with what `priced_version` gave before. So no answer mixes two versions."""
    if version not in (None, ads_version(view)):
        raise UnavailableError(_BEING_PRICED)


def _watched_file(cluster: Cluster) -> dict[str, Any]:
    worker = getattr(cluster, "worker", None)
    return dict(worker.notes.get("ads", {})) if worker else {}


def file_notes(cluster: Cluster) -> list[str]:
    """Says so if this worker's ADFLOW_ADS is not in force."""
    watched = _watched_file(cluster)
    if watched.get("pending"):
        return ["ADFLOW_ADS has changed, and is still being applied."]
    return [watched["problem"]] if watched.get("problem") else []


async def read_terms(cluster: Cluster, days: Sequence[str], ads: Sequence[str] = ()) -> pl.DataFrame:
    """A row for each of these days and each ad with clicks on it, or each of `ads` that has some.

    The columns are `day`, `ad`, `advertiser`, `campaign`, `name`, and `cpc` in millionths. An ad that the
    file lacked has the advertiser `unknown` and nulls. A final day has the terms that it closed with.
    Raises UnavailableError while an open one of the days is being priced again.
    """
    schema = dict.fromkeys(("day", "ad", "advertiser", "campaign", "name"), pl.String) | {"cpc": pl.Int64}
    frames, version = [pl.DataFrame(schema=schema)], await priced_version(cluster, days)
    async for page in pages(cluster, terms_part, sorted(days), sorted(ads), version, ads=ads):
        frames.append(pl.DataFrame(page, schema, orient="row"))
    return pl.concat(frames)


@local_query
def terms_part(view: View, days: list[str], ads: list[str], version: int | None, after: str) -> Paged:
    terms, key = [], ""
    for key, row in islice(read_sums(view, days, ads, after), _STEP_ROWS):
        advertiser, campaign, name, cpc = row[TERMS] or NO_TERMS
        terms.append((*split_key(key), advertiser or UNKNOWN, campaign, name, cpc and to_micros(cpc)))
    require_version(view, version)
    return terms, key if len(terms) == _STEP_ROWS else None


def read_sums(
    view: View, periods: Sequence[str], ads: Sequence[str], after: str
) -> Iterator[tuple[str, Any]]:
    """Each key beyond `after`, with its sums and terms. A month's key comes once for each of its terms."""
    for period in periods:
        is_month = len(period) == len("2020-08")
        table = view.rows(AD_MONTHS if is_month else AD_DAYS)
        keys = [key for ad in ads if (key := join_key(period, ad)) > after]
        for key, row in table.load(keys).items() if ads else table.scan(period, after=after):
            yield from ((key, pair) for pair in (row if is_month else [row]) if pair[REASONS])


async def ads_in_force(cluster: Cluster, number: int | None = None) -> tuple[int, AdsFile]:
    """A version of the ads file, by default the newest. Version 0 has no ad."""
    version = await files.read_version(cluster, ADS, number)
    if not version["version"]:
        return 0, NO_ADS
    packed = await files.read_packed(cluster, version)
    return version["version"], await asyncio.to_thread(lambda: AdsFile(from_stored(packed)))


# Applying.


class AppliedAds(files.Applied):
    priced: bool


@ROUTES.post(
    "/api/ads",
    "Put an ads file in force",
    AppliedAds,
    limit=files.APPLICATIONS,
    max_body_bytes=_MAX_BODY_BYTES,
)
async def apply_ads(
    cluster: LiveCluster,
    *,
    text: Annotated[str, about("The ads file, as delimited text or JSON.")],
    reason: Reason,
    from_version: files.FromVersion = None,
    name: Annotated[str, Field(max_length=1000, description="What messages call the file.")] = "the ads",
    time_format: Annotated[
        str | None, Field(max_length=100, description="For dates in doubt. By default ADFLOW_TIME_FORMAT.")
    ] = None,
    id_: CommandId = None,
) -> Answer:
    """`priced` is false if the open days are still being priced, which goes on by itself."""
    ads = await asyncio.to_thread(parse_ads, text, name, time_format or cluster.settings.time_format)
    filing = await asyncio.to_thread(file_ads, ads)
    answer, priced = await files.apply(cluster, filing, id_, reason, from_version, _is_priced)
    answer |= {"priced": priced, "warnings": [*ads.warnings, *file_notes(cluster)]}
    return answer | {"summary": _summary(answer, len(ads))}


async def _is_priced(cluster: Cluster) -> bool:
    return _agreed_version(await cluster.gather(pricing_part)) is not None


def _summary(answer: Answer, ads: int) -> list[str]:
    if not answer["changed"]:
        return [f"Nothing changed: these are the ads of version {answer['version']}."]
    lines = [
        f"Version {answer['version']} is in force. Ads: {ads:,}.",
        f"Valid clicks with a new price or advertiser: {answer['clicks']:,}.",
        f"The amount of the open days changed by {answer['amount']}.",
        "Final days keep their prices; `adflow adjust reprice` corrects those.",
    ]
    if answer["priced"]:
        return lines
    return [*lines, "The open days are still being priced, so these figures are partial."]


# Showing.


class AdName(Shape):
    ad: str
    name: str | None
    day: date
    """The day whose name it is."""


class AdRow(Shape):
    ad: str
    name: str | None
    campaign: str | None
    advertiser: str | None
    cpc: Decimal | None
    from_: date | None = Field(alias="from")
    to: date | None


class Ads(files.InForce):
    priced: bool
    """False while the open days are being priced again."""
    rows: list[AdRow]
    ads: list[AdName]
    notes: list[str]
    next: str | None


@ROUTES.get("/api/ads", "The ads in force, and the names of some", Ads)
async def show_ads(
    cluster: Cluster,
    *,
    ad: Annotated[AnyOf[Id], about(f"Only these ads, up to {MAX_ADS}. `rows` also takes names.")] = (),
    day: DayFilter = (),
    from_: FirstDay = None,
    to: LastDay = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Answer:
    """`rows` are those of the file in force, and `limit` counts their ads.

    `ads` has each ad that is named, with its name on the last of the days on which it was clicked.
    """
    if len(ad) > MAX_ADS:
        raise UserError(f"ad: name at most {MAX_ADS} ads")
    page = Page(limit, cursor)
    number, found = await cluster.ask(0, ad_rows_part, ad, page.after, page.fetch)
    rows, next_ = page.cut([found])
    [version] = await cluster.ask(0, files.versions_part, [number], ADS.name)
    covered = await days(cluster, day=day, from_=from_, to=to) if ad else {"days": []}
    names = await cluster.gather(ad_names_part, [row["day"] for row in covered["days"]], ad)
    return files.origin_of(version) | {
        "priced": _agreed_version(await cluster.gather(pricing_part)) == number,
        "rows": [row for _, of_ad in rows for row in of_ad],
        "ads": sorted((row for part in names for row in part), key=lambda row: id_order(row["ad"])),
        "notes": file_notes(cluster),
        "next": next_,
    }


@local_query
def ad_rows_part(view: View, only: Sequence[str], after: str, limit: int) -> tuple[int, list[Any]]:
    number, ads = ads_version(view), ads_of(view)
    require_version(view, number)
    wanted = islice([ad for ad in ads.named(only) if ad > after] if only else ads.after(after), limit)
    return number, [(ad, ads.rows_of(ad)) for ad in wanted]


@local_query
def ad_names_part(view: View, wanted: list[str], ads: Sequence[str]) -> list[Answer]:
    found: dict[str, Answer] = {}
    for key, row in read_sums(view, wanted, ads, ""):
        (day, ad), (_, _, name, _) = split_key(key), row[TERMS] or NO_TERMS
        found[ad] = {"ad": ad, "name": name, "day": day}
    return list(found.values())


@ROUTES.get("/api/ads/file", "The text of a version of the ads", files.FileText)
async def ads_file(cluster: Cluster, *, version: files.Version = None) -> Answer:
    """Before any ads are applied, the text is a header to start from."""
    found = await files.read_version(cluster, ADS, version)
    text = (await files.read_source(cluster, found)).text
    return {"version": found["version"], "text": text or ",".join(COLUMNS) + "\n"}


class AdsVersion(files.InForce, files.VersionEffect):
    file: str | None
    """Its path, if it came from ADFLOW_ADS."""
    ads: int
    added: int
    changed: int
    removed: int


class AdsHistory(Shape):
    versions: list[AdsVersion]
    next: str | None


@ROUTES.get("/api/ads/history", "The versions of the ads", AdsHistory)
async def ads_history(cluster: Cluster, *, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None) -> Answer:
    """The oldest version comes first."""
    page = Page(limit, cursor)
    return await files.history(cluster, ADS, page, lambda _, row: {"file": row["file"], "ads": row["ads"]})
