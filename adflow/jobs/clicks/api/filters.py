"""The one filter of clicks: as a route's parameters, and on a frame.

In a filter an ad's name stands for its id, and a name that no day knows is an error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from heapq import nsmallest
from itertools import chain
from typing import Annotated, Any, Literal, TypedDict, TypeVar, cast

from pydantic import AfterValidator, Field

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, AnyOf, Id, about
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.errors import UserError
from adflow.formats.further import parse_address
from adflow.formats.rejects import quote
from adflow.jobs.clicks.adjustments import ADJUSTMENT_LINES
from adflow.jobs.clicks.ads import NO_TERMS
from adflow.jobs.clicks.api.shared import ROUTES, AdFilter, AreaFilter, ProvinceFilter, local_query
from adflow.jobs.clicks.bills import TERMS
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.rules.matchers import membership, merge, parse_range
from adflow.jobs.clicks.rules.model import BLACKLIST, RESENT
from adflow.jobs.clicks.store import stored_days
from adflow.jobs.clicks.tables import AD_DAYS, AD_MONTHS, PUBLISHER_DAYS, RULE_VERSIONS
from adflow.lazy import pl
from adflow.web.route import NAMERS, Shape

Only = TypeVar("Only", bound=Mapping[str, Any])
Kind = Literal["ad", "advertiser", "campaign", "publisher", "rule", "reason"]

_OFFERED = 3
# Comparing spellings costs some microseconds a name, so a shard compares no more than these.
_MOST_COMPARED = 20_000


def _read_addresses(text: str) -> str:
    """An address in its one spelling, or a range as it was written. Raises ValueError."""
    text = text.strip()
    if not _is_range(text) and (address := parse_address(text)):
        return address
    parse_range(text)
    return text


def _is_range(text: str) -> bool:
    return "/" in text or "-" in text


class CreditFilter(TypedDict, total=False):
    """The parts that a credit takes. It is of valid clicks, and its `reason` and `id` are the request's."""

    ad: AdFilter
    advertiser: Annotated[AnyOf[Id], about("Only these advertisers. An ad with none has `unknown`.")]
    campaign: Annotated[AnyOf[Id], about("Only these campaigns.")]
    publisher: Annotated[AnyOf[Id], about("Only these publishers. A click with none has `unknown`.")]
    area: AreaFilter
    province: ProvinceFilter
    user: Annotated[AnyOf[Id], about("Only these users.")]
    ip: Annotated[
        AnyOf[Annotated[str, AfterValidator(_read_addresses)]],
        about("Only these addresses, or ranges such as 192.0.2.0/24 and 192.0.2.10-192.0.2.20."),
    ]
    agent: Annotated[AnyOf[str], about("Only these user agents.")]
    rule: Annotated[AnyOf[Id], about("Only the clicks that these rules mark, in shadow too.")]


class ClickFilter(CreditFilter, total=False):
    """A click must pass every part, by matching any of its values. An empty or absent part passes all."""

    id: Annotated[AnyOf[Id], about("Only the clicks with these ids.")]
    reason: Annotated[AnyOf[Id], about("Only the clicks that are invalid for these rules, or `blacklist`.")]
    invalid: Annotated[bool, about("Only the invalid clicks.")]
    valid: Annotated[bool, about("Only the valid clicks.")]


# The column that a part reads, where it has another name.
_COLUMNS = {"rule": "marked_by", "invalid": "reason", "valid": "reason"}


def filtered_columns(only: ClickFilter) -> list[str]:
    """The columns that the filter reads."""
    return list(dict.fromkeys(_COLUMNS.get(name, name) for name, values in only.items() if values))


def passing(rows: pl.DataFrame, only: ClickFilter) -> pl.DataFrame:
    """The rows that pass. They are clicks or sums of clicks, and have the `filtered_columns`."""
    for test in _tests(only):
        rows = rows.filter(test)
    return rows


def _tests(only: ClickFilter) -> Iterator[pl.Expr]:
    given: dict[str, Any] = {name: values for name, values in only.items() if values}
    for name, values in given.items():
        if name in ("invalid", "valid"):
            yield (pl.col("reason") == "") == (name == "valid")
        elif name == "rule":
            marks = pl.concat_str(pl.lit(","), "marked_by", pl.lit(","))
            yield marks.str.contains_any([f",{rule}," for rule in values])
        elif name == "ip" and any(map(_is_range, values)):
            yield pl.col("ip").map_batches(lambda ips: _in_ranges(ips, only["ip"]), pl.Boolean)
        else:
            column = pl.col(name).fill_null(UNKNOWN) if name == "publisher" else pl.col(name)
            yield column.is_in(values)


def _in_ranges(addresses: pl.Series, texts: Sequence[str]) -> pl.Series:
    """IPv4 addresses are compared as numbers, and each distinct IPv6 address by itself."""
    ranges = [parse_range(text) for text in texts]
    parts = addresses.str.split_exact(".", 3).struct.unnest().cast(pl.Int64, strict=False)
    numbers = ((parts[:, 0] * 256 + parts[:, 1]) * 256 + parts[:, 2]) * 256 + parts[:, 3]
    others = addresses.filter(numbers.is_null()).drop_nulls().unique()
    found = addresses.is_in(list(filter(membership(merge(ranges)), others)))
    for first, last in ranges:
        if len(first) == 4:
            found |= numbers.is_between(int.from_bytes(first), int.from_bytes(last))
    return found.fill_null(False)


async def checked(cluster: Cluster, only: Only, also: Mapping[str, Collection[str]] | None = None) -> Only:
    """The filter with each ad's name replaced by the ids that have it. It may be any with a click's keys.

    Raises UserError for an advertiser, campaign, rule or reason that no day knows, unless it is among those
    of its kind in `also`. An ad that is neither an id nor a name stays, since it may yet be clicked.
    """
    for kind in ("advertiser", "campaign", "rule", "reason"):
        allowed = (also or {}).get(kind, ())
        if wanted := [name for name in only.get(kind, ()) if name not in allowed]:
            known = set(chain(*await cluster.gather(known_names_part, kind, wanted)))
            for name in (name for name in wanted if name not in known):
                raise UserError(
                    f"{kind}: no day knows {quote(name)}{await _offer(cluster, kind, name, allowed)}"
                )
    return cast(Only, {**only, "ad": await ad_ids(cluster, only["ad"])}) if only.get("ad") else only


async def _offer(cluster: Cluster, kind: str, name: str, others: Collection[str]) -> str:
    """The end of an error: the nearest names, or if none is near, some that there are."""
    for text, words in ((name, "; did you mean {}?"), ("", "; try one such as {}")):
        found = dict(chain(*await cluster.gather(near_names_part, kind, text, _OFFERED)))
        if nearest := _ranked(text, found | dict.fromkeys(others), _OFFERED):
            return words.format(" or ".join(map(quote, nearest)))
    return ""


async def ad_ids(cluster: Cluster, ads: Sequence[str]) -> tuple[str, ...]:
    """The ads by their ids, sorted. A text that is no ad's id stands for those that have it as their name."""
    ids = set(chain(*await cluster.gather(known_names_part, "ad", ads))) if ads else set()
    if others := [ad for ad in ads if ad not in ids]:
        named = list(chain(*await cluster.gather(named_ads_part, others)))
        found = {name for _, name in named}
        ids |= {ad for ad, _ in named} | {ad for ad in others if ad.casefold() not in found}
    return tuple(sorted(ids))


async def names_of_ads(cluster: Cluster, ads: Sequence[str], days: Sequence[str] = ()) -> dict[str, str]:
    """Each ad's name on the last of these days that has its clicks, or by default in the last such month."""
    by_shard, names = defaultdict(list), dict[str, str]()
    for ad in ads:
        by_shard[shard_of(ad, cluster.settings.partitions)].append(ad)
    for shard, own in by_shard.items():
        names |= await cluster.ask(shard, last_names_part, own, days)
    return names


NAMERS["ad"] = names_of_ads


@local_query
def last_names_part(view: View, ads: Sequence[str], days: Sequence[str]) -> dict[str, str]:
    found: dict[str, str | None] = {}
    for period in sorted(days or stored_days(view, AD_MONTHS), reverse=True):
        keys = [join_key(period, ad) for ad in ads if ad not in found]
        for key, row in view.rows(AD_DAYS if days else AD_MONTHS).load(keys).items():
            for line in [row] if days else row:
                found[split_key(key)[1]] = (line[TERMS] or NO_TERMS)[2]
    return {ad: name for ad, name in found.items() if name}


class Name(Shape):
    value: str
    name: str | None
    """An ad's name."""


class Names(Shape):
    names: list[Name]


@ROUTES.get("/api/names", "Names that are near some text, to suggest as one types", Names)
async def suggest_names(
    cluster: Cluster,
    *,
    kind: Annotated[Kind, about("What is being named.")],
    text: Annotated[str, Field(max_length=300, description="What has been typed so far.")] = "",
    limit: Annotated[int, Field(ge=1, le=100, description="The most names to give.")] = 10,
) -> Answer:
    """Those that start with the text come first, then those that hold it, and then those spelt alike."""
    found = dict(chain(*await cluster.gather(near_names_part, kind, text, limit)))
    return {"names": [{"value": value, "name": found[value]} for value in _ranked(text, found, limit)]}


@local_query
def known_names_part(view: View, kind: str, wanted: Sequence[str]) -> list[str]:
    if kind == "ad":
        keys = [join_key(month, ad) for month in stored_days(view, AD_MONTHS) for ad in wanted]
        return [split_key(key)[1] for key in view.rows(AD_MONTHS).load(keys)]
    missing = set(wanted)
    for value, _ in _names(view, kind):
        missing.discard(value)
        if not missing:
            break
    return [name for name in wanted if name not in missing]


@local_query
def named_ads_part(view: View, names: Sequence[str]) -> list[tuple[str, str]]:
    """The id and the folded name of each ad that has had one of these names, in any case."""
    wanted = {name.casefold() for name in names}
    return list(
        {(ad, name.casefold()) for ad, name in _names(view, "ad") if name and name.casefold() in wanted}
    )


@local_query
def near_names_part(view: View, kind: str, text: str, limit: int) -> list[tuple[str, str | None]]:
    found: dict[str, str | None] = {}
    for value, name in _names(view, kind):
        found[value] = found.get(value) or name
    return [(value, found[value]) for value in _ranked(text, found, limit)]


def _names(view: View, kind: str) -> Iterator[tuple[str, str | None]]:
    """Each value that this shard knows, with an ad's name. The newest month comes first. Some repeat."""
    if kind in ("rule", "reason"):
        yield from ((name, None) for name in (BLACKLIST, RESENT))
        for _, version in view.rows(RULE_VERSIONS).scan():
            yield from ((rule["name"], None) for rule in version["rules"])
    elif kind == "publisher":
        yield from ((split_key(key)[1], None) for key, _ in view.rows(PUBLISHER_DAYS).scan())
    elif kind == "ad":
        yield from ((ad, name) for ad, _, _, name in _terms(view))
    else:
        values = (
            advertiser if kind == "advertiser" else campaign for _, advertiser, campaign, _ in _terms(view)
        )
        yield from ((value, None) for value in chain([UNKNOWN] * (kind == "advertiser"), values) if value)


def _terms(view: View) -> Iterator[Sequence[Any]]:
    """Each ad with an advertiser, campaign and name that a day or an adjustment gave it."""
    for month in sorted(stored_days(view, AD_MONTHS), reverse=True):
        for key, lines in view.rows(AD_MONTHS).scan(month):
            yield from ((split_key(key)[1], *(line[TERMS] or NO_TERMS)[:3]) for line in reversed(lines))
    for _, row in view.rows(ADJUSTMENT_LINES).scan():
        yield from (line[:4] for line in row["lines"])


def _ranked(text: str, names: Mapping[str, str | None], limit: int) -> list[str]:
    """The values that are nearest to the text, by themselves or by their names, in any case."""
    text, by_spelling = text.strip().casefold(), defaultdict(list)
    for value, name in names.items():
        for spelling in filter(None, (value, name)):
            by_spelling[spelling.casefold()].append(value)
    holding = (spelling for spelling in by_spelling if text in spelling)
    best = nsmallest(2 * limit, holding, lambda s: (s != text, not s.startswith(text), id_order(s)))
    if len(best) < limit:
        best += get_close_matches(text, list(by_spelling)[:_MOST_COMPARED], limit)
    return list(dict.fromkeys(value for spelling in best for value in sorted(by_spelling[spelling])))[:limit]
