"""What can be asked of the click job, one query a module. See `adflow.engine.queries`."""

from adflow.jobs.clicks.queries.ad_names import ad_names_part
from adflow.jobs.clicks.queries.bill import bill_part
from adflow.jobs.clicks.queries.blacklist import banned_part, newest_bans_part, sorted_bans_part
from adflow.jobs.clicks.queries.commands import command_progress_part, command_results_part
from adflow.jobs.clicks.queries.count_groups import groups_part, lacking_hours_part, leading_groups_part
from adflow.jobs.clicks.queries.count_pages import city_counts_part, group_sums_part
from adflow.jobs.clicks.queries.days import day_totals_part
from adflow.jobs.clicks.queries.ledger import ledger_part
from adflow.jobs.clicks.queries.near_limit import leading_near_users_part
from adflow.jobs.clicks.queries.open_clicks import click_days_part, open_clicks_part
from adflow.jobs.clicks.queries.preview import preview_part
from adflow.jobs.clicks.queries.rule_activity import is_closed_part, marked_values_part, quarters_part
from adflow.jobs.clicks.queries.rule_changes import (
    minute_days_part,
    packed_rules_part,
    rule_request_part,
    standings_part,
    stored_clicks_part,
)
from adflow.jobs.clicks.queries.rules import (
    history_part,
    judging_part,
    moved_part,
    rule_messages_part,
    rule_sums_part,
    versions_part,
)
from adflow.jobs.clicks.queries.top import rankings_part
from adflow.jobs.clicks.queries.trend import busiest_series_part, last_click_minute_part, series_part
from adflow.jobs.clicks.queries.users import found_users_part
from adflow.jobs.clicks.queries.what_if import changed_bans_part, moved_leaders_part
from adflow.jobs.clicks.queries.why import why_part

LOCAL_QUERIES = (
    ad_names_part,
    banned_part,
    bill_part,
    busiest_series_part,
    changed_bans_part,
    city_counts_part,
    click_days_part,
    command_progress_part,
    command_results_part,
    day_totals_part,
    minute_days_part,
    found_users_part,
    group_sums_part,
    groups_part,
    history_part,
    is_closed_part,
    judging_part,
    lacking_hours_part,
    last_click_minute_part,
    leading_groups_part,
    leading_near_users_part,
    ledger_part,
    marked_values_part,
    moved_leaders_part,
    moved_part,
    newest_bans_part,
    open_clicks_part,
    packed_rules_part,
    preview_part,
    quarters_part,
    rankings_part,
    rule_messages_part,
    rule_request_part,
    rule_sums_part,
    series_part,
    sorted_bans_part,
    standings_part,
    stored_clicks_part,
    versions_part,
    why_part,
)
