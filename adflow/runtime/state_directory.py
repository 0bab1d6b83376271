"""A worker's data folder: one RocksDB database for each shard. It is only a cache of the logs in Kafka."""

import fcntl
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from adflow.engine.state.store import RocksStore, Store
from adflow.errors import UserError
from adflow.runtime.manifest import succeeds
from adflow.settings import Settings

# The pattern of the shards' databases in a data folder.
SHARD_FOLDERS = "v1/tables/shard-*"
_OWN_NAMES = {"v1", "lock", "member", "token-hashes.json"}
# This key sorts before every table's code.
_CHECKPOINT_KEY = b"\0checkpoint"


@dataclass
class Checkpoint:
    """How far a store has come. It is written with the rows, so that the two always agree."""

    epoch: str
    # The next offset of the changelog and of the results.
    offsets: dict[str, int]
    # Every deletion that the store has yet to see was still in Kafka at this time.
    time_ms: int

    @classmethod
    def read(cls, store: Store) -> "Checkpoint | None":
        [stored] = store.get_many([_CHECKPOINT_KEY])
        return cls(**orjson.loads(stored)) if stored else None

    def write(self, store: Store, keys: list[bytes], values: list[bytes | None]) -> None:
        store.write([*keys, _CHECKPOINT_KEY], [*values, orjson.dumps(self)])


class StateDirectory:
    def __init__(self, settings: Settings, path: Path) -> None:
        self.path = path
        self.stores: dict[int, RocksStore] = {}
        self._settings = settings
        try:
            (path / SHARD_FOLDERS).parent.mkdir(parents=True, exist_ok=True)
            _keep_private(path)
            self._lock = (path / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another worker is using the data folder {path}; give each its own, as in "
                "`faust -A adflow --datadir FOLDER worker --web-port PORT`"
            ) from None
        except OSError as error:
            raise UserError(
                f"cannot write to {path} ({error.strerror}); choose another with --datadir"
            ) from None

    @property
    def last_member(self) -> str:
        """The group member that last used this directory. It is dead, since this process holds the lock."""
        try:
            return (self.path / "member").read_text(errors="replace")
        except OSError:
            return ""

    def note_member(self, member_id: str) -> None:
        with suppress(OSError):  # Without the file, the next start only waits longer.
            (self.path / "member").write_text(member_id)

    def has(self, shard: int) -> bool:
        return self._path_of(shard).exists()

    def open(self, shard: int) -> RocksStore:
        if shard not in self.stores:
            self.stores[shard] = RocksStore(self._path_of(shard), self._settings.cache_mb)
        return self.stores[shard]

    def wipe(self, shard: int) -> None:
        self.close(keep=self.stores.keys() - {shard})
        with suppress(FileNotFoundError):
            shutil.rmtree(self._path_of(shard))

    def wipe_replaced(self, epoch: str) -> None:
        """Delete the shards of a state that this one has replaced, even those that it no longer has."""
        names = [path.name.rpartition("-")[2] for path in self.path.glob(SHARD_FOLDERS)]
        for shard in map(int, filter(str.isdecimal, names)):
            if (stored := Checkpoint.read(self.open(shard))) and succeeds(epoch, stored.epoch):
                self.wipe(shard)
        self.close()

    def close(self, keep: Collection[int] = ()) -> None:
        for shard in self.stores.keys() - keep:
            self.stores.pop(shard).close()

    def _path_of(self, shard: int) -> Path:
        return self.path / SHARD_FOLDERS.replace("*", str(shard))


def _keep_private(path: Path) -> None:
    """Close the tables to other users, and the whole folder unless it has other uses or another owner."""
    has_other_uses = any(entry.name not in _OWN_NAMES for entry in path.iterdir())
    for folder in [path / "v1"] if has_other_uses else [path / "v1", path]:
        if folder.stat().st_uid == os.geteuid():
            folder.chmod(0o700)
