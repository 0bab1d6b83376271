"""How the click job's tables move to another number of shards."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from adflow.engine.days.closer import CALENDAR
from adflow.engine.days.day_state import read_day_states
from adflow.engine.frames import by_shard
from adflow.engine.ranking import top
from adflow.engine.state.shard import View
from adflow.engine.state.spread import Move, Rule, expect_none
from adflow.engine.state.table import Table, join_key, split_key
from adflow.errors import UserError
from adflow.formats.files import read_areas
from adflow.jobs.clicks import tables
from adflow.jobs.clicks.areas import Areas
from adflow.jobs.clicks.bills.ads import NO_ADS, read_ads
from adflow.jobs.clicks.screen import Progress, copy_counts
from adflow.jobs.clicks.store import BLOCK_ROWS, Clicks, trim_cache
from adflow.jobs.clicks.tables import AREA_ADS, JUDGED_BY, LEADERS, PROVINCE_ADS
from adflow.settings import Settings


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
