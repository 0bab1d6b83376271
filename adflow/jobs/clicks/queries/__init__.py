"""What can be asked of the click job, one question a module. See `adflow.engine.queries`."""

from adflow.jobs.clicks.queries.blacklist import banned_part, newest_bans_part
from adflow.jobs.clicks.queries.commands import outcomes_part
from adflow.jobs.clicks.queries.counts import counts_part, sums_part
from adflow.jobs.clicks.queries.days import day_totals_part
from adflow.jobs.clicks.queries.ledger import ledger_part
from adflow.jobs.clicks.queries.near_limit import near_limit_part
from adflow.jobs.clicks.queries.top import top_ads_part
from adflow.jobs.clicks.queries.trend import busiest_part, newest_minute_part, trend_part
from adflow.jobs.clicks.queries.what_if import moved_leaders_part, rejudged_part
from adflow.jobs.clicks.queries.why import why_part

LOCAL_QUERIES = (
    banned_part,
    busiest_part,
    counts_part,
    day_totals_part,
    ledger_part,
    moved_leaders_part,
    near_limit_part,
    newest_bans_part,
    newest_minute_part,
    outcomes_part,
    rejudged_part,
    sums_part,
    top_ads_part,
    trend_part,
    why_part,
)
