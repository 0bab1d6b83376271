"""Inputs and their recounts, made once and kept on disk."""

import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import click
import duckdb

from benchmarks.harness.backlog import WARM_UP_LINES, write_batches
from benchmarks.recount import Recount, recount_query
from benchmarks.spellings import LINES, Spelling
from benchmarks.workloads import Rules, draw_macro

_T = TypeVar("_T")
# Gives the query for so many clicks.
Workload = Callable[[int], str]


@dataclass(frozen=True)
class Input:
    batches: Path
    records: int
    # The right results after the warm-up, and after the whole input.
    warm: Any
    expected: Any


@dataclass(frozen=True)
class Clicks(Input):
    # The clicks as a Parquet file, in the order of their times.
    table: Path
    # What the results are right under.
    threshold: int
    rules: Rules
    spelling: Spelling

    @property
    def settings(self) -> dict[str, object]:
        return {"ban_threshold": self.threshold, **self.spelling.settings}


def read_lines(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8") as lines:
        yield from (line[:-1] for line in lines)


def warm_up_lines(file: Path) -> list[str]:
    return list(islice(read_lines(file), WARM_UP_LINES))


def threshold_for(count: int) -> int:
    """Bots click in proportion to an input's size, and a smaller one must ban them too."""
    return min(100, max(2, count // 20_000))


@dataclass(frozen=True)
class Cache:
    """A name follows a file's query and rules, but not the Python that made it."""

    folder: Path
    scale: float = 1
    # The part of adflow's input that release 2 gets, where a scenario lets it have less.
    peer_share: float = 0.25

    def scaled(self, count: float) -> int:
        return max(round(count * self.scale), 5 * WARM_UP_LINES)

    def file(self, name: str, lines: Callable[[], Iterable[str]]) -> Path:
        def write(draft: Path) -> None:
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines())

        return self.make(f"{name}.txt", write)

    def value(self, name: str, compute: Callable[[], _T]) -> _T:
        path = self.make(f"{name}.pickle", lambda draft: draft.write_bytes(pickle.dumps(compute())))
        return pickle.loads(path.read_bytes())

    def batches_of(self, file: Path) -> Path:
        values = map(str.encode, read_lines(file))
        return self.make(f"{file.stem}.batches", lambda draft: write_batches(draft, values))

    def table(self, workload: Workload, count: int, seed: int = 1) -> Path:
        def write(draft: Path) -> None:
            with _database() as database:
                database.execute(draw_macro(seed))
                database.sql(workload(count)).write_parquet(str(draft))

        return self.make(f"{workload.__name__}-{count}-{_digest(workload(count), seed)}.parquet", write)

    def text(self, table: Path, spelling: Spelling) -> Path:
        """A file with a record on each line."""

        def write(draft: Path) -> None:
            with _database() as database:
                query = f"SELECT {spelling.text} FROM '{table}'"
                database.execute(f"COPY ({query}) TO '{draft}' (FORMAT csv, HEADER false, QUOTE '')")

        return self.make(f"{table.stem}-{spelling.name}-{_digest(spelling.text)}.txt", write)

    def batches(self, table: Path, spelling: Spelling = LINES, *, shuffled: bool = False) -> Path:
        order = f"ORDER BY n >= {WARM_UP_LINES}, hash(n)" if shuffled else ""
        query = f"SELECT encode({spelling.text}) FROM '{table}' {order}"

        def values() -> Iterator[bytes]:
            with _database() as database:
                database.execute(query)
                while rows := database.fetchmany(10_000):
                    yield from [spelling.frame(text) if spelling.frame else text for (text,) in rows]

        name = f"{table.stem}-{spelling.name}-{_digest(spelling.text, order)}.batches"
        return self.make(name, lambda draft: write_batches(draft, values()))

    def recount(
        self, tables: list[Path], threshold: int, rules: Rules, where: str = "true", is_bad: str = "false"
    ) -> Recount:
        """Several tables number their clicks alike, so they can be recounted only with no rules."""
        clicks = f"FROM read_parquet({list(map(str, tables))}) WHERE {where}"

        def compute() -> Recount:
            with _database() as database:
                [(rejected,)] = database.execute(f"SELECT count(*) {clicks} AND {is_bad}").fetchall()
            return replace(recount_query(f"{clicks} AND NOT ({is_bad})", threshold, rules), rejected=rejected)

        recipe = [table.name for table in tables], threshold, rules, where, is_bad
        return self.value(f"{tables[0].stem}-recount-{_digest(*recipe)}", compute)

    def clicks(
        self,
        workload: Workload,
        count: float,
        rules: Rules | None = None,
        spelling: Spelling = LINES,
        *,
        shuffled: bool = False,
    ) -> Clicks:
        records, rules = self.scaled(count), rules or {}
        table, threshold = self.table(workload, records), threshold_for(records)
        warm = self.recount([table], threshold, rules, f"n < {WARM_UP_LINES}", spelling.is_bad)
        whole = self.recount([table], threshold, rules, is_bad=spelling.is_bad)
        batches = self.batches(table, spelling, shuffled=shuffled)
        return Clicks(batches, records, warm, whole, table, threshold, rules, spelling)

    def make(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.folder / "inputs" / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft, began_s = path.with_suffix(".draft"), time.monotonic()
            write(draft)
            draft.replace(path)
            if (seconds := time.monotonic() - began_s) > 1:
                click.echo(f"  made {name} in {seconds:.0f} s")
        return path


def _database() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect()
    database.execute("SET enable_progress_bar = false")
    return database


def _digest(*recipe: object) -> str:
    return sha256(repr(recipe).encode()).hexdigest()[:8]
