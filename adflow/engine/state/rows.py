"""One table of one shard: committed rows, under the changes of the current round."""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress, islice
from typing import Any

import orjson

from adflow.engine.bulk_json import dump_all, load_all
from adflow.engine.state.store import Store
from adflow.engine.state.table import Table, join_key

_FIRST_PAGE_ROWS = 32
_MAX_PAGE_ROWS = 4096
_BINARY_PAGE_ROWS = 8


class _Changed(dict[str, Any]):
    """Rows by key. No key may be removed."""

    def __init__(self) -> None:
        self._sorted: list[str] = []

    def keys_between(self, start: str, stop: str) -> list[str]:
        added = list(islice(reversed(self), len(self) - len(self._sorted)))
        if len(added) > _FIRST_PAGE_ROWS:
            self._sorted = sorted(self._sorted + added)
        else:
            for key in added:
                insort(self._sorted, key)
        return self._sorted[bisect_left(self._sorted, start) : bisect_left(self._sorted, stop)]


class Rows:
    """Keys are text from `join_key`. A value that was read and then changed must be put again."""

    def __init__(self, table: Table, store: Store) -> None:
        self._code = table.code
        self._is_binary = table.is_binary
        self._store = store
        self._changed = _Changed()

    def get(self, key: str, default: Any = None) -> Any:
        return self.load([key]).get(key, default)

    def load(self, keys: Collection[str]) -> dict[str, Any]:
        """The rows that exist under these keys. This is far faster than one `get` for each."""
        stored = self._store.get_many(self._encode(keys))
        found = dict(zip(compress(keys, stored), self._decode(list(filter(None, stored))), strict=True))
        if self._changed:
            for key in filter(self._changed.__contains__, keys):
                if (value := self._changed[key]) is None:
                    found.pop(key, None)
                else:
                    found[key] = value
        return found

    def load_each(self, keys: Sequence[str], default: Any) -> Sequence[Any]:
        """As `load`, with a value for each key in its order."""
        if self._changed:
            found = self.load(keys)
            return [found.get(key, default) for key in keys]
        missing = orjson.dumps(default)
        return load_all([value or missing for value in self._store.get_many(self._encode(keys))])

    def scan(self, *prefix: str, after: str = "", before: str = "") -> Iterator[tuple[str, Any]]:
        """The rows whose key has further parts after `prefix`, in key order, between `after` and `before`.

        Lazy, so stop when you have enough. Rows that were already yielded may be put or deleted meanwhile.
        """
        start, stop = (
            (join_key(*prefix, ""), join_key(*prefix) + "\n") if prefix else ("", "\U0010ffff" * 256)
        )
        start, stop = max(start, after and after + "\0"), min(stop, before or stop)
        most = _BINARY_PAGE_ROWS if self._is_binary else _MAX_PAGE_ROWS
        limit = min(most, _FIRST_PAGE_ROWS)
        while start < stop:
            stored = self._store.scan(self._stored_key(start), self._stored_key(stop), limit)
            values = self._decode([value for _, value in stored])
            page = list(zip([key[1:].decode() for key, _ in stored], values, strict=True))
            end = page[-1][0] + "\0" if len(page) == limit else stop
            yield from self._with_changes(page, start, end) if self._changed else page
            start, limit = end, min(limit * 4, most)

    def put(self, key: str, value: Any) -> None:
        self._changed[key] = value

    def update(self, rows: Mapping[str, Any]) -> None:
        self._changed.update(rows)

    def delete(self, key: str) -> None:
        self._changed[key] = None

    def take_changes(self) -> tuple[list[bytes], list[bytes | None]]:
        """The round's changes as stored. The caller must write them before the next read."""
        changed, self._changed = self._changed, _Changed()
        values = list(changed.values())
        if not self._is_binary:
            values = [None if value == b"null" else value for value in dump_all(values)]
        return self._encode(changed), values

    def _decode(self, stored: Sequence[bytes]) -> Sequence[Any]:
        return stored if self._is_binary else load_all(stored)

    def _stored_key(self, key: str) -> bytes:
        return (self._code + key).encode()

    def _encode(self, keys: Collection[str]) -> list[bytes]:
        return self._stored_key(f"\n{self._code}".join(keys)).split(b"\n") if keys else []

    def _with_changes(self, page: list[tuple[str, Any]], start: str, end: str) -> list[tuple[str, Any]]:
        rows = dict(page)
        for key in self._changed.keys_between(start, end):
            rows[key] = self._changed[key]
        return [(key, rows[key]) for key in sorted(rows) if rows[key] is not None]
