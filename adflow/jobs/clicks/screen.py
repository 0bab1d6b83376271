"""The work on a user's shard: store each day's clicks, and show them to the threshold and to the rules.

A `match`, and a rule that counts by user, are judged here. For any other rule a narrow copy of each click
that it sees goes to the shard of its key: see `rekeyed.py`.

A copy of a click with the same id, user, ad and time is a duplicate, and is never stored. One with another
time is stored, and all but the earliest are marked as resent.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from adflow.engine.batch import Batch
from adflow.engine.days.dates import start_of
from adflow.engine.days.day_state import admit, open_days
from adflow.engine.frames import concat
from adflow.engine.rejects import add_to_day, add_to_intake
from adflow.engine.state.hash_index import HashIndex
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks import blacklist, channels
from adflow.jobs.clicks.changes import Changes
from adflow.jobs.clicks.clearing import days_being_emptied, times_cleared
from adflow.jobs.clicks.click import MINUTE_ONLY, Fields, columns_for, further_fields, where
from adflow.jobs.clicks.rekeyed import count_messages, send_rekeyed
from adflow.jobs.clicks.rules import kinds
from adflow.jobs.clicks.rules.counters import Judge, Pace
from adflow.jobs.clicks.rules.model import Rule
from adflow.jobs.clicks.rules.versions import RESENT_BIT, STANDINGS, ActiveRule, in_force
from adflow.jobs.clicks.store import PAGE_CLICKS, USER_ADS, Clicks, count_pairs, trim_cache
from adflow.jobs.clicks.tables import CLICK_DAYS, CLICK_FIELDS, OFFENCES, WATCHED
from adflow.jobs.clicks.verdict import ALLOWED, BANNED, SHARED_ID, watched_from
from adflow.lazy import np, pl

# A batch shows the rules as many clicks as it has taken in, up to so many clicks times rules.
_MOST_SHOWN = 1_000_000
# In pages of rows, for one batch: the further clicks that are shown, times the rules; the rows read again.
_SHOWN_PAGES, _READ_PAGES = 25, 100
# Showing the rules a few clicks costs about as much as a thousand. So while fewer wait, the shards show
# them together, once in each such span of the clock. A click is counted at once all the same.
_FEW_CLICKS, _JUDGE_EVERY_MS = 1000, 300
# A day's counters and index are dropped after it has had no click for this long, and a millisecond more for
# so many clicks, since they cost that much more to make again.
_IDLE_MS, _IDLE_CLICKS_PER_MS = 10_000, 10

_KEY = list(kinds.RESENT_RULE.by)
_COPY = [*_KEY, "time"]
# The index names the run of clicks that has an id.
_RUN_BITS, _RUN_CLICKS = 20, 4096


@dataclass
class Progress:
    """How far a day's clicks have been judged, each as a number of clicks. A row of `click_days`."""

    clicks: int = 0
    version: int = 0
    # A new version or threshold starts a backfill of the `stored` clicks that the day has by then. The marks
    # of the first `recounted` of those have been brought up to the version.
    stored: int = 0
    recounted: int = 0
    # The clicks that the day had when its version came. The audit tells how many of those it has moved.
    audited: int = 0
    # By each rule's key, the clicks whose marks it has given.
    judged: dict[str, int] = field(default_factory=dict)
    # The clicks that the stored rows of `user_ads` count.
    copied: int = 0

    @property
    def waiting(self) -> int:
        return self.clicks - min(self.judged.values(), default=self.clicks) or self.stored - self.recounted

    @property
    def has_caught_up(self) -> bool:
        """Whether the clicks from before the version and the threshold have been judged by them."""
        return min([self.recounted, *self.judged.values()]) >= self.stored


class Day:
    """What a shard holds of one day between batches."""

    def __init__(self, shard: Shard, name: str) -> None:
        self.name, self._shard = name, shard
        self.progress = Progress(**shard.rows(CLICK_DAYS).get(name, {}))
        self._saved = repr(self.progress)
        self.judges: dict[str, Judge] = {}
        self.clicked_ms = 0
        # The clicks that have been stored since the last look at the day, and when the next is due for a few.
        self.new_clicks = self.due_ms = 0
        # Days share the work that waits: a closing one first, and then the one whose last turn is oldest.
        self.is_closing, self.turn = False, 0

    @cached_property
    def clicks(self) -> Clicks:
        return Clicks(self._shard, self.name)

    @cached_property
    def resends(self) -> Resends:
        return Resends(self.clicks)

    @cached_property
    def changes(self) -> Changes:
        """This batch's changes. Ask for them before appending clicks, since they note which are new."""
        return Changes(self.clicks, self.progress.version, self.progress.audited)

    def finish(self, batch: Batch) -> None:
        if changes := vars(self).pop("changes", None):
            changes.send(batch)
        if (state := repr(self.progress)) != self._saved:
            self._saved = state
            batch.rows(CLICK_DAYS).put(self.name, vars(self.progress))
        idle_ms = _IDLE_MS + self.progress.clicks // _IDLE_CLICKS_PER_MS
        if batch.shard.has_clock and batch.now_ms - self.clicked_ms > idle_ms and not self.progress.waiting:
            self.judges.clear()
            vars(self).pop("resends", None)


def _days_in_memory(shard: Shard) -> dict[str, Day]:
    return shard.remember("days of clicks", dict[str, Day])


def day_named(batch: Batch, name: str) -> Day:
    """Call `finish_days` at the end of the batch."""
    days = _days_in_memory(batch.shard)
    return days.get(name) or days.setdefault(name, Day(batch.shard, name))


def days_open(batch: Batch) -> list[Day]:
    """Without those that a clear is emptying."""
    emptied = days_being_emptied(batch)
    return [day_named(batch, name) for name in open_days(batch) if name not in emptied]


def finish_days(batch: Batch) -> None:
    for day in _days_in_memory(batch.shard).values():
        day.finish(batch)
    trim_cache(batch.shard)


def forget_day(batch: Batch, name: str) -> None:
    _days_in_memory(batch.shard).pop(name, None)


def retraction_pace(batch: Batch) -> Pace:
    return batch.remember("retraction pace", Pace)


def take_clicks(batch: Batch, name: str, clicks: pl.DataFrame) -> None:
    """Store the clicks that are no duplicates, each with its user's standing."""
    admit(batch, name)
    day = day_named(batch, name)
    if not day.progress.clicks:
        follow_rules(batch, day)
    changes, first, received = day.changes, day.clicks.rows, len(clicks)
    note_fields(batch, name, clicks.columns, day.clicks.columns)
    if "id" in clicks and clicks["id"].null_count() < received:
        clicks, resent = day.resends.sift(clicks)
        changes.mark(resent, RESENT_BIT)
    if duplicates := received - len(clicks):
        add_to_intake(batch.shard, "route", duplicate=duplicates)
        add_to_day(batch.shard, "route", name, duplicate=duplicates)
    if len(clicks):
        day.clicks.append(clicks)
        standings = blacklist.bans(batch).standings_of(clicks["user"], name)
        for standing in (BANNED, ALLOWED):
            changes.mark(np.flatnonzero(standings == standing) + first, STANDINGS[standing])
    day.progress.clicks, day.clicked_ms = day.clicks.rows, batch.now_ms
    day.new_clicks += len(clicks)
    retraction_pace(batch).new_rows += len(clicks)


def note_fields(batch: Batch, day: str, columns: list[str], known: list[str]) -> None:
    """A listing needs to know its columns before it has seen all its rows."""
    batch.rows(CLICK_FIELDS).update({join_key(day, f): 1 for f in further_fields(set(columns) - set(known))})


def take_marks(batch: Batch) -> None:
    """Apply the marks that `judge` has sent. Those whose rule or whose clicks have gone are dropped."""
    for name, (number, is_backfill, clears), marks in batch.received_frames(channels.MARKS):
        count_messages(batch, 0, len(marks), is_backfill)
        if clears < times_cleared(batch, name):
            continue
        day = day_named(batch, name)
        if bit := day.clicks.versions[day.progress.version].bits.get(number):
            day.changes.mark(marks["click"].to_numpy(), bit, is_backfill=is_backfill)


def rules_for(batch: Batch, day: str) -> list[ActiveRule]:
    """The threshold is a limit too. Its judge finds the pairs that are worth a row of `watched`."""

    def make() -> ActiveRule:
        threshold = batch.settings.ban_threshold
        rule = Rule("threshold", "limit", by=("user", "ad"), over=min(threshold, watched_from(threshold) - 1))
        return ActiveRule(f"threshold {threshold}", 0, rule, kinds.Selector(rule))

    rules = [batch.remember("threshold", make), *in_force(batch).rules]
    return [each for each in rules if each.rule.covers(day)]


def follow_rules(batch: Batch, day: Day) -> None:
    """Put the day under the version and the threshold in force. A new rule starts at its first click."""
    progress, version = day.progress, in_force(batch).version
    keys = [active.key for active in rules_for(batch, day.name)]
    if progress.version != version or list(progress.judged) != keys:
        progress.audited = progress.audited if progress.version == version else progress.clicks
        progress.version, progress.stored, progress.recounted = version, progress.clicks, 0
        progress.judged = {key: progress.judged.get(key, 0) for key in keys}
        day.judges = {key: judge for key, judge in day.judges.items() if key in keys}


def judge_days(batch: Batch) -> None:
    """Keep up with the new clicks, and do a bounded share of the other work that waits."""
    days, for_new = days_open(batch), int(_MOST_SHOWN * batch.shard.page_share)
    to_show, to_read = _SHOWN_PAGES * batch.page_rows, _READ_PAGES * batch.page_rows
    for day in sorted(days, key=lambda day: (not day.is_closing, day.turn)):
        progress = day.progress
        if batch.settings.mysql_user_counts and progress.copied < progress.clicks:
            progress.copied = copy_counts(batch.shard, day.clicks, progress.copied, 5 * batch.page_rows)
            batch.wake_at(batch.now_ms)
        if not progress.waiting:
            continue
        if _may_wait(batch, day):
            batch.wake_at(day.due_ms)
            continue
        own, shown, read = min(day.new_clicks * len(progress.judged), for_new), 0, 0
        day.new_clicks, day.due_ms = 0, (batch.now_ms // _JUDGE_EVERY_MS + 1) * _JUDGE_EVERY_MS
        if (budget := own + max(0, to_show)) > 0:
            shown = max(0, _recount(day, budget) + _show(batch, day, budget) - own)
        if to_read > 0:
            read = _look_back(batch, day, to_read)
        if shown or read:
            day.turn = 1 + max(other.turn for other in days)
        for_new, to_show, to_read = for_new - own, to_show - shown, to_read - read
        is_shown = all(_shown(day, key) == progress.clicks for key in progress.judged)
        if to_read <= 0 or not is_shown or progress.recounted < progress.stored:
            batch.wake_at(batch.now_ms)


def _may_wait(batch: Batch, day: Day) -> bool:
    """Whether so few clicks wait that the rules can be shown them later, with more."""
    progress = day.progress
    is_early = batch.shard.has_clock and 0 < day.due_ms - batch.now_ms <= _JUDGE_EVERY_MS
    is_few = all(progress.clicks - _shown(day, key) < _FEW_CLICKS for key in progress.judged)
    return is_early and is_few and progress.has_caught_up


def _shown(day: Day, key: str) -> int:
    """How many of the day's clicks the rule has been shown."""
    return day.judges[key].noted if key in day.judges else day.progress.judged[key]


def _recount(day: Day, budget: int) -> int:
    """Bring the next pages of marks up to the day's version. Gives their clicks."""
    progress = day.progress
    start, end = progress.recounted, min(progress.stored, progress.recounted + budget)
    for index in range(start // PAGE_CLICKS, -(-end // PAGE_CLICKS)) if start < end else ():
        day.changes.page(index)
    progress.recounted = max(start, end)
    return max(0, end - start)


def _show(batch: Batch, day: Day, budget: int) -> int:
    """Show each rule its next clicks. Those that are furthest come first, so a new rule holds up no other."""
    rules, progress, spent = rules_for(batch, day.name), day.progress, 0
    starts = {active.key: _shown(day, active.key) for active in rules}
    for start in sorted(set(starts.values()) - {progress.clicks}, reverse=True):
        group = [active for active in rules if starts[active.key] == start]
        end = min(progress.clicks, start + max(1, (budget - spent) // len(group)))
        # What a new rule makes of the stored clicks is told apart from what new clicks lead to.
        end = min(end, progress.stored) if start < progress.stored else end
        fields = Fields(day.clicks.read_whole(_columns(day, group), start, end))
        for active in group:
            _show_to(batch, day, active, fields, is_backfill=start < progress.stored)
        if (spent := spent + (end - start) * len(group)) >= budget:
            break
    return spent


def _columns(day: Day, rules: list[ActiveRule]) -> list[str]:
    stored = day.clicks.columns
    if any(kinds.needs_order(each.rule) and each.rule.is_rekeyed for each in rules):
        return stored
    fields = [name for each in rules for name in kinds.read_fields(each.rule)]
    return [name for name in columns_for(["time", MINUTE_ONLY, *fields]) if name in stored]


def _show_to(batch: Batch, day: Day, active: ActiveRule, fields: Fields, *, is_backfill: bool) -> None:
    rule, judged = active.rule, day.progress.judged
    if "user" in rule.by:
        if active.key not in day.judges:
            start_ms = start_of(day.name, batch.settings.zone)
            day.judges[active.key] = Judge(rule, active.sees, day.clicks, start_ms, judged[active.key])
        _apply(batch, day, active, day.judges[active.key].note(fields), is_backfill)
        judged[active.key] = day.judges[active.key].judged
        return
    if rule.kind == "match":
        _apply(batch, day, active, where(fields.stored("n"), active.sees(fields)), is_backfill)
    else:
        send_rekeyed(batch, day.name, active, day.progress.version, fields, is_backfill)
    judged[active.key] += len(fields.clicks)


def _look_back(batch: Batch, day: Day, budget: int) -> int:
    spent, judged = 0, day.progress.judged
    # The rule that is furthest behind comes first, so that each has its turn.
    for active in sorted(rules_for(batch, day.name), key=lambda active: judged[active.key]):
        if spent < budget and (judge := day.judges.get(active.key)):
            marked, rows = judge.look_back(batch)
            _apply(batch, day, active, marked, judged[active.key] < day.progress.stored)
            judged[active.key] = judge.judged
            spent += rows
    return spent


def _apply(
    batch: Batch, day: Day, active: ActiveRule, marked: pl.DataFrame | None, is_backfill: bool
) -> None:
    if marked is None or not len(marked):
        return
    if not active.bit:
        _watch(batch, day.name, marked)
        return
    day.changes.mark(marked["n"].to_numpy(), active.bit, is_backfill=is_backfill)
    for user, time_ms in marked.group_by("user").agg(pl.min("time")).rows() if active.rule.bans else ():
        blacklist.add_rule_offence(batch, day.name, user, active, time_ms, day.progress.version * is_backfill)


def _watch(batch: Batch, day: str, marked: pl.DataFrame) -> None:
    """Keep the exact count of each user and ad past half the threshold. That count decides an offence.

    A judge may give a click twice, but it skips none of a pair. So a row names the last click that it counts.
    """
    pairs = marked.group_by("user", "ad").agg("n")
    keys = [join_key(day, user, ad) for user, ad in pairs.select("user", "ad").iter_rows()]
    rows, offences = batch.rows(WATCHED).load(keys), []
    for key, own in zip(keys, pairs["n"], strict=True):
        (clicks, last), numbers = rows.get(key, (0, -1)), own.to_numpy()
        clicks += int((numbers > last).sum())
        rows[key] = [clicks, max(last, int(numbers.max()))]
        if clicks > batch.settings.ban_threshold:
            _, user, ad = split_key(key)
            offences.append(join_key(user, day, ad))
    batch.rows(WATCHED).update(rows)
    known = batch.rows(OFFENCES).load(offences)
    for key in sorted(offences):
        if key not in known or not blacklist.still_counts(batch, known[key]):
            user, _, ad = split_key(key)
            blacklist.add_offence(batch, day, user, ad)


def copy_counts(shard: Shard, clicks: Clicks, start: int, most: int) -> int:
    """Add the next clicks to the stored rows of `user_ads`. Gives how far that has come."""
    end = min(clicks.rows, start + most)
    added = dict(count_pairs(clicks.day, clicks.read_whole(["user", "ad"], start, end)).iter_rows())
    old = shard.rows(USER_ADS).load(added)
    shard.rows(USER_ADS).update({key: [old.get(key, [0])[0] + count] for key, count in added.items()})
    return end


def progress_of(shard: Shard) -> Iterator[Progress]:
    return (Progress(**row) for _, row in shard.rows(CLICK_DAYS).scan())


class Resends:
    """An index of one day's ids, which says in which blocks to look.

    A resent click is entered with its time. So an id that a broken sender puts on every click costs no more
    than any other.
    """

    def __init__(self, clicks: Clicks) -> None:
        self._clicks = clicks
        self._index = HashIndex(_RUN_BITS)
        for block in map(_with_ids, clicks.read(_COPY) if "id" in clicks.columns else ()):
            is_resent = clicks.bits_of(block["n"].to_numpy())[1] & RESENT_BIT != 0
            self._add(block, _hashes(block, _KEY), is_resent)

    def sift(self, new: pl.DataFrame) -> tuple[pl.DataFrame, np.ndarray]:
        """The clicks to append next, and the numbers of those, new or stored, that are resent."""
        first, resent = self._clicks.rows, np.empty(0, np.int64)
        copies = _with_ids(
            Fields(new).stored(*_COPY).hstack([pl.Series("n", np.arange(first, first + len(new)))])
        )
        hashes = _hashes(copies, _KEY)
        ordered = np.sort(hashes)
        known, runs = self._index.find(ordered)
        if len(copied := np.concatenate([known, ordered[1:][ordered[1:] == ordered[:-1]]])):
            is_candidate = np.isin(hashes, copied)
            candidates = where(copies, is_candidate)
            stored = self._read(runs | self._index.find(np.sort(_hashes(candidates, _COPY)))[1], candidates)
            is_first = concat([stored, candidates]).select(pl.struct(_COPY).is_first_distinct()).to_series()
            duplicates = candidates["n"].filter(~is_first[len(stored) :]).to_numpy()
            # The clicks that stay move up, so that the numbers have no gap.
            numbers = copies["n"].to_numpy()
            is_kept = ~np.isin(numbers, duplicates)
            copies = copies.with_columns(n=numbers - duplicates.searchsorted(numbers))
            seen = concat([stored, where(copies, is_candidate & is_kept)])
            resent = kinds.marked(kinds.RESENT_RULE, seen, 0)["n"].to_numpy()
            copies, hashes = where(copies, is_kept), hashes[is_kept]
            new = where(new, ~np.isin(np.arange(first, first + len(new)), duplicates))
        self._add(copies, hashes, np.isin(copies["n"].to_numpy(), resent))
        return new, resent

    def _read(self, runs: set[int], candidates: pl.DataFrame) -> pl.DataFrame:
        """The stored clicks of these runs that have a candidate's id."""
        found, hashes = [candidates.clear()], np.sort(_hashes(candidates, _KEY))
        for span in self._clicks.spans:
            if not runs.isdisjoint(range(span.first // _RUN_CLICKS, (span.end - 1) // _RUN_CLICKS + 1)):
                block = self._clicks.read_whole(_COPY, span.first, span.end)
                found.append(where(block, np.isin(_hashes(block, _KEY), hashes)))
        return concat(found)

    def _add(self, clicks: pl.DataFrame, hashes: np.ndarray, is_resent: np.ndarray) -> None:
        if is_resent.any():
            hashes = np.where(is_resent, _hashes(clicks, _COPY), hashes)
        self._index.add(hashes, clicks["n"].to_numpy() // _RUN_CLICKS)


def _with_ids(clicks: pl.DataFrame) -> pl.DataFrame:
    """The clicks that have an id of their own. One that many share, such as an unfilled macro, is not."""
    is_shared = clicks["id"].str.contains(SHARED_ID)
    return clicks.filter(~is_shared) if is_shared.has_nulls() or is_shared.any() else clicks


def _hashes(clicks: pl.DataFrame, columns: list[str]) -> np.ndarray:
    return Fields(clicks).hash_of(columns).view(np.int64)
