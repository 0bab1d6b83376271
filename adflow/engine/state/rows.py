"""One table of one shard: committed rows, under the changes of the current round."""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import compress, islice
from typing import Any, TypeVar

import orjson

from adflow.engine.bulk_json import dump_all, load_all
from adflow.engine.state.store import Store
from adflow.engine.state.table import Table, join_key

_FIRST_PAGE_ROWS = 32
_MAX_PAGE_ROWS = 4096

_Key = TypeVar("_Key", str, bytes)


class _Layer(dict[_Key, Any]):
    """Rows by key. No key may be removed."""

    def __init__(self) -> None:
        self._sorted: list[_Key] = []

    def keys_between(self, start: _Key, stop: _Key) -> list[_Key]:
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
        self._store = store
        # The round's changes lie in two layers, `_changed` over `_frozen`, which holds them as stored.
        self._changed = _Layer[str]()
        self._frozen = _Layer[bytes]()

    def get(self, key: str, default: Any = None) -> Any:
        return self.load([key]).get(key, default)

    def load(self, keys: Collection[str]) -> dict[str, Any]:
        """The rows that exist under these keys. This is far faster than one `get` for each."""
        encoded = self._encode(keys)
        stored = self._store.get_many(encoded)
        if self._frozen:
            stored = list(map(self._frozen.get, encoded, stored))
        found = dict(zip(compress(keys, stored), load_all(filter(None, stored)), strict=True))
        if self._changed:
            for key in filter(self._changed.__contains__, keys):
                if (value := self._changed[key]) is None:
                    found.pop(key, None)
                else:
                    found[key] = value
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
            stored = self._store.scan(self._stored_key(start), self._stored_key(stop), limit)
            values = load_all([value if not sieve or sieve(key, value) else b"null" for key, value in stored])
            page = list(zip([key[1:].decode() for key, _ in stored], values, strict=True))
            end = page[-1][0] + "\0" if len(page) == limit else stop
            yield from self._with_changes(page, start, end) if self._changed or self._frozen else page
            start, limit = end, min(limit * 4, _MAX_PAGE_ROWS)

    def put(self, key: str, value: Any) -> None:
        self._changed[key] = value

    def update(self, rows: Mapping[str, Any]) -> None:
        self._changed.update(rows)

    def update_frozen(self, rows: Mapping[str, Any]) -> None:
        """As `update`, for many rows that the round will seldom read again. None of them may be None.

        They are encoded at once, while they are in the processor's cache, and then take less memory too.
        """
        self._frozen.update(zip(self._encode(rows), dump_all(list(rows.values())), strict=True))
        self._changed.update({key: rows[key] for key in self._changed.keys() & rows.keys()})

    def delete(self, key: str) -> None:
        self._changed[key] = None

    def take_changes(self) -> tuple[list[bytes], list[bytes | None]]:
        """The round's changes as stored. The caller must write them before the next read."""
        changed, changes = self._changed, self._frozen
        self._changed, self._frozen = _Layer(), _Layer()
        values = [None if value == b"null" else value for value in dump_all(list(changed.values()))]
        if not changes:
            return self._encode(changed), values
        changes.update(zip(self._encode(changed), values, strict=True))
        return list(changes), list(changes.values())

    def _stored_key(self, key: str) -> bytes:
        return (self._code + key).encode()

    def _encode(self, keys: Collection[str]) -> list[bytes]:
        return self._stored_key(f"\n{self._code}".join(keys)).split(b"\n") if keys else []

    def _with_changes(self, page: list[tuple[str, Any]], start: str, end: str) -> list[tuple[str, Any]]:
        rows = dict(page)
        for stored in self._frozen.keys_between(self._stored_key(start), self._stored_key(end)):
            rows[stored[1:].decode()] = orjson.loads(self._frozen[stored])
        for key in self._changed.keys_between(start, end):
            rows[key] = self._changed[key]
        return [(key, rows[key]) for key in sorted(rows) if rows[key] is not None]
