"""A command's reading of its input files: it shows progress, and accounts for every reject."""

import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, Self

import orjson
from rich.console import Console
from rich.live import Live
from rich.text import Text

from adflow.cli.render import print_json, printable, warn
from adflow.engine.rejects import Reject, describe
from adflow.errors import UserError
from adflow.formats.adviser import advice
from adflow.formats.files import FileChunk, name_of, read_file
from adflow.formats.mapping import option
from adflow.formats.rejects import likely_fix, mostly_rejected
from adflow.formats.schema import Chunk, Schema
from adflow.settings import Settings

# Rows form no cycles, and looking for them at the usual rate takes over a third of a report's time.
_OBJECTS_PER_COLLECTION = 2_000_000
# Progress is shown only once the work has proved long: redrawn on a terminal, and now and then in a log.
_QUIET_START_S = 2
_REDRAW_S = 0.2
_LOG_LINE_S = 5


class Reading:
    """One command's reading of files. Use it as a context manager."""

    def __init__(
        self,
        settings: Settings,
        encoding: str,
        rejects: Path | None,
        outputs: Mapping[str, Path] | None = None,
    ) -> None:
        """`outputs` are the other files that the command writes, by their flags."""
        self._outputs = {**({"--rejects": rejects} if rejects else {}), **(outputs or {})}
        if len({path.resolve() for path in self._outputs.values()}) < len(self._outputs):
            raise UserError(f"{' and '.join(self._outputs)} name the same file; give each its own")
        self.settings = settings
        self.now_ms = time.time_ns() // 1_000_000
        self._encoding = encoding
        self._rejects = rejects
        self._has_opened_rejects = False
        self._usual_threshold = gc.get_threshold()
        self._paths: list[str | Path] = []
        self._unusable: list[str] = []
        # The records that --where left out, and requests other than GET and POST.
        self.skipped = 0
        self._next_progress_s = time.monotonic() + _QUIET_START_S
        self._progress = Live(
            console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        return self

    def __exit__(self, *error: object) -> None:
        gc.set_threshold(*self._usual_threshold)
        self.hide_progress()

    def show_progress(self, text: str) -> None:
        if time.monotonic() < self._next_progress_s:
            return
        is_terminal = self._progress.console.is_terminal
        self._next_progress_s = time.monotonic() + (_REDRAW_S if is_terminal else _LOG_LINE_S)
        if is_terminal:
            self._progress.start()
            self._progress.update(Text(printable(text)), refresh=True)
        else:
            warn(text)

    def hide_progress(self) -> None:
        self._progress.stop()

    def chunks(
        self,
        paths: Sequence[str | Path],
        schema: Schema,
        *,
        needed: bool = True,
        encoding: str | None = None,
    ) -> Iterator[Chunk]:
        """Read lazily. Files that are not `needed` may be empty."""
        self.protect(*paths)
        return self._read_all(paths, schema, needed, encoding or self._encoding)

    def protect(self, *paths: str | Path) -> None:
        """Note files that the command reads. Raises UserError if an output would overwrite one."""
        self._paths += paths
        if self._paths.count("-") > 1:
            raise UserError("standard input (-) can be read only once")
        for path, (flag, output) in product(paths, self._outputs.items()):
            with suppress(OSError):
                if output.samefile(path):
                    raise UserError(f"{flag} would overwrite the input {path}; name another file")
            if path != "-" and Path(path).resolve() in output.resolve().parents:
                raise UserError(f"{flag} would be read as a part of {path}; name a file outside it")

    def check(self) -> None:
        """Raises UserError if all the records of one kind were unusable."""
        if self._unusable:
            raise UserError(f"no usable {self._unusable[0]}")

    def print_answer(self, answer: dict[str, Any], printer: Callable[[dict[str, Any]], None]) -> None:
        """Print a report. If nothing was usable, raise UserError after the JSON, or in place of tables."""
        if printer is not print_json:
            self.check()
        printer(answer | {"skipped": self.skipped})
        self.check()

    def _read_all(
        self, paths: Sequence[str | Path], schema: Schema, needed: bool, encoding: str
    ) -> Iterator[Chunk]:
        read = accepted = skipped = 0
        currencies: set[str] = set()
        self.write_rejects([])
        for path in paths:
            for chunk in self._read_one(path, schema, encoding, currencies):
                read += len(chunk.values)
                accepted += len(chunk.accepted)
                skipped += chunk.skipped
                yield chunk
        self.skipped += skipped
        if not accepted and (read or needed):
            cause = f": {_skips(schema, self.settings, skipped, read)}" if skipped else ""
            self._unusable.append(f"{schema.name} in {', '.join(map(name_of, paths))}{cause}")

    def _read_one(
        self, path: str | Path, schema: Schema, encoding: str, currencies: set[str]
    ) -> Iterator[Chunk]:
        tally, share = _Tally(schema, self.settings, name_of(path)), ""

        def on_progress(done: float) -> None:
            nonlocal share
            share = f", {done:.0%}"

        for chunk in read_file(
            path,
            schema,
            self.settings,
            encoding=encoding,
            now_ms=self.now_ms,
            on_progress=on_progress,
            currencies=currencies,
        ):
            rejects = [
                Reject(chunk.source, None, chunk.offsets[index], chunk.values[index], reason, detail)
                for index, reason, detail in chunk.rejects
            ]
            tally.add(chunk, rejects)
            self.write_rejects(rejects)
            self.show_progress(f"{Path(tally.name).name[-40:]}: {tally.read:,} records{share}")
            yield chunk
        self.hide_progress()
        for line in tally.summary():
            warn(line)
        if tally.reasons and not self._rejects:
            warn("  --rejects FILE writes them all.")
        for line in tally.advice().splitlines():
            warn(line)

    def write_rejects(self, rejects: list[Reject]) -> None:
        if not self._rejects or (self._has_opened_rejects and not rejects):
            return
        try:
            with self._rejects.open("ab" if self._has_opened_rejects else "wb") as file:
                file.writelines(orjson.dumps(describe(reject)) + b"\n" for reject in rejects)
        except OSError as error:
            raise UserError(f"cannot write the rejects to {self._rejects}: {error.strerror}") from None
        self._has_opened_rejects = True


def _skips(schema: Schema, settings: Settings, skipped: int, read: int) -> str:
    if option(schema, settings, "where"):
        return f"--where skipped {skipped:,} of {read:,} records"
    return f"skipped {skipped:,} of {read:,} records, as requests other than GET and POST, such as HEAD"


class _Tally:
    """What one file, folder or archive held."""

    def __init__(self, schema: Schema, settings: Settings, name: str) -> None:
        self.name = name
        self.read = 0
        self.reasons: Counter[str] = Counter()
        self._skipped = 0
        self._schema = schema
        self._settings = settings
        self._firsts: dict[str, Reject] = {}
        # From the first chunk of which little could be used.
        self._sample: list[Any] = []

    def add(self, chunk: FileChunk, rejects: list[Reject]) -> None:
        self.read += len(chunk.values)
        self._skipped += chunk.skipped
        for reject in rejects:
            self.reasons[reject.reason] += 1
            self._firsts.setdefault(reject.reason, reject)
        if not self._sample and len(chunk.accepted) <= len(rejects):
            self._sample = chunk.sample()

    def summary(self) -> Iterator[str]:
        if not self.read:
            yield f"{self.name} holds no records."
        if self._skipped:
            yield f"{self.name}: {_skips(self._schema, self._settings, self._skipped, self.read)}."
        if not self.reasons:
            return
        wanted, rejected = self.read - self._skipped, self.reasons.total()
        first = self._firsts[self.reasons.most_common(1)[0][0]]
        example = (first.value, first.reason, first.detail)
        loud = mostly_rejected(self._schema, self.name, wanted, rejected, example, is_file=True)
        yield loud or f"{self.name}: {rejected:,} of {self.read:,} records were rejected."
        for reason, count in self.reasons.most_common():
            reject = self._firsts[reason]
            line = f"line {reject.offset}" + (f" of {reject.source}" if reject.source != self.name else "")
            fix = f"; {likely_fix(self._schema, reason, is_file=True)}" if reason == "bad_encoding" else ""
            yield f"  {count:,} {reason}, first on {line}: {reject.detail}{fix}"

    def advice(self) -> str:
        """The fields that the records have and a mapping to start from, if most of them did not fit."""
        wanted = self.read - self._skipped
        has_fitted = wanted and (self.reasons.total() - self.reasons["bad_encoding"]) * 2 <= wanted
        return "" if has_fitted or not self._sample else advice(self._schema, self._sample, is_file=True)
