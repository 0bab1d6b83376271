"""When each part of a shard was last written, which tells cheaply whether an answer may have changed.

A part is one day of a table whose key starts with the day, one month likewise, or else the whole table. The
times are of this process's monotonic clock, and are kept in memory only.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from adflow.engine.state.store import RocksStore
from adflow.engine.state.table import DECLARED

_DATE_LENGTHS = {"day": len("2020-08-15"), "month": len("2020-08")}


def date_length(code: str) -> int:
    """How many characters after the table's code name the day or month of a row."""
    table = DECLARED.get(code)
    return _DATE_LENGTHS.get(table.key[0], 0) if table and table.key else 0


class TimedStore(RocksStore):
    def __init__(self, path: Path, cache_mb: int) -> None:
        super().__init__(path, cache_mb)
        self._opened_ns = time.monotonic_ns()
        # By a key's first byte, how much of the key names its part.
        self._part_lengths = [1 + date_length(chr(byte)) for byte in range(256)]
        self._written_ns: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def write(self, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        super().write(keys, values)
        # The time is taken after the write, so it is later than the start of any read that missed the write.
        now_ns, lengths = time.monotonic_ns(), self._part_lengths
        for part in {key[: lengths[key[0]]] for key in keys}:
            self._written_ns[chr(part[0])][part[1:].decode("latin-1")] = now_ns

    def last_write_ns(self, code: str, start: str, stop: str) -> int:
        """Of the table's days with start <= day < stop. With no write yet, it is when the store opened."""
        written = list(self._written_ns.get(code, {}).items())
        times = (ns for day, ns in written if start[: len(day)] <= day < stop)
        return max(times, default=self._opened_ns)
