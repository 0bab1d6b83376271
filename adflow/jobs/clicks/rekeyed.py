"""The rules that count by something other than the user, such as the IP.

Each click that such a rule sees is rekeyed: a copy with the few fields that the rule needs goes to the shard
of its `by` values. There the `judge` agent stores it, and sends back the numbers of the clicks to mark.
"""

from __future__ import annotations

from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.dates import start_of
from adflow.engine.days.day_state import read_day_states
from adflow.engine.frames import by_shard, by_value, repeated
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks import channels, tables
from adflow.jobs.clicks.clearing import times_cleared
from adflow.jobs.clicks.click import STANDARD, Fields, columns_for, further_fields, where
from adflow.jobs.clicks.rules import kinds
from adflow.jobs.clicks.rules.counters import Judge
from adflow.jobs.clicks.rules.model import Rule
from adflow.jobs.clicks.rules.versions import ActiveRule, Versions, version_in_force
from adflow.jobs.clicks.store import Blocks, trim_cache
from adflow.lazy import np, pl

# The rows of `rule_messages`: for all copies and marks, and for those of a new version's backfill.
FOR_ALL, FOR_NEW_RULES = "all", "for new rules"
# The part of a rule that counts travels with the copies, so a shard need not have the version yet.
_COUNTING = ("name", "kind", "by", "within_ms", "over", "per_ms", "distinct", "void")
# In pages of rows, for one batch: the copies that are judged beyond as many as came, and the rows read again.
_SHOWN_PAGES, _READ_PAGES = 25, 100
_IDLE_MS = 300_000


def send_rekeyed(
    batch: Batch, day: str, active: ActiveRule, version: int, fields: Fields, is_backfill: bool
) -> None:
    rule, is_seen = active.rule, active.sees(fields)
    if not is_seen.any():
        return
    columns = ["time", *columns_for(kinds.counted_fields(rule))]
    if kinds.needs_order(rule):
        columns += [*STANDARD, *further_fields(fields.clicks.columns)]
    keys = fields[rule.by[0]]
    for name in rule.by[1:]:
        keys = keys + "\t" + fields[name]
    origin = [fields.clicks["n"].alias("click"), repeated("home", batch.shard.index, len(keys))]
    seen, keys = where(fields.stored(*columns).hstack(origin), is_seen), keys.filter(pl.Series(is_seen))
    counting = {name: getattr(rule, name) for name in _COUNTING}
    about = channels.Rekeyed(active.key, version, is_backfill, counting, times_cleared(batch, day))
    for shard, part in by_shard(seen, keys, batch.settings.partitions):
        batch.send_frame(channels.REKEYED, shard, tuple(about), part, day)
    count_messages(batch, len(seen), 0, is_backfill)


def count_messages(batch: Batch, sent: int, done: int, is_backfill: bool) -> None:
    tables.add_to_sums(
        batch, tables.RULE_MESSAGES, dict.fromkeys([FOR_ALL, *[FOR_NEW_RULES] * is_backfill], (sent, done))
    )


class _Copies:
    """One rule's copies of one day's clicks. Its row says how many there are, and how many are judged."""

    def __init__(self, batch: Batch, key: str, row: dict[str, Any]) -> None:
        self.key, self.row = key, row
        self.day, self.number = split_key(key)
        self.blocks = Blocks(batch.shard, tables.REKEYED_SPANS, tables.REKEYED_BLOCKS, self.day, self.number)
        self.judge: Judge | None = None
        self.seen_ms = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self.row["judged"] < self.row["clicks"])

    def append(self, batch: Batch, clicks: pl.DataFrame, is_backfill: bool) -> None:
        self.blocks.append(clicks)
        self.row["clicks"], self.seen_ms = self.blocks.rows, batch.now_ms
        self.row["backfill"] += len(clicks) * is_backfill
        self.row["backfill_end"] = self.blocks.rows if is_backfill else self.row["backfill_end"]
        batch.rows(tables.REKEYED_RULES).put(self.key, self.row)

    def work(self, batch: Batch, most: int) -> tuple[int, int]:
        """Gives the rows that were shown to the rule, and those that were read again."""
        row = self.row
        if self.judge is None:
            start_ms = start_of(self.day, batch.settings.zone)
            rule = Rule(**row["rule"])
            self.judge = Judge(rule, _sees_all, self.blocks, start_ms, row["judged"], "home", "click")
        start, end = self.judge.noted, min(row["clicks"], self.judge.noted + most)
        if start < end:
            self._send(batch, self.judge.note(Fields(self.blocks.read_whole(None, start, end))))
        marked, read = self.judge.look_back(batch)
        self._send(batch, marked)
        if end < row["clicks"]:
            batch.wake_at(batch.now_ms)
        if self.judge.judged != row["judged"]:
            self.advance(batch, self.judge.judged)
            batch.rows(tables.REKEYED_RULES).put(self.key, row)
        return end - start, read

    def advance(self, batch: Batch, judged: int) -> None:
        """A copy counts as being on its way until it has been judged."""
        row = self.row
        backfill = row["backfill"] if judged >= row["backfill_end"] else 0
        tables.add_to_sums(
            batch, tables.RULE_MESSAGES, {FOR_ALL: (0, judged - row["judged"]), FOR_NEW_RULES: (0, backfill)}
        )
        row["judged"], row["backfill"] = judged, row["backfill"] - backfill

    def delete(self, batch: Batch) -> None:
        self.advance(batch, self.row["clicks"])
        self.blocks.clear()
        batch.rows(tables.REKEYED_RULES).delete(self.key)
        del _in_memory(batch)[self.key]

    def _send(self, batch: Batch, marked: pl.DataFrame | None) -> None:
        if marked is not None and len(marked):
            is_backfill = self.row["backfill"] > 0
            about = (int(self.number), is_backfill, self.row["clears"])
            for home, part in by_value(marked["click"].to_frame(), marked["home"].to_numpy()):
                batch.send_frame(channels.MARKS, home, about, part, self.day)
            count_messages(batch, len(marked), 0, is_backfill)


def _sees_all(fields: Fields) -> np.ndarray:
    return np.ones(len(fields.clicks), bool)


def _in_memory(batch: Batch) -> dict[str, _Copies]:
    def load() -> dict[str, _Copies]:
        return {key: _Copies(batch, key, row) for key, row in batch.rows(tables.REKEYED_RULES).scan()}

    return batch.remember("copies", load)


def judge_clicks(batch: Batch) -> None:
    """The `judge` agent's work."""
    copies, is_new = _in_memory(batch), False
    to_show, to_read = _SHOWN_PAGES * batch.page_rows, _READ_PAGES * batch.page_rows
    for day, about, clicks in batch.received_frames(channels.REKEYED):
        number, version, is_backfill, rule, clears = about
        # Another shard may hear of a clear sooner than this one does, or later.
        if (key := join_key(day, number)) in copies and copies[key].row["clears"] < clears:
            copies[key].delete(batch)
        if key not in copies:
            row = {"rule": rule, "version": version, "clears": clears}
            # `backfill` counts the copies of a backfill that wait, and `backfill_end` is past the last.
            row |= dict.fromkeys(("clicks", "judged", "backfill", "backfill_end"), 0)
            copies[key], is_new = _Copies(batch, key, row), True
        if copies[key].row["clears"] == clears:
            copies[key].append(batch, clicks, is_backfill)
            to_show += len(clicks)
        else:
            count_messages(batch, 0, len(clicks), is_backfill)
    if is_new or batch.woken:
        for each in [s for s in copies.values() if s.row["clears"] < times_cleared(batch, s.day)]:
            each.delete(batch)
        _drop_old_rules(batch, copies)
    # Those that have waited longest come first, so that each has its turn.
    for each in list(copies.values()):
        if not each.is_waiting:
            if batch.shard.has_clock and batch.now_ms - each.seen_ms > _IDLE_MS:
                each.judge = None
        elif to_show <= 0 or to_read <= 0:
            batch.wake_at(batch.now_ms)
        else:
            shown, read = each.work(batch, to_show)
            to_show, to_read = to_show - shown, to_read - read
            copies[each.key] = copies.pop(each.key)
    trim_cache(batch.shard)


def _drop_old_rules(batch: Batch, copies: dict[str, _Copies]) -> None:
    """A rule's number is never used again. A day that has begun to close keeps the rules that it had."""
    version = Versions(batch.shard)[version_in_force(batch)]
    gone = [
        s for s in copies.values() if s.row["version"] < version.number and int(s.number) not in version.bits
    ]
    states = read_day_states(batch, "screen") if gone else {}
    for each in gone:
        if states.get(each.day, "open") == "open":
            each.delete(batch)


def has_judged(batch: Batch, day: str) -> bool:
    return not any(each.is_waiting for each in _in_memory(batch).values() if each.day == day)


def forget_day(batch: Batch, day: str) -> None:
    copies = _in_memory(batch)
    for key in [key for key, each in copies.items() if each.day == day]:
        del copies[key]
