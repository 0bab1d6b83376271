"""What a worker runs for the click job beside its agents: it watches ADFLOW_ADS, and logs each ban.

Each worker that has the setting watches its own file. The file is applied when it has been saved since that
host last looked, and differs from what ADFLOW_ADS last held. So a shared file makes one version, a copy that
nobody has touched replaces no newer one, and a version that was applied by hand stays until the file changes.

After an upgrade, the clicks that release 2 wrote to the public topic are kept too. `migrations.py` notes
which days are there and when they were written. The owner of shard 0 then sends their records to the agent
that keeps clicks. Each has its offset, so one that comes again after a crash is dropped.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from base64 import b64encode
from collections.abc import AsyncIterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import orjson
from aiokafka import TopicPartition, errors

from adflow.admin.findings import Finding
from adflow.engine.days.closer import CLOSE_COMMANDS
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.frames import pack_to_fit
from adflow.engine.state.shard import Changes
from adflow.engine.state.table import split_key
from adflow.errors import UnavailableError, UserError
from adflow.formats.files import name_of
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.ads import parse_ads, read_ads, read_ads_text
from adflow.jobs.clicks.click import STANDARD, further_fields
from adflow.jobs.clicks.history import KEPT_ROWS, TO_TAKE_OVER, kept_topic
from adflow.jobs.clicks.migrations import EARLIER_CLICKS, TAKEN_OVER
from adflow.jobs.clicks.pricing import file_ads, last_watched
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.rules.rulebook import ADS, Filing
from adflow.jobs.clicks.tables import PUBLIC_TOPIC, USERS
from adflow.jobs.clicks.verdict import BANNED, CLEAR, FIRST_DAY
from adflow.lazy import pl
from adflow.runtime.context import Service, TaskContext
from adflow.runtime.kafka.clients import connected, new_admin
from adflow.runtime.kafka.reader import read_range, reading
from adflow.runtime.kafka.topics import partitions_of
from adflow.runtime.tasks import explain
from adflow.settings import Settings

log = logging.getLogger(__name__)

_POLL_S = 0.25
# A file that is still being written may be right as far as it goes, so it must have rested this long.
_REST_S = 1.0
# A worker without shard 0 waits this much longer, so that usually only one has to read a shared file.
_HOLD_BACK_S = 1.0
# A file may be unreadable for a while without being changed.
_RETRY_S = 60.0

# Writing a line for each of a long list's bans would hold up the worker.
_LOGGED_BANS = 1000

_PLAN_POLL_S, _PLAN_RETRY_S = 0.5, 10
# A record's time may be the broker's, whose clock can differ from the workers'.
_CLOCK_SLACK_MS = 10 * MINUTE_MS
# In base64, this still fits into a message.
_FRAME_BYTES = 650_000


class AdsWatcher:
    def __init__(self, settings: Settings, path: Path) -> None:
        self._path = path
        self._time_format = settings.time_format
        self._host = socket.gethostname()
        # The file's stamp, and since when it has had that.
        self._stamp, self._since = "", 0.0
        # The app's epoch and the stamp with which the file was last found in force.
        self._done = ("", "")
        self._problem: str | None = None
        self._retry_at = 0.0

    async def run(self, context: TaskContext) -> None:
        self._report(context, is_pending=True)
        try:
            await self._watch(context)
        finally:
            del context.notes["ads"]

    async def _watch(self, context: TaskContext) -> None:
        while True:
            # These are read first, so that the look begins after the days became due.
            closing = {shard: _closing_days(context, shard) for shard in context.shards}
            try:
                is_in_force = await self._look(context)
                self._report(context, is_pending=not (is_in_force or self._problem))
                for shard, days in closing.items():
                    if is_in_force and days:
                        await context.send(channels.ADS_LOOKED, shard, days)
            except UnavailableError as error:
                log.warning("Applying ADFLOW_ADS will be tried again: %s", error)
            await asyncio.sleep(_POLL_S)

    async def _look(self, context: TaskContext) -> bool:
        """Apply the file if it has changed. Gives whether all that it holds now has been taken."""
        stamp, now = await asyncio.to_thread(self._read_stamp), time.monotonic()
        if stamp != self._stamp:
            self._stamp, self._since, self._retry_at = stamp, now, 0.0
        if self._done == (context.epoch, stamp):
            self._problem = None
            return True
        if now < max(self._retry_at, self._since + _REST_S + _HOLD_BACK_S * (0 not in context.stores)):
            return False
        watched = last_watched(context.view(context.shards[0]))
        if {host: seen for host, seen, _ in watched["looks"]}.get(self._host) != stamp:
            self._report(context, is_pending=True)
            try:
                content, filing = await asyncio.to_thread(self._read, watched["content"])
            except UserError as error:
                self._fail(error)
                return False
            if await asyncio.to_thread(self._read_stamp) != stamp:
                return False
            await self._send(context, content, filing)
        self._done = (context.epoch, stamp)
        # A large file takes a while, in which it may have been saved again.
        return await self._look(context)

    def _read_stamp(self) -> str:
        """It changes whenever the file is saved, replaced or removed, even with its old time."""
        try:
            stats = [path.stat() for path in [self._path, *sorted(self._path.rglob("*"))]]
        except OSError as error:
            return str(error.strerror)
        facts = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats]
        return _digest(f"{facts} {self._time_format}")

    def _read(self, last_content: str | None) -> tuple[str, Filing]:
        """The digest of the file's content, and what to send. Raises UserError."""
        text = read_ads_text(self._path, time_format=self._time_format)
        if (content := _digest(f"{text} {self._time_format}")) == last_content:
            return content, Filing(ADS, "", None, {})
        ads = parse_ads(text, name_of(self._path), self._time_format)
        for warning in ads.warnings:
            log.warning("%s", warning)
        return content, file_ads(ads)

    async def _send(self, context: TaskContext, content: str, filing: Filing) -> None:
        """Returns once shard 0 has dealt with it."""
        id_, view = uuid4().hex, context.view(context.shards[0])
        look = {"file": name_of(self._path), "host": self._host, "stamp": self._stamp, "content": content}
        messages = filing.messages(id_, f"ADFLOW_ADS: {look['file']}", view.now_ms, None, look=look)
        for message in await asyncio.to_thread(list, messages):
            await context.send(*message)
        while all(taken != id_ for _, _, taken in last_watched(view)["looks"]):
            await asyncio.sleep(_POLL_S / 5)

    def _fail(self, error: UserError) -> None:
        problem = f"ADFLOW_ADS is wrong, so it changes no price and no day closes until it is mended: {error}"
        if problem != self._problem:
            log.warning("%s", problem)
        self._problem, self._retry_at = problem, time.monotonic() + _RETRY_S

    def _report(self, context: TaskContext, *, is_pending: bool) -> None:
        context.notes["ads"] = {"file": name_of(self._path), "problem": self._problem, "pending": is_pending}


def _closing_days(context: TaskContext, shard: int) -> list[str]:
    commands = context.view(shard).rows(CLOSE_COMMANDS).scan(channels.ADS_LOOKED.stage)
    return [split_key(key)[1] for key, command in commands if command["action"] in ("drain", "close")]


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]


async def log_bans(context: TaskContext) -> None:
    """A service that logs each ban once it is committed. It may name the user, as `forget` keeps a ban."""

    def on_commit(shard: int, tables: list[Changes]) -> None:
        round_ms, bans = context.checkpoints[shard].time_ms, []
        for changes in (each for each in tables if each.table is USERS):
            for key, value in zip(changes.keys, changes.values, strict=True):
                if value and (row := orjson.loads(value))["banned_from"] and row["changed_ms"] == round_ms:
                    bans.append((key[1:].decode(), row))
        for user, row in bans[:_LOGGED_BANS]:
            cause = "by an operator" if row["banned_from"] == row["manual_day"] else "for an offence"
            since = "all open days" if row["banned_from"] == FIRST_DAY else row["banned_from"]
            log.info("Banned %s, from %s: user %s", cause, since, user)
        if len(bans) > _LOGGED_BANS:
            log.info("%d more users are banned in the same batch", len(bans) - _LOGGED_BANS)

    context.commit_listeners.append(on_commit)
    try:
        await asyncio.Event().wait()
    finally:
        context.commit_listeners.remove(on_commit)


def services(settings: Settings) -> list[Service]:
    watchers = [AdsWatcher(settings, settings.ads).run] if settings.ads else []
    return [take_over, log_bans, *watchers]


SERVICES = services


async def check(settings: Settings) -> AsyncIterator[Finding]:
    """For `adflow check`."""
    if settings.ads:
        ads = read_ads(settings.ads, time_format=settings.time_format)
        yield Finding("ok", "ads file", f"{len(ads):,} ads in {name_of(settings.ads)}")


# Taking over the public topic of release 2.


async def take_over(context: TaskContext) -> None:
    while 0 in context.shards and (plan := context.view(0).rows(PUBLIC_TOPIC).get(TO_TAKE_OVER)):
        if plan["shards"]:
            await asyncio.sleep(_PLAN_POLL_S)
            continue
        try:
            await _send_clicks(context, plan)
            await context.send(TAKEN_OVER, 0, [True])
            return
        except (UserError, errors.KafkaError, TimeoutError) as error:
            log.warning(
                "Cannot yet take over the clicks in %s: %s", kept_topic(context.settings), explain(error)
            )
            await asyncio.sleep(_PLAN_RETRY_S)


async def _send_clicks(context: TaskContext, plan: Mapping[str, Any]) -> None:
    settings, topic = context.settings, kept_topic(context.settings)
    async with connected(settings, new_admin(settings)) as admin:
        partitions = await partitions_of(admin, topic)
    # Other records of a day are from an earlier app of this name, or from this release.
    times = {
        day.encode(): range(first_ms - _CLOCK_SLACK_MS, min(last_ms + _CLOCK_SLACK_MS, plan["before_ms"]))
        for day, (first_ms, last_ms) in plan["days"].items()
    }
    async with reading(settings) as reader:
        starts = await reader.offsets(partitions, min(span.start for span in times.values()))
        for partition, end in (await reader.offsets(partitions, "end")).items():
            start = max(starts[partition], plan["offsets"].get(str(partition.partition), 0))
            waiting: list[Any] = []
            async for _, records in read_range(reader, {partition: start}, {partition: end}, 2000):
                waiting += [record for record in records if record.timestamp in times.get(record.key, ())]
                if len(waiting) >= KEPT_ROWS:
                    await _send(context, partition, waiting[:KEPT_ROWS])
                    del waiting[:KEPT_ROWS]
            await _send(context, partition, waiting)


async def _send(context: TaskContext, partition: TopicPartition, records: Sequence[Any]) -> None:
    for packed in await asyncio.to_thread(packed_clicks, records):
        await context.send(EARLIER_CLICKS, 0, [(partition.partition, packed)])


def packed_clicks(records: Sequence[Any]) -> list[str]:
    """Frames with the columns of a kept block, and `day` and `offset`. They keep the records' order."""
    clicks = [click for click in map(_read_click, records) if click]
    if not clicks:
        return []
    texts = [*STANDARD[1:], *further_fields(set().union(*clicks)), "reason", "marked_by", "day"]
    schema = dict.fromkeys(("time", "standing", "offset"), pl.Int64) | dict.fromkeys(texts, pl.String)
    frame = pl.DataFrame({name: [click.get(name) for click in clicks] for name in schema}, schema)
    return [b64encode(packed).decode() for _, packed in pack_to_fit(frame, _FRAME_BYTES)]


def _read_click(record: Any) -> dict[str, Any] | None:
    """None for what adflow did not write: anyone can write to a topic."""
    try:
        click: dict[str, Any] = orjson.loads(record.value)
        time_ms, marks, _ = click.pop("time_ms"), click.pop("marked_by"), click.pop("valid")
        click |= {"day": record.key.decode(), "reason": click["reason"] or "", "marked_by": ",".join(marks)}
        is_text = all(value is None or isinstance(value, str) for value in click.values())
        if not (is_text and isinstance(time_ms, int) and all(click[name] for name in STANDARD[1:])):
            return None
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return click | {
        "time": time_ms,
        "standing": BANNED if BLACKLIST in marks else CLEAR,
        "offset": record.offset,
    }
