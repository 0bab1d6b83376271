"""Samples an engine's CPU and memory from /proc."""

import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

_INTERVAL_S = 0.1
_FIND_CHILDREN_S = 2


class Sample(NamedTuple):
    at_s: float
    progress: object
    engine_cpu_s: float
    # Kafka, Redis and MySQL.
    server_cpu_s: float
    # All else on the machine, less the benchmark itself.
    foreign_cpu_s: float
    # The highest that each of the engine's processes has ever been, summed.
    peak_mib: float
    # The highest that any one of them has been.
    worker_peak_mib: float


class Watch:
    """Call `sample` for one reading. In a `with` block, a thread adds readings to `samples` until it ends."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._roots = [psutil.Process(pid) for pid in pids]
        self.progress: Callable[[], object] = lambda: None
        self._self = psutil.Process()
        self._servers = [child for child in self._self.children() if child not in self._roots]
        self._engine = list(self._roots)
        self._found_at_s = 0.0
        # The last readings, which outlive a process.
        self._cpu_s: dict[psutil.Process, float] = {}
        self._peak_mib: dict[psutil.Process, float] = {}
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        self.samples = [self.sample()]

    def __enter__(self) -> Self:
        self._sampling = self._pool.submit(self._keep_sampling)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._stop.set()
        self._pool.shutdown(wait=not failure)
        if not failure:
            self.check()

    def check(self) -> None:
        """Raise what stopped the sampling."""
        if self._sampling.done():
            self._sampling.result()

    def last_change(self) -> Sample:
        """The first sample that showed the progress as it now stands."""
        samples = self.samples[:]
        while len(samples) > 1 and samples[-2].progress == samples[-1].progress:
            samples.pop()
        return samples[-1]

    def _keep_sampling(self) -> None:
        while not self._stop.wait(_INTERVAL_S):
            self.samples.append(self.sample())
        self.samples.append(self.sample())

    def sample(self) -> Sample:
        progress, now_s = self.progress(), time.monotonic()
        if now_s - self._found_at_s > _FIND_CHILDREN_S:
            self._found_at_s = now_s
            with suppress(psutil.NoSuchProcess):
                found = (child for root in self._roots for child in root.children(recursive=True))
                self._engine += [child for child in found if child not in self._engine]
        for process in self._engine:
            with suppress(OSError):
                if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    self._peak_mib[process] = int(peak[1]) / 1024
        engine, servers, own = map(self._read_cpu_s, (self._engine, self._servers, [self._self]))
        machine = psutil.cpu_times()
        foreign = machine.user + machine.nice + machine.system - engine - servers - own
        peaks = self._peak_mib.values()
        return Sample(now_s, progress, engine, servers, foreign, sum(peaks), max(peaks, default=0))

    def _read_cpu_s(self, processes: list[psutil.Process]) -> float:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                self._cpu_s[process] = sum(process.cpu_times()[:2])
        return sum(self._cpu_s.get(process, 0) for process in processes)


def usage(first: Sample, last: Sample) -> dict[str, float]:
    """What was used between two samples."""
    seconds = last.at_s - first.at_s
    return {
        "seconds": seconds,
        "cpu_s": last.engine_cpu_s - first.engine_cpu_s,
        "server_cpu_s": last.server_cpu_s - first.server_cpu_s,
        "foreign_cores": max(0, last.foreign_cpu_s - first.foreign_cpu_s) / seconds,
        "peak_mib": last.peak_mib,
        "worker_peak_mib": last.worker_peak_mib,
    }
