"""One table of one shard: committed rows, under the changes of the current round."""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import compress, islice
from typing import Any

import orjson

from adflow.engine.bulk_json import dump_all, load_all
from adflow.engine.state.store import Store
from adflow.engine.state.table import Table, join_key

_FIRST_PAGE_ROWS = 32
_MAX_PAGE_ROWS = 4096


class Rows:
    """Keys are text from `join_key`. A value that was read and then changed must be put again."""

    def __init__(self, table: Table, store: Store) -> None:
        self._code = table.code
        self._store = store
        self._changed: dict[str, Any] = {}
        self._sorted: list[str] = []
        self._has_frozen = False

    def get(self, key: str, default: Any = None) -> Any:
        return self.load([key]).get(key, default)

    def load(self, keys: Collection[str]) -> dict[str, Any]:
        """The rows that exist under these keys. This is far faster than one `get` for each."""
        stored = self._store.get_many(self._encode(keys))
        found = dict(zip(compress(keys, stored), load_all(filter(None, stored)), strict=True))
        if self._changed:
            for key in filter(self._changed.__contains__, keys):
                if (value := self._changed[key]) is None:
                    found.pop(key, None)
                else:
                    found[key] = _thawed(value)
        return found

    def scan(
        self,
        *prefix: str,
        after: str = "",
        before: str = "",
        sieve: Callable[[bytes, bytes], bool] | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """The rows whose key has further parts after `prefix`, in key order, between `after` and `before`.

        Lazy, so stop when you have enough. Rows that were already yielded may be put or deleted meanwhile.
        A row whose stored key and value fail a query's `sieve` is not decoded, and comes with the value None.
        """
        start, stop = (
            (join_key(*prefix, ""), join_key(*prefix) + "\n") if prefix else ("", "\U0010ffff" * 256)
        )
        start, stop = max(start, after and after + "\0"), min(stop, before or stop)
        limit = _FIRST_PAGE_ROWS
        while start < stop:
            stored = self._store.scan((self._code + start).encode(), (self._code + stop).encode(), limit)
            values = load_all([value if not sieve or sieve(key, value) else b"null" for key, value in stored])
            page = list(zip([key[1:].decode() for key, _ in stored], values, strict=True))
            end = page[-1][0] + "\0" if len(page) == limit else stop
            yield from self._with_changes(page, start, end) if self._changed else page
            start, limit = end, min(limit * 4, _MAX_PAGE_ROWS)

    def put(self, key: str, value: Any) -> None:
        self._changed[key] = value

    def update(self, rows: Mapping[str, Any]) -> None:
        self._changed.update(rows)

    def update_frozen(self, rows: Mapping[str, Any]) -> None:
        """As `update`, for many rows that the round will seldom read again.

        They are encoded at once, while they are in the processor's cache, and then take less memory too.
        """
        self._changed.update(zip(rows, dump_all(list(rows.values())), strict=True))
        self._has_frozen = True

    def delete(self, key: str) -> None:
        self._changed[key] = None

    def take_changes(self) -> tuple[list[bytes], list[bytes | None]]:
        """The round's changes as stored. The caller must write them before the next read."""
        changed = self._changed
        self._changed, self._sorted = {}, []
        values: Any = list(changed.values())
        if self._has_frozen:
            encoded = iter(dump_all([value for value in values if type(value) is not bytes]))
            values = [value if type(value) is bytes else next(encoded) for value in values]
        else:
            values = dump_all(values)
        self._has_frozen = False
        if b"null" in values:
            values = [None if value == b"null" else value for value in values]
        return self._encode(changed), values

    def _encode(self, keys: Collection[str]) -> list[bytes]:
        return (self._code + f"\n{self._code}".join(keys)).encode().split(b"\n") if keys else []

    def _changed_keys(self) -> list[str]:
        added = len(self._changed) - len(self._sorted)
        if added > _FIRST_PAGE_ROWS:
            self._sorted = sorted(self._changed)
        else:
            for key in islice(reversed(self._changed), added):
                insort(self._sorted, key)
        return self._sorted

    def _with_changes(self, page: list[tuple[str, Any]], start: str, end: str) -> list[tuple[str, Any]]:
        keys = self._changed_keys()
        rows = dict(page)
        for key in keys[bisect_left(keys, start) : bisect_left(keys, end)]:
            rows[key] = _thawed(self._changed[key])
        return [(key, rows[key]) for key in sorted(rows) if rows[key] is not None]


def _thawed(value: Any) -> Any:
    return orjson.loads(value) if type(value) is bytes else value
