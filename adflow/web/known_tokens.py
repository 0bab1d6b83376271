"""A worker's copy of the named tokens, which it reads from partition 0 every second.

The copy is also saved in the data folder, so that a worker can be monitored while it starts again.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import suppress
from time import monotonic, time

import orjson
from aiohttp import web
from rocksdict import DbClosedError

from adflow.engine.access.tokens import hash_token, tokens_part
from adflow.errors import UnavailableError, UserError
from adflow.runtime.worker import Worker
from adflow.web.cluster import WorkerCluster
from adflow.web.peers import Peers
from adflow.web.roles import Caller

# Every named token starts with this, so any other text is refused without a look at the table.
TOKEN_PREFIX = "adflow_"

_READ_EVERY_S = 1
# A copy lets a caller in for this long, so a revoked token stops working within that time.
_TRUSTED_S = 5
# Monitoring matters most while partitions move or Kafka is away, which is when the tokens cannot be read.
_TRUSTED_FOR_MONITORING_S = 3600
_SAVE_EVERY_S = 60
_FILE_NAME = "token-hashes.json"


class KnownTokens:
    def __init__(self, worker: Worker, peers: Peers) -> None:
        self._worker = worker
        self._peers = peers
        self._by_hash: dict[str, Caller] = {}
        # When the last reading began, and when the last one that succeeded did.
        self._tried_at = self._read_at = -math.inf
        self._failure = ""
        self._saved: tuple[dict[str, Caller], float] = ({}, -math.inf)
        self._one_reader = asyncio.Lock()

    async def find(self, token: str, *, is_monitoring: bool) -> Caller | None:
        """None for a token that is not in force. Raises UnavailableError if the worker cannot know."""
        if not token.startswith(TOKEN_PREFIX):
            return None
        hash_, asked_at = hash_token(token), monotonic()
        trusted_s = _TRUSTED_FOR_MONITORING_S if is_monitoring else _TRUSTED_S
        if hash_ not in self._by_hash or asked_at - self._read_at > trusted_s:
            await self._read()
            if self._read_at < asked_at:
                raise UnavailableError(f"Named tokens cannot be checked now: {self._failure}")
        return self._by_hash.get(hash_)

    async def keep_fresh(self, web_app: web.Application) -> AsyncIterator[None]:
        """For the application's `cleanup_ctx`."""
        self._load()
        task = asyncio.create_task(self._read_for_ever())
        yield
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def _read_for_ever(self) -> None:
        while True:
            await self._read()
            await asyncio.sleep(_READ_EVERY_S)

    async def _read(self) -> None:
        """Callers who wait at the same time share one reading, so wrong tokens cannot multiply the work."""
        asked_at = monotonic()
        async with self._one_reader:
            if self._tried_at >= asked_at:
                return
            began_at = monotonic()
            try:
                self._by_hash, self._read_at = await self._fetch(), began_at
            except (UserError, DbClosedError) as error:
                self._failure = str(error)
            else:
                self._save()
            self._tried_at = began_at

    async def _fetch(self) -> dict[str, Caller]:
        # A worker that has lost Kafka may still hold partition 0, while its next owner revokes a token.
        if (problem := self._worker.problem("ready")) and self._worker.status()["phase"] == "running":
            raise UnavailableError(problem)
        tokens = await WorkerCluster(self._worker, self._peers, scans=False).ask(0, tokens_part)
        return {token["hash"]: Caller(token["name"], token["role"]) for token in tokens}

    def _save(self) -> None:
        saved, saved_at = self._saved
        if saved != self._by_hash or monotonic() - saved_at > _SAVE_EVERY_S:
            self._saved = self._by_hash, monotonic()
            with suppress(OSError):  # Without the file, monitoring only waits for partition 0.
                (self._worker.folder / _FILE_NAME).write_bytes(orjson.dumps(self._by_hash, default=tuple))

    def _load(self) -> None:
        """However young the file is, it serves only monitoring."""
        path = self._worker.folder / _FILE_NAME
        with suppress(OSError, ValueError):
            self._by_hash = {hash_: Caller(*row) for hash_, row in orjson.loads(path.read_bytes()).items()}
            self._read_at = monotonic() - _TRUSTED_S - max(0, time() - path.stat().st_mtime)
