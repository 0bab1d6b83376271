"""What can be asked of the click job. A subject's local queries, query and command share a file."""

from adflow.jobs.clicks.api import (
    adjust,
    ads,
    apply,
    bans,
    bill,
    clicks,
    counts,
    days,
    events,
    operators,
    rules,
    shared,
    suspects,
    trend,
    what_if,
    why,
)

# Importing a subject lists its local queries, and adds its subcommands to their group.
__all__ = ["COMMANDS", "LOCAL_QUERIES", "apply", "operators", "why"]

LOCAL_QUERIES = tuple(shared.LOCAL_QUERIES)
COMMANDS = (
    days.ledger_command,
    days.top_ads_command,
    counts.counts_command,
    events.conversions_command,
    trend.trend_command,
    clicks.clicks_command,
    bill.bill_command,
    ads.ads_command,
    adjust.adjust_command,
    what_if.what_if_command,
    suspects.suspects_command,
    bans.blacklist_command,
    rules.rules_command,
)
