"""Finds the clicks that have been sent before, by their id.

A copy with the same id, user, ad and time is a duplicate, and is never stored. A copy with another time is
stored, and all but the earliest are marked as resent.
"""

from __future__ import annotations

from adflow.engine.frames import concat
from adflow.jobs.clicks.click import Fields
from adflow.jobs.clicks.rules import kinds
from adflow.jobs.clicks.rules.versions import RESENT_BIT
from adflow.jobs.clicks.store import Clicks
from adflow.jobs.clicks.verdict import SHARED_ID
from adflow.lazy import np, pl

_KEY = list(kinds.RESENT_RULE.by)
_COPY = [*_KEY, "time"]
# An entry of the index is a hash, and in its last bits a run of clicks.
_RUN_BITS, _RUN_CLICKS = 20, 4096
_RUN_MASK = (1 << _RUN_BITS) - 1


class Resends:
    """An index of one day's ids, which says in which blocks to look. It takes 8 bytes for each click.

    A resent click is entered with its time. So an id that a broken sender puts on every click costs no more
    than any other.
    """

    def __init__(self, clicks: Clicks) -> None:
        self._clicks = clicks
        self._levels: list[np.ndarray] = []
        for block in map(_with_ids, clicks.read(_COPY) if "id" in clicks.columns else ()):
            self._add(block, clicks.bits_of(block["n"].to_numpy())[1] & RESENT_BIT != 0)

    def sift(self, new: pl.DataFrame) -> tuple[pl.DataFrame, np.ndarray]:
        """The clicks to append next, and the numbers of those, new or stored, that are resent."""
        first, resent = self._clicks.rows, np.empty(0, np.int64)
        copies = _with_ids(
            Fields(new).stored(*_COPY).hstack([pl.Series("n", np.arange(first, first + len(new)))])
        )
        hashes = _hashes(copies, _KEY)
        copied, runs = self._find(hashes)
        if len(copied):
            is_suspect = np.isin(hashes, copied)
            suspects = copies.filter(is_suspect)
            stored = self._read(runs | self._find(_hashes(suspects, _COPY))[1], suspects)
            is_first = concat([stored, suspects]).select(pl.struct(_COPY).is_first_distinct()).to_series()
            duplicates = suspects["n"].filter(~is_first[len(stored) :]).to_numpy()
            # The clicks that stay move up, so that the numbers have no gap.
            numbers = copies["n"].to_numpy()
            is_kept = ~np.isin(numbers, duplicates)
            copies = copies.with_columns(n=numbers - duplicates.searchsorted(numbers))
            seen = concat([stored, copies.filter(is_suspect & is_kept)])
            resent, copies = kinds.marked(kinds.RESENT_RULE, seen, 0)["n"].to_numpy(), copies.filter(is_kept)
            new = new.filter(~np.isin(np.arange(first, first + len(new)), duplicates))
        self._add(copies, np.isin(copies["n"].to_numpy(), resent))
        return new, resent

    def _find(self, hashes: np.ndarray) -> tuple[np.ndarray, set[int]]:
        """Those of the hashes that come twice or are in the index, and the runs that the index names."""
        hashes, runs = np.sort(hashes), set[int]()
        found = [hashes[1:][hashes[1:] == hashes[:-1]]]
        for level in self._levels:
            starts = level.searchsorted(hashes)
            is_hit = level[np.minimum(starts, len(level) - 1)] & ~_RUN_MASK == hashes
            if is_hit.any():
                found.append(hashes[is_hit])
                starts, ends = starts[is_hit], level.searchsorted(hashes[is_hit] | _RUN_MASK, "right")
                while len(starts):
                    runs.update(np.unique(level[starts] & _RUN_MASK).tolist())
                    starts, ends = starts[starts + 1 < ends] + 1, ends[starts + 1 < ends]
        return np.concatenate(found), runs

    def _read(self, runs: set[int], suspects: pl.DataFrame) -> pl.DataFrame:
        """The stored clicks of these runs that have a suspect's id."""
        found, hashes = [suspects.clear()], np.sort(_hashes(suspects, _KEY))
        for span in self._clicks.spans:
            if not runs.isdisjoint(range(span.first // _RUN_CLICKS, (span.end - 1) // _RUN_CLICKS + 1)):
                block = self._clicks.read_whole(_COPY, span.first, span.end)
                found.append(block.filter(np.isin(_hashes(block, _KEY), hashes)))
        return concat(found)

    def _add(self, clicks: pl.DataFrame, is_resent: np.ndarray) -> None:
        hashes = _hashes(clicks, _KEY)
        if is_resent.any():
            hashes = np.where(is_resent, _hashes(clicks, _COPY), hashes)
        entries = hashes | clicks["n"].to_numpy() // _RUN_CLICKS
        # Levels of about the same size are merged, so there are few.
        while self._levels and len(self._levels[-1]) <= 2 * len(entries):
            entries = np.concatenate([self._levels.pop(), entries])
        if len(entries):
            entries.sort()
            self._levels.append(entries)


def _with_ids(clicks: pl.DataFrame) -> pl.DataFrame:
    """An id that many clicks share, such as an unfilled macro, is none."""
    is_shared = clicks["id"].str.contains(SHARED_ID)
    return clicks.filter(~is_shared) if is_shared.has_nulls() or is_shared.any() else clicks


def _hashes(clicks: pl.DataFrame, columns: list[str]) -> np.ndarray:
    return Fields(clicks).hash_of(columns).view(np.int64) & ~_RUN_MASK
