"""The Flink job: its build, its process, and the check of what it wrote.

It writes JSON under comma-joined keys, in which a day and a minute count from the epoch:

    ID-bans      user                   the day
    ID-counts    day,province,city,ad   [gross, valid]
    ID-minutes   ad,minute              valid
    ID-top       day,province           [[ad, valid], ...]
"""

import os
import secrets
import subprocess
from collections import Counter
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import orjson

from adflow.local.kafka import find_java
from adflow.supervisor import MissingProgramError, find_program
from benchmarks.harness.drain import wait_at_rest
from benchmarks.harness.engine import require_equal
from benchmarks.harness.kafka import PARTITIONS, Admin, Tail, create_topics
from benchmarks.harness.rig import Rig
from benchmarks.harness.watch import Sample, Watch
from benchmarks.inputs import Cache, Clicks
from benchmarks.recount import Recount, by_province, day_name
from tests.support.topics import Topics

_KINDS = ("bans", "counts", "minutes", "top")
_LEAST_MARKED = 0.9
_SOURCES = Path(__file__).parent / "jvm"
_OPENED = ("java.lang", "java.lang.invoke", "java.net", "java.nio", "java.util", "sun.nio.ch")
_JAVA_OPTIONS = (
    "-Xmx2g",
    "-XX:+UseParallelGC",
    "-Dfile.encoding=UTF-8",
    # The run's own folder: a killed engine leaves its files behind.
    "-Djava.io.tmpdir=.",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED),
)


def build_flink(cache: Cache) -> list[str]:
    """Build the job unless these sources are built already, and give the command that runs it."""
    into = cache.folder / "peers" / "flink"
    sources = b"".join(file.read_bytes() for file in sorted(_SOURCES.glob("*.*")))
    stamp = into / f"built-{sha256(sources).hexdigest()[:16]}"
    if not stamp.exists():
        if not (maven := find_program("mvn")):
            raise MissingProgramError("Flink needs Maven and a JDK: apt install maven default-jdk-headless")
        command = [maven, "-B", "-q", "-f", _SOURCES / "pom.xml", f"-Dinto={into}", "clean", "compile"]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, timeout=1200)
        stamp.touch()
    return [find_java(), *_JAVA_OPTIONS, "-cp", f"{into}/classes:{into}/dependency/*", "FlinkClicks"]


class Flink:
    def __init__(self, rig: Rig, command: list[str], clicks: Clicks) -> None:
        self._id = f"p{secrets.token_hex(5)}"
        self.input_topic = f"{self._id}-input"
        self._rig = rig
        self._command = command
        self._admin = Admin(rig.servers.kafka)
        self._outputs = [f"{self._id}-{kind}" for kind in _KINDS]
        self._process: subprocess.Popen[bytes] | None = None
        self._variables = {
            "KAFKA": rig.servers.kafka,
            "INPUT": self.input_topic,
            "ID": self._id,
            "FOLDER": rig.folder / "state",
            "THRESHOLD": clicks.threshold,
            "RULES": ",".join(clicks.rules),
        }
        # The last value of each key, by topic, as far as `_read_to`.
        self._values: dict[str, dict[bytes, bytes]] = {topic: {} for topic in self._outputs}
        self._read_to = {(topic, partition): 0 for topic in self._outputs for partition in range(PARTITIONS)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        topics = Topics(self._rig.servers.kafka)
        topics.delete([name for name in topics.names() if self._id in name])

    def launch(self) -> None:
        create_topics(self._rig.servers.kafka, self._outputs)
        (self._rig.folder / "state").mkdir(parents=True)
        env = os.environ | {f"PEER_{name}": str(value) for name, value in self._variables.items()}
        with (self._rig.folder / "flink.log").open("wb") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._rig.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # As adflow's workers have: Linux may share out the CPU by session.
                start_new_session=True,
            )

    def wait_ready(self) -> None:
        """Its topics exist already, and the warm-up shows when it runs."""

    def pids(self) -> list[int]:
        if self._process is None or self._process.poll() is not None:
            raise RuntimeError("Flink has ended")
        return [self._process.pid]

    def wait(self, expected: Recount, watch: Watch) -> Sample:
        return wait_at_rest(self._rig, self, watch, lambda: self._compare(expected))

    def progress(self) -> object:
        return self._admin.committed_ends(self._outputs)

    def _compare(self, expected: Recount) -> None:
        with closing(Tail(self._rig.servers.kafka, self._read_to)) as tail:
            for record in tail.to_end():
                topic = record.topic()
                self._values[topic][record.key()] = record.value()
                self._read_to[topic, record.partition()] = record.offset() + 1
        require_equal("keys of counts", len(self._values[f"{self._id}-counts"]), len(expected.counts))
        tables = (
            {key.decode(): orjson.loads(value) for key, value in self._values[topic].items()}
            for topic in self._outputs
        )
        _check(expected, *tables)


def _check(
    expected: Recount,
    bans: dict[str, int],
    counts: dict[str, Any],
    minutes: dict[str, int],
    top: dict[str, Any],
) -> None:
    """The job takes no click back, and which of a bot's clicks came before its ban is a matter of timing.

    So its valid clicks are only bounded by the recount's, and must agree among its own outputs.
    """
    require_equal("bans", {user: day_name(day) for user, day in bans.items()}, expected.bans)
    tallies = {_with_day(key): tally for key, tally in counts.items()}
    require_equal(
        "gross clicks",
        {key: gross for key, (gross, _) in tallies.items()},
        {key: gross for key, (gross, _) in expected.counts.items()},
    )
    by_ad: Counter[str] = Counter()
    for key, (gross, valid) in tallies.items():
        require_equal(f"valid clicks of {key}", valid, min(gross, max(valid, expected.counts[key][1])))
        by_ad[key[3]] += valid
    _check_minutes(expected, minutes, by_ad)
    _check_marks(expected, tallies)
    podiums = {_with_day(key): podium for key, podium in top.items()}
    for place, ads in by_province(tallies).items():
        podium = podiums.get(place, [])
        # Ties may fall either way.
        best = [clicks for _, clicks in (+ads).most_common(3)]
        require_equal(f"top clicks of {place}", [clicks for _, clicks in podium], best)
        require_equal(f"top ads of {place}", [ads[ad] for ad in dict(podium)], best)


def _check_minutes(expected: Recount, minutes: dict[str, int], valid_by_ad: Counter[str]) -> None:
    by_ad: Counter[str] = Counter()
    for key, clicks in minutes.items():
        by_ad[key.partition(",")[0]] += clicks
    require_equal("sum of the minutes", +by_ad, +valid_by_ad)
    if expected.marked:
        # Of two clicks, the job marks the second to arrive, which may lie in the minute before.
        return
    for (ad, minute), least in expected.minutes.items():
        require_equal(f"ad {ad} in minute {minute}", min(least, minutes.get(f"{ad},{minute}", 0)), least)


def _check_marks(expected: Recount, tallies: dict[Any, Any]) -> None:
    """A click that arrives between two others can make a repeat of one that the job has let through."""
    found, due = (
        sum(counts[key][0] - counts[key][1] for key in expected.marked)
        for counts in (tallies, expected.counts)
    )
    if found < _LEAST_MARKED * due:
        raise AssertionError(f"marked clicks: got {found}, and the recount has {due}")


def _with_day(key: str) -> Any:
    day, *rest = key.split(",")
    return day_name(int(day)), *rest
