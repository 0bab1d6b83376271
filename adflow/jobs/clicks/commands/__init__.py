"""The click job's commands.

They only ask a worker, and must start quickly. So they import none of its queries, and one that reads a file
imports the reader when it runs.
"""

from adflow.jobs.clicks.commands import bans, bills, counts, rules

COMMANDS = (
    counts.ledger_command,
    counts.top_ads_command,
    counts.counts_command,
    counts.conversions_command,
    counts.trend_command,
    counts.clicks_command,
    bills.bill_command,
    bills.ads_command,
    bills.adjust_command,
    rules.what_if_command,
    rules.suspects_command,
    bans.blacklist_command,
    rules.rules_command,
)
