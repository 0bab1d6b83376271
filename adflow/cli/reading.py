"""A command's reading of its input files: it shows progress, and accounts for every reject."""

import gc
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import orjson

from adflow.cli.progress import Progress
from adflow.cli.render import warn
from adflow.engine.rejects import Reject, describe
from adflow.errors import UserError
from adflow.formats.files import read_file
from adflow.formats.lines import name_of
from adflow.formats.rejects import likely_fix, mostly_rejected
from adflow.formats.schema import Chunk, Schema
from adflow.settings import Settings

# Rows form no cycles, and looking for them at the usual rate takes over a third of a report's time.
_OBJECTS_PER_COLLECTION = 2_000_000


class Reading:
    """One command's reading of files. Use it as a context manager."""

    def __init__(self, settings: Settings, encoding: str, rejects: Path | None) -> None:
        self.settings = settings
        self.now_ms = time.time_ns() // 1_000_000
        self._encoding = encoding
        self._rejects = rejects
        self._has_opened_rejects = False
        self._usual_threshold = gc.get_threshold()
        self._paths: list[str | Path] = []
        self._unusable: list[str] = []
        self.progress = Progress()

    def __enter__(self) -> Self:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        return self

    def __exit__(self, *error: object) -> None:
        gc.set_threshold(*self._usual_threshold)
        self.progress.erase()

    def chunks(
        self, paths: Sequence[str | Path], schema: Schema, *, needed: bool = True, encoding: str | None = None
    ) -> Iterator[Chunk]:
        """Read lazily. Files that are not `needed` may be empty."""
        self.protect(*paths)
        return self._read_all(paths, schema, needed, encoding or self._encoding)

    def protect(self, *paths: str | Path) -> None:
        """Declare inputs. Raises UserError if the command would spoil one."""
        self._paths += paths
        if self._paths.count("-") > 1:
            raise UserError("standard input (-) can be read only once")
        for path in paths:
            with suppress(OSError):
                if self._rejects and self._rejects.samefile(path):
                    raise UserError(f"--rejects would overwrite the input {path}; name another file")

    def check(self) -> None:
        """Raises UserError if all the records of one kind were unusable."""
        if self._unusable:
            raise UserError(f"no usable {self._unusable[0]}")

    def _read_all(
        self, paths: Sequence[str | Path], schema: Schema, needed: bool, encoding: str
    ) -> Iterator[Chunk]:
        read = accepted = 0
        self._write_rejects([])
        for path in paths:
            for chunk in self._read_one(path, schema, encoding):
                read += len(chunk.values)
                accepted += len(chunk.rows)
                yield chunk
        if not accepted and (read or needed):
            self._unusable.append(f"{schema.name} in {', '.join(map(name_of, paths))}")

    def _read_one(self, path: str | Path, schema: Schema, encoding: str) -> Iterator[Chunk]:
        tally = _Tally(schema, name_of(path))
        size = (path != "-" and Path(path).is_file() and Path(path).stat().st_size) or math.inf

        done = 0

        def on_progress(bytes_read: int) -> None:
            nonlocal done
            done = bytes_read

        for chunk in read_file(
            path, schema, self.settings, encoding=encoding, now_ms=self.now_ms, on_progress=on_progress
        ):
            rejects = [
                Reject(chunk.source, None, chunk.offsets[index], chunk.values[index], reason, detail)
                for index, reason, detail in chunk.rejects
            ]
            tally.add(len(chunk.values), rejects)
            self._write_rejects(rejects)
            share = f", {done / size:.0%}" if done <= size < math.inf else ""
            self.progress.show(f"{Path(tally.name).name[-40:]}: {tally.read:,} records{share}")
            yield chunk
        self.progress.erase()
        for line in tally.warnings():
            warn(line)
        if tally.reasons and not self._rejects:
            warn("  --rejects FILE writes them all.")

    def _write_rejects(self, rejects: list[Reject]) -> None:
        if not self._rejects or (self._has_opened_rejects and not rejects):
            return
        try:
            with self._rejects.open("ab" if self._has_opened_rejects else "wb") as file:
                file.writelines(orjson.dumps(describe(reject)) + b"\n" for reject in rejects)
        except OSError as error:
            raise UserError(f"cannot write the rejects to {self._rejects}: {error.strerror}") from None
        self._has_opened_rejects = True


class _Tally:
    """What one file held."""

    def __init__(self, schema: Schema, name: str) -> None:
        self.name = name
        self.read = 0
        self.reasons: Counter[str] = Counter()
        self._schema = schema
        self._firsts: dict[str, Reject] = {}

    def add(self, read: int, rejects: list[Reject]) -> None:
        self.read += read
        for reject in rejects:
            self.reasons[reject.reason] += 1
            self._firsts.setdefault(reject.reason, reject)

    def warnings(self) -> Iterator[str]:
        if not self.read:
            yield f"{self.name} holds no records."
        if not self.reasons:
            return
        rejected, first = self.reasons.total(), self._firsts[self.reasons.most_common(1)[0][0]]
        example = (first.value, first.reason, first.detail)
        loud = mostly_rejected(self._schema, self.name, self.read, rejected, example, is_file=True)
        yield loud or f"{self.name}: {rejected:,} of {self.read:,} records were rejected."
        for reason, count in self.reasons.most_common():
            reject = self._firsts[reason]
            fix = f"; {likely_fix(self._schema, reason, is_file=True)}" if reason == "bad_encoding" else ""
            yield f"  {count:,} {reason}, first on line {reject.offset}: {reject.detail}{fix}"
