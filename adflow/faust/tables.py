"""adflow's tables as Faust tables: read-only mappings over the committed rows of the whole app.

A key of one part is text, and a longer key is a tuple. Where every partition has a row of its own under the
same key, as in `ledger`, the value is a dict of those rows by partition.
"""

import time
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from contextlib import suppress
from heapq import merge
from itertools import groupby
from operator import itemgetter
from typing import Any, NoReturn, TypeVar

import faust
from faust.stores import base
from rocksdict import DbClosedError

from adflow.cli.client import Client
from adflow.engine.access.tokens import CALLER_HEADER, WORKER_KEY_HEADER
from adflow.engine.state.table import Spread, Table, join_key, split_key
from adflow.errors import UnavailableError
from adflow.faust import patches
from adflow.faust.user_app import is_user_thread
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.worker import Worker

_T = TypeVar("_T")
_Key = str | tuple[str, ...]
# A row's stored key, its shard and its value.
_ShardRow = tuple[str, int, Any]

_RETRY_S = 0.2


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(
        "adflow's tables change only in one of its own agents, through batch.rows(TABLE).put(key, value); "
        "a write outside its transaction would be repeated after a crash"
    )


def _no_backup(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("adflow's tables need no backup: a worker rebuilds them from their logs in Kafka")


def _when_available(read: Callable[[], _T]) -> _T:
    """A user's agent waits out a rebalance, as in any Faust app. Other callers get an UnavailableError."""
    while is_user_thread():
        with suppress(UnavailableError, DbClosedError):
            return read()
        time.sleep(_RETRY_S)
    return read()


class _Store(base.Store[Any, Any]):
    def __init__(self, worker: Worker, declared: Table, table: Any) -> None:
        super().__init__("rocksdb://", table.app, table)
        self._worker = worker
        self._declared = declared

    def __getitem__(self, key: object) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(part, str) for part in parts):
            raise TypeError(f"the parts of a key of {self._declared.name} are text, such as '42'")
        is_possible = 0 < len(parts) <= len(self._declared.key) and min("".join(parts), default="") >= " "
        if not (rows := is_possible and _when_available(lambda: self._rows_of(parts))):
            raise KeyError(key)
        return self._value(rows)

    def __contains__(self, key: object) -> bool:
        try:
            self[key]
        except KeyError:
            return False
        return True

    def __iter__(self) -> Iterator[_Key]:
        return (key for key, _ in self.scan())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def keys(self) -> KeysView[Any]:
        return KeysView(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    __setitem__ = __delitem__ = clear = apply_changelog_batch = reset_state = _refuse
    backup_partition = restore_backup = _no_backup

    def scan(self) -> Iterator[tuple[_Key, Any]]:
        """Raises UnavailableError or DbClosedError if a partition moves meanwhile."""
        for key, rows in groupby(_when_available(self._all_rows), itemgetter(0)):
            yield key if len(self._declared.key) == 1 else tuple(split_key(key)), self._value(list(rows))

    def _value(self, rows: list[_ShardRow]) -> Any:
        sharded_by = self._declared.sharded_by
        is_one_row = isinstance(sharded_by, str) or sharded_by is Spread.FIRST_SHARD
        return rows[0][2] if is_one_row else {shard: value for _, shard, value in rows}

    def _rows_of(self, parts: tuple[str, ...]) -> list[_ShardRow]:
        key, owners = join_key(*parts), self._worker.owners()
        if (shard := self._declared.shard_for(parts, len(owners))) is not None:
            owners = {shard: owners[shard]}
        if url := next(filter(None, owners.values()), None):
            # A key's own rows come ahead of those of longer keys, and there is at most one on each shard.
            return [row for row in self._ask(url, prefix=list(parts)) if row[0] == key]
        views = ((shard, self._worker.view(shard)) for shard in owners)
        firsts = ((shard, next(view.inspect(self._declared, parts), None)) for shard, view in views)
        return [(key, shard, first[1]) for shard, first in firsts if first and first[0] == key]

    def _all_rows(self) -> Iterator[_ShardRow]:
        owners = self._worker.owners()
        if url := next(filter(None, owners.values()), None):
            return self._ask(url)

        def rows_on(shard: int) -> Iterator[_ShardRow]:
            return ((key, shard, value) for key, value in self._worker.view(shard).inspect(self._declared))

        return merge(*map(rows_on, owners), key=itemgetter(0))

    def _ask(self, url: str, prefix: list[str] | None = None) -> Iterator[_ShardRow]:
        """Another worker answers for the whole app."""
        headers = {WORKER_KEY_HEADER: self._worker.keys.own, CALLER_HEADER: '["a worker", "read"]'}
        client = Client(self._worker.settings.model_copy(update={"url": url, "api_token": None}), headers)
        path = f"/api/tables/{self._declared.name}"
        partitions = self._worker.settings.partitions
        answers = [client.get(path, prefix=prefix, limit=partitions)] if prefix else client.pages(path)
        rows = (row for answer in answers for row in answer["rows"])
        return ((join_key(*row["key"].values()), row["shard"], row["value"]) for row in rows)


class _Items(ItemsView[Any, Any]):
    """Reads the table in one scan. The usual view would look each key up again."""

    def __iter__(self) -> Iterator[tuple[_Key, Any]]:
        return self._mapping.scan()  # type: ignore[attr-defined,no-any-return]


class _Values(ValuesView[Any]):
    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.scan())  # type: ignore[attr-defined]


class _Table(faust.Table[Any, Any]):
    on_key_set = on_key_del = on_clear = _refuse

    def __getitem__(self, key: Any) -> Any:
        return self.data[key]


def declare_table(app: faust.App, worker: Worker, declared: Table) -> None:
    log = app.topic(topic_name(worker.settings, "results" if declared.result else "changelog"))
    help_ = f"{', '.join(declared.key)}: {declared.help}"
    table = _Table(app, name=declared.name, changelog_topic=log, help=help_)
    patches.set_store(table, _Store(worker, declared, table))
    app.tables.add(table)
