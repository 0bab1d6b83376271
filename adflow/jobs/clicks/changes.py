"""Sets the marks of a day's clicks, and sends on the difference from what was counted.

New clicks, a rule's marks, a ban, an unban and a new version of the rules all end in `Changes.send`.

The audit tells which clicks a version or a clear has moved, and their price. That is a click's cost, or else
its ad's price on its day when it moved. With neither, it adds nothing.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple, TypedDict

from adflow.engine.batch import Batch
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.frames import by_shard, concat, repeated
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key
from adflow.jobs.clicks import channels, tables
from adflow.jobs.clicks.ads import NO_TERMS, Terms
from adflow.jobs.clicks.click import MICROS, in_micros, spread, to_micros, where
from adflow.jobs.clicks.pricing import ads_of
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.rules.versions import MOVED_BIT, STANDING_BITS, Marking, version_key
from adflow.jobs.clicks.store import PAGE_CLICKS, Clicks, by_page
from adflow.lazy import np, pl

_SUMMED = ("time", "ad", "province", "city", "publisher", "cost")


class _Page(NamedTuple):
    # The version and the bits with which its clicks are in the sums, and the bits that they have now.
    counted_by: int
    counted: np.ndarray
    bits: np.ndarray
    # For each click, whether it is a new version's backfill that has changed it.
    is_backfill: np.ndarray


class Changes:
    """One batch's changes to one day. Nothing takes effect before `send`.

    `version` is the one that the day is to be counted by, and it had `stored` clicks when that one came.
    """

    def __init__(self, clicks: Clicks, version: int, stored: int) -> None:
        self._clicks, self._version, self._stored = clicks, version, stored
        # The clicks from this number on are new.
        self._counted = clicks.rows
        self._pages: dict[int, _Page] = {}

    def mark(self, numbers: np.ndarray, bit: int, *, is_backfill: bool = False) -> None:
        if not len(numbers):
            return
        numbers = np.sort(numbers)
        for index, part in by_page(numbers):
            page, at = self.page(index), numbers[part] % PAGE_CLICKS
            page.bits[at] |= bit
            page.is_backfill[at] |= is_backfill

    def set_standing(self, numbers: np.ndarray, standing: np.ndarray, is_backfill: np.ndarray) -> np.ndarray:
        """For sorted numbers. Gives 1 for each click that it takes back, and -1 for each that it restores."""
        before = self._bits(numbers)
        after = before & ~STANDING_BITS | standing
        for index, part in by_page(numbers):
            page, at = self.page(index), numbers[part] % PAGE_CLICKS
            page.bits[at] = after[part]
            page.is_backfill[at] |= is_backfill[part]
        taken_back: np.ndarray = _is_invalid(*self._markings(after)) - _is_invalid(*self._markings(before))
        return taken_back

    def page(self, index: int) -> _Page:
        """A page that is asked for is brought up to the day's version."""
        if index not in self._pages:
            counted_by, counted = self._clicks.page(index)
            bits = self._clicks.versions.carry_over(counted, counted_by, self._version)
            is_backfill = (counted != 0) & (counted_by != self._version)
            self._pages[index] = _Page(counted_by, counted, bits, is_backfill)
        return self._pages[index]

    def send(self, batch: Batch) -> None:
        clicks, changes = self._clicks, []
        if clicks.rows > self._counted:
            columns = [name for name in _SUMMED if name in clicks.columns]
            new = clicks.read_whole(columns, self._counted, clicks.rows)
            changes.append(
                count_clicks(batch, clicks.day, new, *self._markings(self._bits(new["n"].to_numpy())), 1)
            )
        if self._pages and self._counted:
            changes += self._count_again(batch)
        for index, page in self._pages.items():
            if (page.bits != page.counted).any() or (page.counted_by != self._version and page.bits.any()):
                clicks.put_page(index, self._version, page.bits)
        send_changes(batch, clicks.day, changes)

    def _count_again(self, batch: Batch) -> list[pl.DataFrame]:
        """Take each stored click whose marks have changed out of the counts, and put it in again."""
        found = []
        for index, page in sorted(self._pages.items()):
            differs = page.bits != page.counted
            if page.counted_by != self._version:
                differs |= page.counted != 0
            at = np.flatnonzero(differs[: max(0, self._counted - index * PAGE_CLICKS)])
            versions = np.full(len(at), page.counted_by)
            found.append(
                (at + index * PAGE_CLICKS, versions, page.counted[at], page.bits[at], page.is_backfill[at])
            )
        numbers, versions, counted, bits, is_backfill = map(np.concatenate, zip(*found, strict=True))
        if not len(numbers):
            return []
        before, after = self._clicks.versions.markings(versions, counted), self._markings(bits)
        has_moved = (_reasons(*before) != _reasons(*after)).to_numpy()
        columns = [name for name in _SUMMED if name in self._clicks.columns] if has_moved.any() else ["time"]
        clicks, day = self._clicks.take(numbers, columns), self._clicks.day
        self._audit(batch, clicks, _is_invalid(*after) - _is_invalid(*before), is_backfill)
        return [
            count_clicks(batch, day, clicks, *after, 1, has_moved),
            count_clicks(batch, day, clicks, *before, -1, has_moved),
        ]

    def _audit(
        self, batch: Batch, clicks: pl.DataFrame, taken_back: np.ndarray, is_backfill: np.ndarray
    ) -> None:
        """Count the clicks that the backfill takes back or restores. One that it changes back is left out."""
        numbers = clicks["n"].to_numpy()
        if not len(at := np.flatnonzero((taken_back != 0) & (numbers < self._stored))):
            return
        numbers, is_taken, is_backfill = numbers[at], taken_back[at] > 0, is_backfill[at]
        was_moved = self._bits(numbers) & MOVED_BIT != 0
        moves, returns = is_backfill & ~was_moved, is_backfill & was_moved
        for index, part in by_page(numbers):
            bits, within = self.page(index).bits, numbers[part] % PAGE_CLICKS
            bits[within] = bits[within] & ~MOVED_BIT | moves[part] * MOVED_BIT
        if is_backfill.any():
            taken = (moves & is_taken).astype(np.int64) - (returns & ~is_taken)
            restored = (moves & ~is_taken).astype(np.int64) - (returns & is_taken)
            prices = prices_of(batch, self._clicks.day, clicks[at])
            add_moved(batch, version_key(self._version), prices, taken, restored)

    def _bits(self, numbers: np.ndarray) -> np.ndarray:
        bits = np.zeros(len(numbers), np.int64)
        for index, part in by_page(numbers):
            # A page of new clicks needs no look unless it has been marked.
            if index in self._pages or numbers[part.start] < self._counted:
                bits[part] = self.page(index).bits[numbers[part] % PAGE_CLICKS]
        return bits

    def _markings(self, bits: np.ndarray) -> tuple[list[Marking], np.ndarray]:
        return self._clicks.versions.markings(np.full(len(bits), self._version), bits)


def count_clicks(
    batch: Batch,
    day: str,
    clicks: pl.DataFrame,
    markings: list[Marking],
    which: np.ndarray,
    sign: int,
    has_moved: np.ndarray | None = None,
) -> pl.DataFrame:
    """Add the clicks to each rule's figures, or with a `sign` of -1 take them off.

    Gives the rows for `send_changes`: those of all the clicks, or of those whose reason `has_moved`.
    """
    _count_by_rule(batch, day, clicks["time"].to_numpy(), markings, which, sign)
    if has_moved is not None:
        if not has_moved.any():
            return pl.DataFrame()
        clicks, which = where(clicks, has_moved), which[has_moved]
    by_reason: Counter[str] = Counter()
    for marking, size in zip(markings, np.bincount(which, minlength=len(markings)).tolist(), strict=True):
        by_reason[marking.verdict.reason] += sign * size
    tables.add_to_sums(
        batch, tables.LEDGER, {"screen": (by_reason.total(), by_reason.total() - by_reason[""])}
    )
    tables.add_to_sums(
        batch, tables.RULE_TOTALS, {r: (size, 0) for r, size in by_reason.items() if r not in ("", BLACKLIST)}
    )
    columns = [clicks[name] for name in _SUMMED[1:] if name in clicks]
    minutes = pl.Series("minute", clicks["time"].to_numpy() // MINUTE_MS)
    return pl.DataFrame([*columns, minutes, _reasons(markings, which), repeated("clicks", sign, len(clicks))])


def take_off(batch: Batch, stored: Clicks, start: int, cause: str) -> None:
    """Take the clicks from this number on out of every sum, as they were counted."""
    clicks = stored.read_whole([name for name in _SUMMED if name in stored.columns], start, stored.rows)
    markings = stored.markings_of(clicks["n"].to_numpy())
    send_changes(batch, stored.day, [count_clicks(batch, stored.day, clicks, *markings, -1)])
    is_valid = 1 - _is_invalid(*markings)
    add_moved(batch, cause, prices_of(batch, stored.day, clicks), is_valid, is_valid * 0)


def send_changes(batch: Batch, day: str, changes: list[pl.DataFrame]) -> None:
    if changes := [part for part in changes if len(part)]:
        whole = concat(changes)
        for shard, part in by_shard(whole, whole["ad"], batch.settings.partitions):
            batch.send_frame(channels.CHANGES, shard, None, part, day)


def _count_by_rule(
    batch: Batch, day: str, times: np.ndarray, markings: list[Marking], which: np.ndarray, sign: int
) -> None:
    is_marked = np.array([bool(marking.verdict.marked) for marking in markings])[which]
    if not is_marked.any():
        return
    groups, sizes = np.unique(
        times[is_marked] // tables.QUARTER_MS * len(markings) + which[is_marked], return_counts=True
    )
    marked, invalid = Counter[str](), Counter[str]()
    for group, size in zip(groups.tolist(), sizes.tolist(), strict=True):
        quarter, at = divmod(group, len(markings))
        reason, rules = markings[at].verdict
        for rule in rules:
            key = join_key(day, rule, tables.quarter_key(quarter * tables.QUARTER_MS))
            marked[key] += sign * size
            invalid[key] += sign * size * (rule == reason)
    tables.add_to_sums(batch, tables.RULE_CLICKS, {key: (marked[key], invalid[key]) for key in marked})


def _reasons(markings: list[Marking], which: np.ndarray) -> pl.Series:
    return spread("reason", [marking.verdict.reason for marking in markings], which)


def _is_invalid(markings: list[Marking], which: np.ndarray) -> np.ndarray:
    is_invalid: np.ndarray = np.array([not marking.verdict.is_valid for marking in markings], np.int64)[which]
    return is_invalid


class Moved(TypedDict):
    """The amounts are in millionths."""

    taken_back: int
    restored: int
    taken_back_amount: int
    restored_amount: int


def prices_of(view: View, day: str, clicks: pl.DataFrame) -> np.ndarray:
    """In millionths. `clicks` has the column `ad`, and `cost` if the day has any."""
    ads, distinct, cpcs = ads_of(view), clicks["ad"].unique(), []
    for ad in distinct:
        cpcs.append(to_micros(Terms(*ads.terms_of(ad, day) or NO_TERMS).cpc or "0"))
    prices = clicks["ad"].replace_strict(distinct, cpcs, return_dtype=pl.Int64)
    if "cost" in clicks:
        prices = clicks.select(in_micros(pl.col("cost"))).to_series().fill_null(prices)
    return prices.to_numpy()


def total(prices: np.ndarray) -> int:
    """The sum may not fit in 64 bits, so whole units and millionths are added apart."""
    return int((prices // MICROS).sum()) * MICROS + int((prices % MICROS).sum())


def add_moved(batch: Batch, cause: str, prices: np.ndarray, taken: np.ndarray, restored: np.ndarray) -> None:
    """Each click counts 1, 0 or -1 times as taken back, and as restored."""
    sums = {
        cause: (int(taken.sum()), int(restored.sum())),
        f"{cause} taken back": divmod(total(prices * taken), MICROS),
        f"{cause} restored": divmod(total(prices * restored), MICROS),
    }
    tables.add_to_sums(batch, tables.MOVED_BY_RULES, sums)


def moved(view: View, cause: str) -> Moved:
    """This shard's share. The cause is a `version_key`, or the name of a clear."""
    keys = [cause, f"{cause} taken back", f"{cause} restored"]
    clicks, taken, restored = view.rows(tables.MOVED_BY_RULES).load_each(keys, (0, 0))
    return Moved(
        taken_back=clicks[0],
        restored=clicks[1],
        taken_back_amount=taken[0] * MICROS + taken[1],
        restored_amount=restored[0] * MICROS + restored[1],
    )
