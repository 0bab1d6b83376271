"""The topology's tables as Faust tables, which read this worker's committed rows."""

from collections.abc import Iterator
from typing import Any, NoReturn

import faust
from faust.stores import base

from adflow.engine.state.rows import Rows
from adflow.engine.state.table import Table, join_key, split_key
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.worker import Worker


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(
        "adflow's tables change only in a stage's rule, through batch.rows(TABLE).put(key, value); "
        "a write outside its transaction would be repeated after a crash"
    )


def _no_backup(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("adflow's tables need no backup: a worker rebuilds them from their logs in Kafka")


class _Store(base.Store[Any, Any]):
    """A key is a tuple of its parts."""

    def __init__(self, worker: Worker, declared: Table, table: Any) -> None:
        super().__init__("rocksdb://", table.app, table)
        self._worker = worker
        self._declared = declared

    def __getitem__(self, key: tuple[str, ...]) -> Any:
        for rows in self._shards():
            if (value := rows.get(join_key(*key))) is not None:
                return value
        raise KeyError(key)

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        return (tuple(split_key(key)) for rows in self._shards() for key, _ in rows.scan())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    __setitem__ = __delitem__ = apply_changelog_batch = reset_state = _refuse
    backup_partition = restore_backup = _no_backup

    def _shards(self) -> list[Rows]:
        worker = self._worker
        return [
            worker.view(shard).rows(self._declared) for shard, url in worker.owners().items() if url is None
        ]


class _Table(faust.Table[Any, Any]):
    on_key_set = on_key_del = _refuse


def declare_table(app: faust.App, worker: Worker, declared: Table) -> None:
    log = app.topic(topic_name(worker.settings, "results" if declared.result else "changelog"))
    help_ = f"{', '.join(declared.key)}: {declared.help}"
    table = _Table(app, name=declared.name, changelog_topic=log, help=help_)
    table._data = _Store(worker, declared, table)
    app.tables.add(table)
