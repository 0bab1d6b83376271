"""A stopped worker's data folder, opened for reading."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path

from adflow.engine.queries.cluster import LocalQuery, P, T
from adflow.engine.state.shard import Shard, View
from adflow.engine.state.store import RocksStore
from adflow.errors import UserError
from adflow.runtime.state_directory import SHARD_FOLDERS, Checkpoint
from adflow.settings import Settings


def has_tables(folder: Path) -> bool:
    return any(folder.glob(SHARD_FOLDERS))


def is_in_use(folder: Path) -> bool:
    with suppress(FileNotFoundError), (folder / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class StoppedWorker:
    """A `Cluster` of only the shards in the folder."""

    actor = None

    def __init__(self, settings: Settings, folder: Path) -> None:
        if not has_tables(folder):
            inner = ", ".join(sorted({str(path.parents[2]) for path in folder.glob(f"*/{SHARD_FOLDERS}")}))
            fix = f"name one worker's folder: {inner}" if inner else "name a worker's folder with --datadir"
            raise UserError(f"{folder} holds no tables; {fix}")
        self.settings = settings
        self.stores: dict[int, RocksStore] = {}
        paths = {path.name.removeprefix("shard-"): path for path in folder.glob(SHARD_FOLDERS)}
        for number in sorted(filter(str.isdecimal, paths), key=int):
            try:
                self.stores[int(number)] = RocksStore(paths[number], settings.cache_mb, read_only=True)
            except Exception as error:  # rocksdict has no narrower class
                raise UserError(f"cannot read {paths[number]} ({error}); ask a worker instead") from None

    def saved_ms(self) -> dict[int, int | None]:
        """By shard, the time of its last saved change. None if a kill came before any was saved."""
        checkpoints = {shard: Checkpoint.read(store) for shard, store in self.stores.items()}
        return {shard: saved.time_ms if saved else None for shard, saved in checkpoints.items()}

    def now_ms(self) -> int:
        return int(time.time() * 1000)

    async def gather(self, query: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return [await self.ask(shard, query, *args, **kwargs) for shard in self.stores]

    async def ask(self, shard: int, query: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return query(View(Shard(shard, self.stores[shard]), self.settings, self.now_ms()), *args, **kwargs)
