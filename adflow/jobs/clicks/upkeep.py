"""The click job's part in running an app: metrics, the audit, forgetting, repartitioning and the demo."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from adflow.cli.client import Client
from adflow.cli.render import show
from adflow.engine.access.audit import Entry, in_order, read_index
from adflow.engine.access.forget import Remnant, erase_rows, user_of
from adflow.engine.batch import Batch
from adflow.engine.days.closer import CALENDAR
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.days.day_state import read_day_states
from adflow.engine.frames import by_shard
from adflow.engine.ranking import top
from adflow.engine.state.shard import View
from adflow.engine.state.spread import Move, Rule, expect_none
from adflow.engine.state.table import Table, join_key, split_key
from adflow.errors import UserError
from adflow.formats.files import read_areas
from adflow.jobs.clicks import tables
from adflow.jobs.clicks.api.operators import describe_command
from adflow.jobs.clicks.bills import NO_ADS, read_ads
from adflow.jobs.clicks.listing import kept_topic
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.rules.file import starting_rules
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.rules.versions import version_in_force
from adflow.jobs.clicks.screen import Progress, copy_counts
from adflow.jobs.clicks.store import BLOCK_ROWS, Clicks, stored_days, trim_cache
from adflow.jobs.clicks.tables import (
    AREA_ADS,
    COMMANDS,
    EVIDENCE,
    JUDGED_BY,
    LEADERS,
    LEDGER,
    MOVED_BY_RULES,
    PROVINCE_ADS,
    RETRACTIONS,
    RULE_TOTALS,
    RULE_VERSIONS,
    SIGHTED_RULES,
    UNSETTLED_COMMANDS,
    USERS,
)
from adflow.jobs.clicks.top import Areas
from adflow.settings import Settings
from adflow.web.metrics import ShardGauge

# Counting the bans reads every user who has a ban state. Past this many, it is done at most once a minute.
_MANY_USERS = 10_000
# By shard: until when a count may be given again, and that count.
_counted_bans: dict[int, tuple[int, int]] = {}


def _invalid_clicks(view: View) -> int:
    _gross, invalid = view.rows(LEDGER).get("screen", (0, 0))
    return int(invalid)


def _invalid_by_reason(view: View) -> dict[str, int]:
    by_rule = {rule: gained - lost for rule, (gained, lost) in view.rows(RULE_TOTALS).scan()}
    return by_rule | {BLACKLIST: _invalid_clicks(view) - sum(by_rule.values())}


def _banned_users(view: View) -> int:
    until_ms, count = _counted_bans.get(view.shard.index, (0, 0))
    if view.now_ms >= until_ms:
        banned = [bool(row["banned_from"]) for _, row in view.rows(USERS).scan()]
        count = sum(banned)
        if len(banned) > _MANY_USERS:
            _counted_bans[view.shard.index] = (view.now_ms + MINUTE_MS, count)
    return count


METRICS = [
    ShardGauge("adflow_invalid_clicks", "Clicks refused or taken back.", _invalid_clicks),
    ShardGauge(
        "adflow_invalid_clicks_by_reason", "Invalid clicks by their reason.", _invalid_by_reason, "reason"
    ),
    ShardGauge("adflow_banned_users", "Users on the blacklist.", _banned_users),
]


def _commands(view: View, after: str) -> Iterator[Entry]:
    for user, id_, _ in read_index(view, COMMANDS.name, after):
        # This is read first, so that a command is never called settled beside figures from before that.
        unsettled = view.rows(UNSETTLED_COMMANDS).get(user, [])
        command = describe_command(view.rows(COMMANDS).get(join_key(user, id_)), unsettled, 1)
        names = ("time_ms", "actor", "reason", "action", "id", "taken_back", "restored", "settled")
        yield Entry(**{name: command[name] for name in names}, target=user, detail=_describe(command))


def _describe(command: dict[str, Any]) -> str:
    day = command["banned_from"]
    effect = "Left as it was." if command["ignored"] else f"Banned from {day}." if day else "Not banned."
    if command["skipped"]:
        effect = f"Skipped, as the id is {command['skipped']}."
    return effect + (" Inserted into MySQL's black_list." if command["source"] == "mysql" else "")


def _has_followed_rules(view: View) -> bool:
    retracting = view.rows(USERS).load([user for user, _ in view.rows(RETRACTIONS).scan()])
    is_banning = any(row.get("cause") for row in retracting.values())
    return (
        is_judged(view)
        and not is_banning
        and not any(row["caused"] for _, row in view.rows(SIGHTED_RULES).scan())
    )


def _rule_versions(view: View, after: str) -> list[Entry]:
    newest, is_done = version_in_force(view), _has_followed_rules(view)
    moved, entries = dict(view.rows(MOVED_BY_RULES).scan()), []
    for key, row in view.rows(RULE_VERSIONS).scan():
        names = ", ".join(rule["name"] + " (shadow)" * (rule["mode"] == "shadow") for rule in row["rules"])
        taken_back, restored = moved.get(key, (0, 0))
        entries.append(
            Entry(
                **{name: row[name] for name in ("time_ms", "actor", "reason", "id")},
                action="apply_rules",
                target=str(row["version"]),
                detail=f"Rules: {names or 'none'}.",
                taken_back=taken_back,
                restored=restored,
                settled=is_done or row["version"] < newest,
            )
        )
    return in_order(entries, after)


SOURCES = (_commands, _rule_versions)


def _erase_evidence(batch: Batch, users: Collection[str], after: str) -> tuple[list[str], str]:
    """`keep_evidence` adds no more for the days that are still open."""
    rows, after = erase_rows(batch, EVIDENCE, users, after)
    return [user_of(EVIDENCE, key) for key in rows], after


ERASERS = {"evidence": _erase_evidence}


def remains(view: View, user: str) -> Iterator[Remnant]:
    if days := [day for day in stored_days(view) if list(Clicks(view.shard, day).of_users([user], ["user"]))]:
        yield Remnant("The clicks of open days, with any IP and agent, and what rules noted of them", days)
    if view.rows(USERS).get(user) or any(view.rows(COMMANDS).scan(user)):
        yield Remnant(
            "The ban state, offences and commands, and a ban's copy in Redis and MySQL",
            until="for good, since verdicts rest on them",
        )
    if view.settings.keep_clicks:
        until = f"for about {view.settings.history_days:g} days after their day closes"
        yield Remnant(f"Any clicks in the topic {kept_topic(view.settings)}", until=until)


def stored_settings(view: View) -> dict[str, Any]:
    """The settings that the open days follow. Work under way is finished with these, not a command's own."""
    stored = dict(view.rows(JUDGED_BY).scan())
    if any(entry["step"] == "close count" for _, entry in view.rows(CALENDAR).scan("clicks")):
        _require_same_files(view.settings, stored)
    settings: dict[str, Any] = {}
    if "screen" in stored:
        settings["ban_threshold"] = stored["screen"]["threshold"]
    if "count" in stored:
        settings["top_n"] = stored["count"]["top_n"]
    return settings


def _require_same_files(settings: Settings, stored: dict[str, Any]) -> None:
    """The workers rank and price an open day again by their own files. A closing day keeps what it has."""
    areas = Areas(read_areas(settings.areas) if settings.areas else {})
    ads = read_ads(settings.ads, time_format=settings.time_format) if settings.ads else NO_ADS
    for variable, digest, last_digest in (
        ("ADFLOW_AREAS", areas.digest, stored.get("count", {}).get("areas_digest")),
        ("ADFLOW_ADS", ads.digest, stored.get("ads", {}).get("digest")),
    ):
        if last_digest not in (digest, None):
            raise UserError(
                f"a day is just closing, and this command's {variable} is not the one that the workers last "
                "ran with; give it that one, and change the file afterwards"
            )


def _judge_again(move: Move, table: Table) -> None:
    """At rest the shards agree. The new ones have yet to show their clicks to the rules."""
    for key, values in move.rows(table):
        move.put_everywhere(table, key, values[0] | {"step": "clicks"} if key == "screen" else values[0])


def _split_blocks(move: Move, table: Table) -> None:
    """Each click goes to its user's shard with its marks, and gets a new number there."""
    states = [read_day_states(View(shard, move.settings, 0), "screen") for shard in move.old]
    for day, rows in move.rows(table):
        olds = [Progress(**row) for row in rows]
        version, news = max(old.version for old in olds), [Clicks(shard, day) for shard in move.new]
        for stored in (Clicks(shard, day) for shard in move.old):
            for first in range(stored.spans[0].first if stored.spans else 0, stored.rows, 8 * BLOCK_ROWS):
                clicks = stored.read_whole(None, first, first + 8 * BLOCK_ROWS)
                for index, part in by_shard(clicks, clicks["user"], len(news)):
                    news[index].append_marked(
                        part.drop("n"), version, stored.bits_of(part["n"].to_numpy())[1]
                    )
                    trim_cache(move.new[index])
                move.flush()
        is_open = any(state.get(day) == "open" for state in states)
        judged = {key: 0 for old in olds for key in old.judged} if is_open else {}
        for shard, new in zip(move.new, news, strict=True):
            progress = Progress(new.rows, version, stored=new.rows, recounted=new.rows, judged=judged)
            # Stored rows of `user_ads` move by their keys. If they lag behind, these replace them.
            if all(old.copied == old.clicks for old in olds):
                progress.copied = new.rows
            while any(old.copied for old in olds) and progress.copied < new.rows:
                progress.copied = copy_counts(shard, new, progress.copied, 8 * BLOCK_ROWS)
                move.flush()
            move.put(table, shard.index, day, vars(progress) if new.rows else None)


def _leave_behind(move: Move, table: Table) -> None:
    """For a table that `_split_blocks` writes, or that the workers make again from the blocks."""


def _rank_again(move: Move, table: Table) -> None:
    """A new shard's leaders may have led no old shard, so they are found from the counts."""
    for key, _ in move.rows(table):
        day, kind, place = split_key(key)
        valid: defaultdict[int, dict[str, int]] = defaultdict(dict)
        counts = AREA_ADS if kind == "area" and _has_areas(move, day) else PROVINCE_ADS
        for shard in move.old:
            for row_key, (gross, invalid) in shard.rows(counts).scan(day, place):
                ad = split_key(row_key)[2]
                valid[move.shard_of(ad)][ad] = gross - invalid
        for index, clicks in valid.items():
            move.put(table, index, key, top(clicks, move.settings.top_n))


def _has_areas(move: Move, day: str) -> bool:
    return any(next(shard.rows(AREA_ADS).scan(day), None) for shard in move.old)


def _send_leaders(move: Move, table: Table) -> None:
    move.flush()
    for shard in move.new:
        for key, leaders in shard.rows(LEADERS).scan():
            move.put(table, move.shard_of(split_key(key)[0]), join_key(key, str(shard.index)), leaders)


RULES: dict[Table, Rule] = {
    tables.CLICK_DAYS: _split_blocks,
    **dict.fromkeys(
        [tables.CLICK_SPANS, tables.CLICK_BLOCKS, tables.CLICK_MARKS, tables.WATCHED], _leave_behind
    ),
    **dict.fromkeys([tables.SIGHTED_RULES, tables.SIGHTING_SPANS, tables.SIGHTING_BLOCKS], _leave_behind),
    tables.HELD_CHANGES: expect_none,
    JUDGED_BY: _judge_again,
    LEADERS: _rank_again,
    tables.CONTENDERS: _send_leaders,
}


def prepare(client: Client) -> None:
    """Apply the starting rules, unless an earlier run has, or its user has applied their own."""
    if not client.get("/api/rules")["version"]:
        client.post("/api/rules", {"text": starting_rules(), "reason": "the demo's starting rules"})
        show("Applied the starting rules. To read them: adflow rules init")
