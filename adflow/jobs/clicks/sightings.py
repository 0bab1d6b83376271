"""The rules that count by something other than the user, such as the IP.

A sighting is a narrow copy of a click that such a rule sees. It goes to the shard of its `by` values, where
the `judge` agent stores it and sends back the numbers of the clicks to mark.
"""

from __future__ import annotations

from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.dates import start_of
from adflow.engine.days.day_state import read_day_states
from adflow.engine.frames import by_shard, by_value, repeated
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.clearing import times_cleared
from adflow.jobs.clicks.click import STANDARD, Fields, columns_for, further_fields, where
from adflow.jobs.clicks.rules import kinds
from adflow.jobs.clicks.rules.counters import Judge
from adflow.jobs.clicks.rules.model import Rule
from adflow.jobs.clicks.rules.versions import ActiveRule, Versions, version_in_force
from adflow.jobs.clicks.store import Blocks, trim_cache
from adflow.jobs.clicks.tables import (
    RULE_MESSAGES,
    SIGHTED_RULES,
    SIGHTING_BLOCKS,
    SIGHTING_SPANS,
    add_to_sums,
)
from adflow.lazy import np, pl

# The rows of `rule_messages`: for all sightings and marks, and for those that a new version has led to.
FOR_ALL, FOR_NEW_RULES = "all", "for new rules"
# The part of a rule that counts travels with the sightings, so a shard need not have the version yet.
_COUNTING = ("name", "kind", "by", "within_ms", "over", "per_ms", "distinct", "void")
# In pages of rows, for one batch: the sightings shown beyond as many as came, and the rows read again.
_SHOWN_PAGES, _READ_PAGES = 25, 100
_IDLE_MS = 300_000


def send_sightings(
    batch: Batch, day: str, active: ActiveRule, version: int, fields: Fields, is_caused: bool
) -> None:
    rule, is_seen = active.rule, active.sight(fields)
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
    about = channels.Sighted(active.key, version, is_caused, counting, times_cleared(batch, day))
    for shard, part in by_shard(seen, keys, batch.settings.partitions):
        batch.send_frame(channels.SIGHTINGS, shard, tuple(about), part, day)
    count_messages(batch, len(seen), 0, is_caused)


def count_messages(batch: Batch, sent: int, done: int, is_caused: bool) -> None:
    add_to_sums(batch, RULE_MESSAGES, dict.fromkeys([FOR_ALL, *[FOR_NEW_RULES] * is_caused], (sent, done)))


class _Sighted:
    """One rule's sightings of one day. Its row says how many there are, and how many have been judged."""

    def __init__(self, batch: Batch, key: str, row: dict[str, Any]) -> None:
        self.key, self.row = key, row
        self.day, self.number = split_key(key)
        self.blocks = Blocks(batch.shard, SIGHTING_SPANS, SIGHTING_BLOCKS, self.day, self.number)
        self.judge: Judge | None = None
        self.seen_ms = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self.row["judged"] < self.row["sightings"])

    def append(self, batch: Batch, sightings: pl.DataFrame, is_caused: bool) -> None:
        self.blocks.append(sightings)
        self.row["sightings"], self.seen_ms = self.blocks.rows, batch.now_ms
        self.row["caused"] += len(sightings) * is_caused
        self.row["caused_until"] = self.blocks.rows if is_caused else self.row["caused_until"]
        batch.rows(SIGHTED_RULES).put(self.key, self.row)

    def work(self, batch: Batch, most: int) -> tuple[int, int]:
        """Gives the rows that were shown to the rule, and those that were read again."""
        row = self.row
        if self.judge is None:
            start_ms = start_of(self.day, batch.settings.zone)
            rule = Rule(**row["rule"])
            self.judge = Judge(rule, _sees_all, self.blocks, start_ms, row["judged"], "home", "click")
        start, end = self.judge.noted, min(row["sightings"], self.judge.noted + most)
        if start < end:
            self._send(batch, self.judge.note(Fields(self.blocks.read_whole(None, start, end))))
        marked, read = self.judge.look_back(batch)
        self._send(batch, marked)
        if end < row["sightings"]:
            batch.wake_at(batch.now_ms)
        if self.judge.judged != row["judged"]:
            self.advance(batch, self.judge.judged)
            batch.rows(SIGHTED_RULES).put(self.key, row)
        return end - start, read

    def advance(self, batch: Batch, judged: int) -> None:
        """A sighting counts as being on its way until it has been judged."""
        row = self.row
        caused = row["caused"] if judged >= row["caused_until"] else 0
        add_to_sums(batch, RULE_MESSAGES, {FOR_ALL: (0, judged - row["judged"]), FOR_NEW_RULES: (0, caused)})
        row["judged"], row["caused"] = judged, row["caused"] - caused

    def delete(self, batch: Batch) -> None:
        self.advance(batch, self.row["sightings"])
        self.blocks.clear()
        batch.rows(SIGHTED_RULES).delete(self.key)
        del _in_memory(batch)[self.key]

    def _send(self, batch: Batch, marked: pl.DataFrame | None) -> None:
        if marked is not None and len(marked):
            is_caused = self.row["caused"] > 0
            about = (int(self.number), is_caused, self.row["clears"])
            for home, part in by_value(marked["click"].to_frame(), marked["home"].to_numpy()):
                batch.send_frame(channels.MARKS, home, about, part, self.day)
            count_messages(batch, len(marked), 0, is_caused)


def _sees_all(fields: Fields) -> np.ndarray:
    return np.ones(len(fields.clicks), bool)


def _in_memory(batch: Batch) -> dict[str, _Sighted]:
    def load() -> dict[str, _Sighted]:
        return {key: _Sighted(batch, key, row) for key, row in batch.rows(SIGHTED_RULES).scan()}

    return batch.remember("sighted", load)


def judge_sightings(batch: Batch) -> None:
    """The `judge` agent's work."""
    sighted, is_new = _in_memory(batch), False
    to_show, to_read = _SHOWN_PAGES * batch.page_rows, _READ_PAGES * batch.page_rows
    for day, about, sightings in batch.received_frames(channels.SIGHTINGS):
        number, version, is_caused, rule, clears = about
        # Another shard may hear of a clear sooner than this one does, or later.
        if (key := join_key(day, number)) in sighted and sighted[key].row["clears"] < clears:
            sighted[key].delete(batch)
        if key not in sighted:
            row = {"rule": rule, "version": version, "clears": clears}
            row |= dict.fromkeys(("sightings", "judged", "caused", "caused_until"), 0)
            sighted[key], is_new = _Sighted(batch, key, row), True
        if sighted[key].row["clears"] == clears:
            sighted[key].append(batch, sightings, is_caused)
            to_show += len(sightings)
        else:
            count_messages(batch, 0, len(sightings), is_caused)
    if is_new or batch.woken:
        for each in [s for s in sighted.values() if s.row["clears"] < times_cleared(batch, s.day)]:
            each.delete(batch)
        _drop_old_rules(batch, sighted)
    # Those that have waited longest come first, so that each has its turn.
    for each in list(sighted.values()):
        if not each.is_waiting:
            if batch.shard.has_clock and batch.now_ms - each.seen_ms > _IDLE_MS:
                each.judge = None
        elif to_show <= 0 or to_read <= 0:
            batch.wake_at(batch.now_ms)
        else:
            shown, read = each.work(batch, to_show)
            to_show, to_read = to_show - shown, to_read - read
            sighted[each.key] = sighted.pop(each.key)
    trim_cache(batch.shard)


def _drop_old_rules(batch: Batch, sighted: dict[str, _Sighted]) -> None:
    """A rule's number is never used again. A day that has begun to close keeps the rules that it had."""
    version = Versions(batch.shard)[version_in_force(batch)]
    gone = [
        s for s in sighted.values() if s.row["version"] < version.number and int(s.number) not in version.bits
    ]
    states = read_day_states(batch, "screen") if gone else {}
    for each in gone:
        if states.get(each.day, "open") == "open":
            each.delete(batch)


def has_judged(batch: Batch, day: str) -> bool:
    return not any(each.is_waiting for each in _in_memory(batch).values() if each.day == day)


def forget_sightings(batch: Batch, day: str) -> None:
    sighted = _in_memory(batch)
    for key in [key for key, each in sighted.items() if each.day == day]:
        del sighted[key]
