"""The click job's stages: route → screen → count and trend → rank."""

from collections.abc import Callable, Mapping
from functools import partial

from adflow.engine.batch import Batch
from adflow.engine.job import Job, Source, Stage
from adflow.formats.files import read_areas
from adflow.jobs.clicks import schema, tables
from adflow.jobs.clicks.areas import Areas
from adflow.jobs.clicks.count import count
from adflow.jobs.clicks.evidence import keep_evidence
from adflow.jobs.clicks.leaders import is_ranked
from adflow.jobs.clicks.queries import PROBES
from adflow.jobs.clicks.rank import mark_final, rank
from adflow.jobs.clicks.retraction import is_settled
from adflow.jobs.clicks.screen import route, screen
from adflow.jobs.clicks.trend import trend
from adflow.settings import Settings


def build(
    settings: Settings,
    *,
    route: Callable[[Batch], None] = route,
    screen: Callable[[Batch], None] = screen,
    areas: Mapping[str, str] | None = None,
) -> Job:
    """A report brings its own first two rules. `areas` replaces the settings'."""
    if areas is None:
        areas = read_areas(settings.areas) if settings.areas else {}
    stages = (
        Stage(
            "route",
            route,
            "Check each click and send it to its user's partition.",
            source=Source(settings.click_topic, schema.CLICK),
        ),
        Stage(
            "screen",
            screen,
            "Count clicks per user and ad, ban offenders and take their clicks back.",
            tables=(
                tables.USER_ADS,
                tables.WATCHED,
                tables.OFFENCES,
                tables.USERS,
                tables.COMMANDS,
                tables.EVIDENCE,
                tables.RETRACTIONS,
                tables.JUDGED_BY,
                tables.LEDGER,
            ),
            settled=is_settled,
            archive=keep_evidence,
        ),
        Stage(
            "count",
            partial(count, Areas(areas)),
            "Count clicks per day, ad, province and city.",
            tables=(tables.COUNTS, tables.PROVINCE_ADS, tables.LEADERS, tables.JUDGED_BY),
            settled=is_ranked,
        ),
        Stage("trend", trend, "Count valid clicks per ad and minute.", tables=(tables.TREND, tables.LEDGER)),
        Stage(
            "rank",
            rank,
            "Keep the top ads of each province and area, and each day's totals.",
            tables=(tables.CONTENDERS, tables.TOP_ADS, tables.DAY_TOTALS, tables.LEDGER),
            on_close=mark_final,
        ),
    )
    return Job("clicks", stages, PROBES)
