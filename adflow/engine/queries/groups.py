"""Sums by a text key, however many keys there are. Each method works for a short time and in bounded memory.

Sums that grow too large are sorted and written to a temporary file as a run, and the runs are merged as they
are read.
"""

from __future__ import annotations

from collections import deque
from io import SEEK_END, BytesIO
from tempfile import SpooledTemporaryFile
from weakref import finalize

from adflow.engine.frames import concat, sum_by
from adflow.engine.queries.paging import Order
from adflow.lazy import pl

KEY = "key"

# Rows wait until they take so many bytes, and sums that then take as many become a run.
_HELD_BYTES = 64 << 20
# A merge holds one such part of each run.
_PART_ROWS = 10_000


# A frame's start and length in a file.
Place = tuple[int, int]


class FrameFile:
    """Frames that wait on disk, once they are many. The file has no name, and goes with its object."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        finalize(self, self._file.close)

    def write(self, frame: pl.DataFrame) -> Place:
        frame.write_ipc(packed := BytesIO(), compression="lz4")
        return self._file.seek(0, SEEK_END), self._file.write(packed.getvalue())

    def read(self, place: Place) -> pl.DataFrame:
        self._file.seek(place[0])
        return pl.read_ipc(self._file.read(place[1]))


class Groups:
    """Add frames of a `key` and numbers, and then take their sums."""

    def __init__(self) -> None:
        self._sums: list[pl.DataFrame] = []
        self._waiting: list[pl.DataFrame] = []
        self._file = FrameFile()
        # For each run, the parts that are still in the file, and the part in hand.
        self._runs: list[deque[Place]] = []
        self._heads: dict[int, pl.DataFrame] = {}

    def add(self, rows: pl.DataFrame) -> None:
        self._waiting.append(rows)
        if sum(frame.estimated_size() for frame in self._waiting) > _HELD_BYTES:
            self._fold()
            if self._sums[0].estimated_size() > _HELD_BYTES:
                self._write_run()

    def take(self, *, in_order: bool) -> pl.DataFrame | None:
        """Some more of the sums, or None at the end. No key comes twice."""
        self._fold()
        if self._sums and not (in_order or self._runs):
            return self._sums.pop()
        if self._sums:
            self._write_run()
        for index, run in enumerate(self._runs):
            if run and index not in self._heads:
                self._heads[index] = self._file.read(run.popleft())
        if not self._heads:
            return None
        # No run has a further key up to the least of the last keys in hand.
        last, ready = min(head[KEY][-1] for head in self._heads.values()), []
        for index, head in list(self._heads.items()):
            rows = head[KEY].search_sorted(last, "right")
            ready.append(head.head(rows))
            self._heads[index] = head.slice(rows)
            if rows == len(head):
                del self._heads[index]
        return ready[0] if len(ready) == 1 else sum_by(concat(ready), [KEY]).sort(KEY)

    def _fold(self) -> None:
        if self._waiting:
            self._sums, self._waiting = [sum_by(concat(self._sums + self._waiting), [KEY])], []

    def _write_run(self) -> None:
        parts = self._sums.pop().sort(KEY).iter_slices(_PART_ROWS)
        self._runs.append(deque(map(self._file.write, parts)))


def leading_rows(rows: pl.DataFrame, order: Order) -> pl.DataFrame:
    """As `paging.leaders`: the rows up to the end of a page, in order."""
    name, descending = order["sort"].removeprefix("-"), order["sort"].startswith("-")
    size, values = order["offset"] + order["limit"], rows[name]
    if values.dtype.is_numeric() and values.count() > size:
        # Comparing ids costs far more than this does.
        last = values.top_k(size).min() if descending else values.bottom_k(size).max()
        rows = rows.filter(values >= last if descending else values <= last)
    own = sort_keys(rows, name)
    ties = [key for tie in order["ties"] for key in sort_keys(rows, tie)]
    keys = [pl.col(name).is_null(), *own, *ties]
    reverse = [False] + [descending] * len(own) + [False] * len(ties)
    return rows.bottom_k(size, by=keys, reverse=reverse).sort(keys, descending=reverse)


def sort_keys(rows: pl.DataFrame, name: str) -> list[pl.Expr]:
    """Text sorts as `ranking.id_order` has it."""
    if rows[name].dtype != pl.String:
        return [pl.col(name).fill_null(0)]
    text = pl.col(name).fill_null("")
    is_number = text.str.contains("^[0-9]+$")
    digits = pl.when(is_number).then(text.str.strip_chars_start("0")).otherwise(pl.lit(""))
    return [~is_number, digits.str.len_bytes(), digits, text]
