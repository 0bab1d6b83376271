"""What `report` and `feed` share: the flags for files, and reading them with progress and rejects."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import click
import orjson

from adflow.cli.render import printable, warn
from adflow.engine.rejects import Reject, describe
from adflow.errors import UserError
from adflow.formats.files import read_file
from adflow.formats.lines import name_of
from adflow.formats.rejects import likely_fix, mostly_rejected
from adflow.formats.schema import Chunk, Schema
from adflow.settings import Settings

_Command = TypeVar("_Command", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, allow_dash=True)
files_argument = click.argument("files", metavar="FILE...", nargs=-1, required=True, type=FILE)

_QUIET_START_S = 2
_REDRAW_S = 0.2
_LOG_LINE_S = 5


def file_options(command: _Command) -> _Command:
    """Beside `encoding` and `rejects`, each is named after the setting that it overrides."""
    options = [
        click.option("--separator", metavar="TEXT", help="Between columns. Default: detected."),
        click.option("--encoding", metavar="NAME", default="utf-8", help="Such as gbk. Default: utf-8."),
        click.option("--timezone", metavar="ZONE", help="Whose midnight ends a day, such as Asia/Shanghai."),
        click.option(
            "--input-timezone", metavar="ZONE", help="Of times that name none. Default: --timezone."
        ),
        click.option("--time-format", metavar="PATTERN", help="A strptime pattern, tried first."),
        click.option(
            "--rejects",
            type=click.Path(dir_okay=False, path_type=Path),
            help="Write each unusable record here, as a line of JSON.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def fields_option(setting: str, by_position: str, by_name: str) -> Callable[[_Command], _Command]:
    text = f"The layout, by position ({by_position}; _ skips a column) or by name ({by_name})."
    return click.option("--fields", setting, metavar="MAPPING", help=text)


click_fields = fields_option("click_fields", "user,ad,_,city,time", "user=ip,ad=app")
search_fields = fields_option("search_fields", "time,user,keyword,city", "keyword=query")
measurement_fields = fields_option("measurement_fields", "time,_,int_id", "int_id=cell")


class Reading:
    """One command's reading of files. Use it as a context manager."""

    def __init__(self, settings: Settings, encoding: str, rejects: Path | None) -> None:
        self.settings = settings
        self.now_ms = time.time_ns() // 1_000_000
        self._encoding = encoding
        self._rejects = rejects
        self._has_opened_rejects = False
        self._paths: list[str | Path] = []
        self._unusable: list[str] = []
        self._next_progress_s = time.monotonic() + _QUIET_START_S

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._erase_progress()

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

    def progress(self, text: str) -> None:
        """Shown only once the work has proved long: in place on a terminal, and now and then in a log."""
        if time.monotonic() < self._next_progress_s:
            return
        is_terminal = sys.stderr.isatty()
        self._next_progress_s = time.monotonic() + (_REDRAW_S if is_terminal else _LOG_LINE_S)
        self._erase_progress()
        click.echo(printable(text) + ("\r" if is_terminal else "\n"), err=True, nl=False)

    def _erase_progress(self) -> None:
        if sys.stderr.isatty():
            click.echo("\x1b[K", err=True, nl=False)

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

        def on_progress(done: int) -> None:
            share = f", {done / size:.0%}" if done <= size < math.inf else ""
            self.progress(f"{Path(tally.name).name[-40:]}: {tally.read:,} records{share}")

        for chunk in read_file(
            path, schema, self.settings, encoding=encoding, now_ms=self.now_ms, on_progress=on_progress
        ):
            rejects = [
                Reject(chunk.source, None, chunk.offsets[index], chunk.values[index], reason, detail)
                for index, reason, detail in chunk.rejects
            ]
            tally.add(len(chunk.values), rejects)
            self._write_rejects(rejects)
            yield chunk
        self._erase_progress()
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
