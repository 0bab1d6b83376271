"""Input files and their recounts, made once and kept on disk."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.recount import Recount, recount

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

    def file(self, name: str, lines: Callable[[], Iterable[str]]) -> Path:
        def write(draft: Path) -> None:
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines())

        return self._make(f"{name}.txt", write)

    def value(self, name: str, compute: Callable[[], _T]) -> _T:
        path = self._make(f"{name}.pickle", lambda draft: draft.write_bytes(pickle.dumps(compute())))
        return pickle.loads(path.read_bytes())

    def clicks(self, workload: Callable[[int, int], Iterable[str]], count: int, seed: int = 1) -> Clicks:
        count = self.scaled(count)
        # Bots click in proportion to the size, and a smaller input must ban them too.
        threshold = min(100, max(2, count // 20_000))
        file = self.file(f"{workload.__name__}-{count}-{seed}", lambda: workload(count, seed))
        warm = recount(lambda: warm_up_lines(file), threshold)
        return Clicks(file, count, warm, self.recount(threshold, file), threshold)

    def recount(self, threshold: int, *files: Path) -> Recount:
        name = "+".join(file.stem for file in files)
        return self.value(name, lambda: recount(lambda: read_lines(*files), threshold))

    def respelled(self, clicks: Clicks, respell: Callable[[str], str]) -> Clicks:
        """The same clicks in another format."""
        name = f"{clicks.file.stem}-{respell.__name__}"
        return replace(clicks, file=self.file(name, lambda: map(respell, read_lines(clicks.file))))

    def _make(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.folder / "inputs" / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".draft")
            write(draft)
            draft.replace(path)
        return path
