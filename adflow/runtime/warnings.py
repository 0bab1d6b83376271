"""Says so loudly when most of a topic is being rejected."""

import logging
import math
import time

from adflow.engine.job import Source
from adflow.formats.rejects import mostly_rejected
from adflow.formats.schema import Chunk
from adflow.runtime.status import WorkerStatus

log = logging.getLogger(__name__)

_WINDOW_RECORDS = 20
_REPEAT_S = 600


class RejectWatch:
    def __init__(self, source: Source, progress: WorkerStatus) -> None:
        self._source = source
        self._progress = progress
        self._read = self._rejected = 0
        self._first: tuple[bytes | None, str, str] | None = None
        self._logged_at = -math.inf

    def see(self, chunk: Chunk) -> None:
        self._read += len(chunk.values)
        self._rejected += len(chunk.rejects)
        if chunk.rejects and not self._first:
            index, reason, detail = chunk.rejects[0]
            self._first = (chunk.values[index], reason, detail)
        if self._read < _WINDOW_RECORDS:
            return
        topic = self._source.topic
        warning = self._first and mostly_rejected(
            self._source.schema, topic, self._read, self._rejected, self._first
        )
        self._read, self._rejected, self._first = 0, 0, None
        if not warning:
            self._progress.warnings.pop(topic, None)
            return
        self._progress.warnings[topic] = warning
        if time.monotonic() - self._logged_at > _REPEAT_S:
            self._logged_at = time.monotonic()
            log.warning("%s", warning)
