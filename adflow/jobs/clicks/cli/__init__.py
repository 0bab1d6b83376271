"""The commands of the click job."""

from adflow.jobs.clicks.cli import blacklist, rules, views, what_if

COMMANDS = (
    views.ledger,
    views.top_ads,
    views.counts,
    views.trend,
    views.clicks,
    views.bill,
    what_if.what_if,
    blacklist.blacklist,
    rules.rules,
)
