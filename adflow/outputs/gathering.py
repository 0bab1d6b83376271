"""Changes that wait to be written: the newest value of each row, and not yet decoded."""

from collections.abc import Iterator, Sequence

import orjson

from adflow.engine.state.table import Table
from adflow.outputs.sink import Changes, Outlet

# Keeps each turn on the event loop, and each transaction, to some tens of milliseconds.
_STEP_ROWS = 8000


class Gathering:
    """Keys and values are as stored. A row that changes a thousand times costs one write."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._rows: dict[Table, dict[bytes, bytes | None]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._rows.values()))

    def add(self, table: Table, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        if table not in self._outlet.tables:
            return
        rows = zip(keys, values, strict=True)
        if self._outlet.tombstones or None not in values:
            self._rows.setdefault(table, {}).update(rows)
        else:
            self._rows.setdefault(table, {}).update(row for row in rows if row[1] is not None)

    def steps(self) -> Iterator[Changes]:
        step: Changes = {}
        room = _STEP_ROWS
        for table, rows in self._rows.items():
            weight = self._outlet.weights.get(table, 1)
            keys, start = sorted(rows), 0  # neighbours share the pages of an index
            while part := keys[start : start + max(1, room // weight)]:
                step[table] = {key[1:].decode(): (value := rows[key]) and orjson.loads(value) for key in part}
                start += len(part)
                room -= len(part) * weight
                if room < weight:
                    yield step
                    step, room = {}, _STEP_ROWS
        if step:
            yield step
