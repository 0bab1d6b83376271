"""Input files and their recounts, made once and kept on disk."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import duckdb

from benchmarks.recount import Recount, recount_files
from benchmarks.workloads import FIELDS, FURTHER_FIELDS, draw_macro

# The first lines of a file, which an engine works through before the clock starts.
WARM_UP_LINES = 400

_T = TypeVar("_T")


@dataclass(frozen=True)
class Input:
    file: Path
    records: int
    # The right results after the warm-up, and after the whole file.
    warm: Any
    expected: Any


@dataclass(frozen=True)
class Clicks(Input):
    threshold: int
    # The names of the rules that the results are right under.
    rules: tuple[str, ...] = ()
    # What adflow must be told to read the file.
    settings: dict[str, str] = field(default_factory=dict)


def read_lines(*files: Path) -> Iterator[str]:
    for file in files:
        with file.open(encoding="utf-8") as lines:
            yield from (line[:-1] for line in lines)


def warm_up_lines(file: Path) -> list[str]:
    return list(islice(read_lines(file), WARM_UP_LINES))


@dataclass(frozen=True)
class Cache:
    """Names say what a file holds, not which code made it: delete the folder after changing a generator."""

    folder: Path
    scale: float = 1

    def scaled(self, count: int) -> int:
        return max(round(count * self.scale), 5 * WARM_UP_LINES)

    def file(self, name: str, lines: Callable[[], Iterable[str]], suffix: str = "txt") -> Path:
        def write(draft: Path) -> None:
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines())

        return self._make(f"{name}.{suffix}", write)

    def value(self, name: str, compute: Callable[[], _T]) -> _T:
        path = self._make(f"{name}.pickle", lambda draft: draft.write_bytes(pickle.dumps(compute())))
        return pickle.loads(path.read_bytes())

    def clicks(
        self,
        workload: Callable[[int], str],
        count: int,
        rules: tuple[str, ...] = (),
        *,
        further: bool = False,
        seed: int = 1,
    ) -> Clicks:
        """Lines of the five fields, and of the further ones too if `further`."""
        count = self.scaled(count)
        # Bots click in proportion to the size, and a smaller input must ban them too.
        threshold = min(100, max(2, count // 20_000))
        fields = FIELDS + FURTHER_FIELDS * further
        file = self.click_file(workload, count, fields, seed)
        start = self.file(f"{file.stem}-warm-up", lambda: warm_up_lines(file))
        warm, whole = (self.recount([each], threshold, rules, further=further) for each in (start, file))
        settings = {"click_fields": ",".join(fields)} if further else {}
        return Clicks(file, count, warm, whole, threshold, rules, settings)

    def click_file(
        self, workload: Callable[[int], str], count: int, fields: tuple[str, ...] = FIELDS, seed: int = 1
    ) -> Path:
        def write(draft: Path) -> None:
            with duckdb.connect() as database:
                database.execute(draw_macro(seed))
                database.sql(workload(count)).select(*fields).write_csv(str(draft), header=False)

        return self._make(f"{workload.__name__}-{count}-{len(fields)}-{seed}.txt", write)

    def recount(
        self, files: list[Path], threshold: int, rules: tuple[str, ...] = (), *, further: bool = False
    ) -> Recount:
        name = "+".join([*(file.stem for file in files), *rules])
        return self.value(name, lambda: recount_files(files, threshold, rules, further=further))

    def respelled(
        self, clicks: Clicks, respell: Callable[[str], str], suffix: str = "txt", **settings: str
    ) -> Clicks:
        """The same clicks in another format. A file that ends in `hex` holds each record's bytes so."""
        name = f"{clicks.file.stem}-{respell.__name__}"
        file = self.file(name, lambda: map(respell, read_lines(clicks.file)), suffix)
        return replace(clicks, file=file, settings=settings)

    def _make(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.folder / "inputs" / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".draft")
            write(draft)
            draft.replace(path)
        return path
