"""The click job's part in running an app: its entries in the audit, forgetting a user, and repartitioning."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from adflow.engine.access.audit import Entry, in_order, read_index
from adflow.engine.access.forget import Remnant, erase_rows, user_of
from adflow.engine.batch import Batch
from adflow.engine.days.closer import CALENDAR
from adflow.engine.days.day_state import read_day_states
from adflow.engine.frames import by_shard
from adflow.engine.ranking import top
from adflow.engine.repartition import Move, Rule, expect_none, leave_behind
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key, split_key
from adflow.errors import UserError
from adflow.formats.files import read_areas
from adflow.jobs.clicks import adjustments, clearing, tables
from adflow.jobs.clicks.api.files import moved_by_rules
from adflow.jobs.clicks.api.operators import describe_command
from adflow.jobs.clicks.bills import as_money
from adflow.jobs.clicks.click import to_micros
from adflow.jobs.clicks.events import HELD_IMPRESSIONS
from adflow.jobs.clicks.history import ID_STEP, LAST_WRITTEN, blank_kept_clicks, kept_topic
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.pricing import ads_version, is_priced, moved_by_ads
from adflow.jobs.clicks.rules.versions import version_in_force
from adflow.jobs.clicks.screen import Progress, copy_counts
from adflow.jobs.clicks.store import BLOCK_ROWS, Clicks, stored_days, trim_cache
from adflow.jobs.clicks.top import Areas
from adflow.settings import Settings


def _commands(view: View, after: str) -> Iterator[Entry]:
    for user, id_, _ in read_index(view, tables.COMMANDS.name, after):
        # This is read first, so that a command is never called settled beside figures from before that.
        unsettled = view.rows(tables.UNSETTLED_COMMANDS).get(user, [])
        command = describe_command(view.rows(tables.COMMANDS).get(join_key(user, id_)), unsettled, 1)
        names = ("time_ms", "actor", "reason", "action", "id", "taken_back", "restored", "settled")
        yield Entry(
            **{name: command[name] for name in names},
            target=user,
            detail=_describe(command),
            **_moved(command),
        )


def _moved(command: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases counted no money, and release 1 no clicks."""
    figures: dict[str, Any] = {}
    if command["taken_back"] is not None:
        figures["clicks"] = command["taken_back"] + command["restored"]
    if command["taken_back_amount"] is not None:
        figures["amount"] = as_money(
            to_micros(command["restored_amount"]) - to_micros(command["taken_back_amount"])
        )
    return figures


def _describe(command: dict[str, Any]) -> str:
    day = command["banned_from"]
    effect = "Left as it was." if command["ignored"] else f"Banned from {day}." if day else "Not banned."
    if command["skipped"]:
        effect = f"Skipped, as the id is {command['skipped']}."
    return effect + (" Inserted into MySQL's black_list." if command["source"] == "mysql" else "")


def _has_followed_rules(view: View) -> bool:
    retracting = view.rows(tables.USERS).load([user for user, _ in view.rows(tables.RETRACTIONS).scan()])
    is_banning = any(row.get("cause") for row in retracting.values())
    return (
        is_judged(view)
        and not is_banning
        and not any(row["backfill"] for _, row in view.rows(tables.REKEYED_RULES).scan())
    )


def _rule_versions(view: View, after: str) -> list[Entry]:
    newest, is_done = version_in_force(view), _has_followed_rules(view)
    entries = []
    for _, row in view.rows(tables.RULE_VERSIONS).scan():
        names = ", ".join(rule["name"] + " (shadow)" * (rule["mode"] == "shadow") for rule in row["rules"])
        entries.append(
            Entry(
                **{name: row[name] for name in ("time_ms", "actor", "reason", "id")},
                action="apply_rules",
                target=str(row["version"]),
                detail=f"Rules: {names or 'none'}.",
                **moved_by_rules(view, row["version"]),
                settled=is_done or row["version"] < newest,
            )
        )
    return in_order(entries, after)


def _ads_versions(view: View, after: str) -> list[Entry]:
    entries = []
    for _, row in view.rows(tables.AD_VERSIONS).scan():
        moved = moved_by_ads(view, row["version"])
        entries.append(
            Entry(
                **{name: row[name] for name in ("time_ms", "actor", "reason", "id")},
                action="apply_ads",
                target=str(row["version"]),
                detail=f"Ads: {row['ads']:,}.",
                clicks=moved["clicks"],
                amount=moved["amount"],
                settled=is_priced(view) or row["version"] < ads_version(view),
            )
        )
    return in_order(entries, after)


SOURCES = (_commands, _rule_versions, _ads_versions, adjustments.audit_entries, clearing.audit_entries)


def _erase_evidence(batch: Batch, users: Collection[str], after: str) -> tuple[list[str], str]:
    """No more is added when the days that are still open close."""
    rows, after = erase_rows(batch, tables.EVIDENCE, users, after)
    return [user_of(tables.EVIDENCE, key) for key in rows], after


ERASERS = {"evidence": _erase_evidence}
BLANKERS = {"clicks": blank_kept_clicks}


def remains(view: View, user: str) -> Iterator[Remnant]:
    if days := [day for day in stored_days(view) if list(Clicks(view.shard, day).of_users([user], ["user"]))]:
        yield Remnant("The clicks of open days, with any IP and agent, and what rules noted of them", days)
    if view.rows(tables.USERS).get(user) or any(view.rows(tables.COMMANDS).scan(user)):
        yield Remnant(
            "The ban state, offences and commands, and a ban's copy in Redis, MySQL and the workers' logs",
            until="for good, since verdicts rest on them",
        )
    settings = view.settings
    yield Remnant(
        "On final days, each click's time, ad, place, publisher, cost and verdict, and a one-way digest of "
        "its id, with no user",
        until=f"for the {settings.history_days:g} days of history",
    )
    yield Remnant(
        f"The clicks as they were before blanking, in Kafka's {settings.app_id}-archive",
        until="until compaction: about a day, while a worker runs",
    )
    if settings.keep_clicks or view.rows(tables.PUBLIC_TOPIC).get(LAST_WRITTEN):
        yield Remnant(
            f"Any clicks of days that had closed, with all their fields, in the topic {kept_topic(settings)}",
            until="for as long as that topic keeps them; adflow never changes it",
        )


def stored_settings(view: View) -> dict[str, Any]:
    """The settings that the open days follow. Work under way is finished with these, not a command's own."""
    stored = dict(view.rows(tables.JUDGED_BY).scan())
    if any(entry["step"] == "close count" for _, entry in view.rows(CALENDAR).scan("clicks")):
        _require_same_areas(view.settings, stored)
    settings: dict[str, Any] = {}
    if "screen" in stored:
        settings["ban_threshold"] = stored["screen"]["threshold"]
    if "count" in stored:
        settings["top_n"] = stored["count"]["top_n"]
    return settings


def _require_same_areas(settings: Settings, stored: dict[str, Any]) -> None:
    """The workers rank an open day again by their own file. A closing day keeps what it has."""
    areas = Areas(read_areas(settings.areas) if settings.areas else {})
    if stored.get("count", {}).get("areas_digest") not in (areas.digest, None):
        raise UserError(
            "a day is just closing, and this command's ADFLOW_AREAS is not the one that the workers last "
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


def _follow_block_ids(move: Move, table: Table) -> None:
    """A kept block stays whole. It goes to the one shard that might otherwise make its id again."""
    for key, [row] in move.rows(table):
        move.put(table, int(split_key(key)[1]) % ID_STEP % len(move.new), key, row)
        if table.is_archived:
            move.flush()


def _public_topic(move: Move, table: Table) -> None:
    for key, rows in move.rows(table):
        if key == LAST_WRITTEN:
            move.put_everywhere(table, key, max(rows))
        else:
            move.put(table, 0, key, rows[0])


def _rank_again(move: Move, table: Table) -> None:
    """A new shard's leaders may have led no old shard, so they are found from the counts."""
    for key, _ in move.rows(table):
        day, kind, place = split_key(key)
        valid: defaultdict[int, dict[str, int]] = defaultdict(dict)
        counts = tables.AREA_ADS if kind == "area" and _has_areas(move, day) else tables.PROVINCE_ADS
        for shard in move.old:
            for row_key, (gross, invalid) in shard.rows(counts).scan(day, place):
                ad = split_key(row_key)[2]
                valid[move.shard_of(ad)][ad] = gross - invalid
        for index, clicks in valid.items():
            move.put(table, index, key, top(clicks, move.settings.top_n))


def _has_areas(move: Move, day: str) -> bool:
    return any(next(shard.rows(tables.AREA_ADS).scan(day), None) for shard in move.old)


def _send_leaders(move: Move, table: Table) -> None:
    move.flush()
    for shard in move.new:
        for key, leaders in shard.rows(tables.LEADERS).scan():
            move.put(table, move.shard_of(split_key(key)[0]), join_key(key, str(shard.index)), leaders)


RULES: dict[Table, Rule] = {
    tables.CLICK_DAYS: _split_blocks,
    **dict.fromkeys([tables.CLICK_SPANS, tables.CLICK_BLOCKS, tables.CLICK_MARKS], leave_behind),
    # The rules make these again, as they are shown the moved clicks.
    **dict.fromkeys([tables.REKEYED_RULES, tables.REKEYED_SPANS, tables.REKEYED_BLOCKS], leave_behind),
    tables.WATCHED: leave_behind,
    **dict.fromkeys([tables.KEPT_SPANS, tables.KEPT_BLOCKS], _follow_block_ids),
    tables.PUBLIC_TOPIC: _public_topic,
    tables.HELD_CHANGES: expect_none,
    tables.HELD_CLICKS: expect_none,
    HELD_IMPRESSIONS: expect_none,
    tables.JUDGED_BY: _judge_again,
    tables.LEADERS: _rank_again,
    tables.CONTENDERS: _send_leaders,
}
