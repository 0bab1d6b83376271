"""`backup`, `restore` and `repartition`.

The last two write state to topics that the manifest does not name, and then make it the app's in one
transaction. The writer has the transactional id of shard 0, which also serves as a lock. A worker that joins
the group, or a second command, fences it. From then on it can neither commit nor, as it checks first, delete
a topic.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime
from itertools import chain, product
from pathlib import Path
from typing import Any

import orjson
from aiokafka import TopicPartition, errors

from adflow.admin.app import FINAL, App, Calendar, Offsets, open_app
from adflow.admin.moving.backup_file import Backup, Header, drafting, open_backup, write_backup
from adflow.admin.moving.capture import capture
from adflow.admin.moving.inputs import (
    RejectTest,
    capture_rejects,
    compare_inputs,
    counted_by,
    describe_inputs,
    follow_verdicts,
    keep_rejects,
    require_no_recount,
    restore_rejects,
    start_at,
)
from adflow.admin.moving.snapshot import Page, Say, Snapshot, enqueue, new_snapshot, respread
from adflow.engine.access.forget import REQUESTS, TO_FORGET_AGAIN, Request, has_arrived, user_column
from adflow.engine.access.tokens import TOKENS
from adflow.engine.batch import TopicRecords
from adflow.engine.days.closer import CALENDAR, CLOSED_THROUGH
from adflow.engine.state.shard import Changes, View
from adflow.engine.state.table import Table, join_key, shard_of, split_key
from adflow.engine.topology import Topology, build_topology
from adflow.errors import UnavailableError, UserError
from adflow.registry import declared
from adflow.runtime.commit import send_records
from adflow.runtime.fencing import Writer, fence_all, writing
from adflow.runtime.kafka.patches import Records, topic_facts
from adflow.runtime.kafka.topics import (
    REPLICAS,
    STATE_KINDS,
    BatchLimits,
    describe,
    ensure_internal_topics,
    ensure_topic,
    internal_topics,
    partitions_of,
    topic_name,
)
from adflow.runtime.manifest import (
    FORMAT_VERSION,
    Manifest,
    are_related,
    changed_settings,
    find_manifest,
    no_such_app,
    renamed,
    require_whole,
    successor,
    trim_manifests,
)
from adflow.settings import Settings

# Kafka aborts a transaction of this writer after 59 s.
_TRANSACTION_S = 5
_TIMEOUT_S = 45
_FENCED = (errors.ProducerFenced, errors.InvalidProducerEpoch, errors.InvalidTxnState)


class Publisher:
    def __init__(self, app: App, writer: Writer) -> None:
        self._app = app
        self._writer = writer
        self._limits = BatchLimits()
        self._manifests = TopicPartition(topic_name(app.settings, "settings"), 0)
        # The offsets that the open transaction has written.
        self._written: dict[TopicPartition, range] = {}

    async def delete_state(self, settings: Settings) -> None:
        """Delete the topics of state that these settings name, which must not be the manifest's."""
        found = await describe(self._app.admin, [topic_name(settings, kind) for kind in STATE_KINDS])
        async with asyncio.timeout(_TIMEOUT_S):
            await self._writer.keep_alive(self._manifests)
        await self._app.delete_topics([topic for topic, state in found.items() if state != "missing"])

    async def fill(self, settings: Settings, pages: Iterable[Page], tables: Mapping[str, Table]) -> int:
        """Make those topics anew, and give the sum of their ends. `tables` are by their codes."""
        await self.delete_state(settings)
        await ensure_internal_topics(self._app.admin, settings)
        for kind in STATE_KINDS:
            await self._await_partitions(topic_name(settings, kind), settings.partitions)
        ends: Offsets = {}
        commit_at = time.monotonic() + _TRANSACTION_S
        for page in pages:
            table = None if page.is_messages else tables[chr(page.keys[0][0])]
            partition = TopicPartition(topic_name(settings, table.log if table else "shuffle"), page.shard)
            span = await self._send(partition, zip(page.keys, page.values, strict=True), compress=True)
            if table and table.is_archived:
                _, keys, offsets = Changes(table, list(page.keys), list(page.values)).offsets(span.start)
                changelog = TopicPartition(topic_name(settings, "changelog"), page.shard)
                await self._send(changelog, zip(keys, offsets, strict=True), compress=True)
            if time.monotonic() > commit_at:
                ends |= await self._commit()
                commit_at = time.monotonic() + _TRANSACTION_S
        ends |= await self._commit()
        return sum(ends.values())

    async def switch(self, manifest: Manifest, outputs: Sequence[TopicRecords] = ()) -> None:
        """Commit the manifest, together with what the stages emitted on the way to its state."""
        for topic, shard, records in outputs:
            count = len(await self._writer.client.partitions_for(topic))
            await self._send(TopicPartition(topic, shard % count), records)
        span = await self._send(self._manifests, [(None, orjson.dumps(manifest))])
        await self._commit()
        await trim_manifests(self._app.settings, self._app.admin, span.start)

    async def _send(self, partition: TopicPartition, records: Records, compress: bool = False) -> range:
        async with asyncio.timeout(_TIMEOUT_S):
            if not self._written:
                await self._writer.begin()
            span = await send_records(
                self._writer, self._limits, self._app.admin, partition, records, compress
            )
        self._written[partition] = range(self._written.get(partition, span).start, span.stop)
        return span

    async def _commit(self) -> Offsets:
        """Gives the end of each partition that was written, which lies behind the transaction's marker."""
        written, self._written = self._written, {}
        if written:
            async with asyncio.timeout(_TIMEOUT_S):
                await self._writer.commit(written)
                await self._writer.confirm()
        return {partition: span.stop + 1 for partition, span in written.items()}

    async def _await_partitions(self, topic: str, count: int) -> None:
        """The producer may still know an earlier topic of this name."""
        producer = self._writer.client
        async with asyncio.timeout(_TIMEOUT_S):
            while len(await producer.partitions_for(topic)) != count:
                await producer.client.force_metadata_update()
                await asyncio.sleep(0.1)


@asynccontextmanager
async def publishing(app: App) -> AsyncIterator[Publisher]:
    """Refuses while workers run. Inside the block nothing else commits, so read the manifest again there."""
    await app.require_stopped()
    topology = build_topology(app.settings)
    try:
        async with AsyncExitStack() as stack:
            await fence_all(topology)
            async with asyncio.timeout(_TIMEOUT_S):
                writer = await stack.enter_async_context(writing(topology, 0))
            await app.require_stopped()
            yield Publisher(app, writer)
    except TimeoutError:
        raise UnavailableError("Kafka did not answer in time; run the command again") from None
    except (errors.KafkaError, errors.ProducerFenced) as error:
        if isinstance(error, _FENCED) or isinstance(error.__cause__, _FENCED):
            raise UnavailableError(
                "a worker or another command has started meanwhile; stop it, and run this one again"
            ) from None
        raise


async def back_up(settings: Settings, path: Path, say: Say) -> str:
    """Each of the three gives its report."""
    with drafting(path) as file:
        async with open_app(settings, older_format=True) as app:
            await _stored_manifest(app)
            with new_snapshot(app.settings.partitions) as snapshot:
                await capture(app, snapshot, say)
                await capture_rejects(app, snapshot)
                # The format is read last, since workers may have raised it meanwhile.
                manifest = await _stored_manifest(app) | {"start_from": _start_of(settings)}
                header = Header(
                    settings.app_id, snapshot.time_ms, manifest, await describe_inputs(app, snapshot)
                )
                say("Writing the file.")
                rows = write_backup(file, header, chain(snapshot.pages(), snapshot.rejects()))
    size = f"{rows:,} rows in {path.stat().st_size:,} bytes"
    return f"{path} holds the app {settings.app_id} as of {_when(settings, header.time_ms)}: {size}."


async def restore(
    settings: Settings, path: Path, say: Say, confirm: Callable[[list[str]], None], has_start: bool = False
) -> str:
    """`confirm` is told what will happen, and raises UserError to stop it.

    `has_start` says that a flag gave start_from. A variable counts too, unless the backup had that value.
    """
    with (
        open_backup(path) as backup,
        new_snapshot(backup.header.manifest["partitions"], backup.header.time_ms) as snapshot,
    ):
        header, topology = backup.header, build_topology(settings)
        _require_same_settings(settings, header.manifest)
        has_start |= _start_of(settings) not in (None, header.manifest.get("start_from"))
        async with open_app(settings, older_format=True) as app:
            say("Reading the file.")
            for page in backup.pages():
                snapshot.add(page)
            earlier = await _require_empty(app, backup, snapshot)
            await app.require_stopped()
            app.settings = settings
            verdicts = await compare_inputs(app, topology, header.inputs)
            if not has_start:
                await require_no_recount(app, topology, snapshot, verdicts)
            manifest = await _manifest_under_name(app, header)
            # A reset's note tells nothing of a backup that was taken of an unrelated app with this name.
            note = (earlier or {}).get("cleared") or {}
            is_related = not note or are_related(note["epoch"], manifest["epoch"])
            later = Calendar(**note["calendar"]) if is_related and note.get("calendar") else None
            confirm(_restore_plan(settings, header, verdicts, bool(note)) + _days_plan(snapshot, later))
            keeps = counted_by(snapshot) if is_related else lambda line: False
            _revoke_tokens(snapshot, note.get("revoked", {}))
            await _forget_again(app, topology, snapshot, verdicts)
            follow_verdicts(snapshot, verdicts)
            if has_start:
                await start_at(app, snapshot, verdicts, settings.start_from)
            await _load(app, backup, manifest, snapshot, keeps, say)
    return f"The app {settings.app_id} is restored, in {settings.partitions} partition(s). Start its workers."


async def repartition(settings: Settings, count: int, say: Say) -> str:
    """Kafka cannot rename a topic, so the state goes to the spare topics, and then to the usual ones."""
    async with open_app(settings, older_format=True) as app:
        await _stored_manifest(app)
        async with publishing(app) as publisher:
            manifest = await _stored_manifest(app)
            before = manifest["partitions"]
            if before != count or manifest.get("spare"):
                await _move(app, publisher, manifest, count, say)
            await publisher.delete_state(settings.with_spare_topics(True))
    done = f"has {count} partition(s)" + (" already" if before == count else f" in place of {before}")
    return f"The app {settings.app_id} {done}. Start its workers with ADFLOW_PARTITIONS={count}."


async def _move(app: App, publisher: Publisher, manifest: Manifest, count: int, say: Say) -> None:
    settings = app.settings.model_copy(update={"partitions": count})
    facts = await topic_facts(app.admin, [topic_name(settings, kind) for kind in STATE_KINDS])
    had = max(each.replicas for each in facts.values())
    if settings.replication or had >= REPLICAS:
        settings = settings.model_copy(update={"replication": max(had, settings.replication or 0)})
    with new_snapshot(manifest["partitions"]) as snapshot:
        await capture(app, snapshot, say)
        tables = _known_tables(settings, snapshot)
        with respread(snapshot, settings) as pages:
            outputs = snapshot.outputs
            for spare in (False,) if manifest.get("spare") else (True, False):
                say(f"Writing {count} partition(s) to the {'spare' if spare else 'usual'} topics.")
                await publisher.fill(settings.with_spare_topics(spare), pages(), tables)
                manifest = _next_manifest(manifest, settings, snapshot) | {"spare": spare}
                await publisher.switch(manifest, outputs)
                outputs = []


def _revoke_tokens(snapshot: Snapshot, revoked: dict[str, Any]) -> None:
    for key, origin in revoked.items():
        if token := snapshot.shards[0].rows(TOKENS).get(key):
            snapshot.put(TOKENS, 0, key, token | {"revoked": origin})


async def _forget_again(app: App, topology: Topology, snapshot: Snapshot, verdicts: dict[str, str]) -> None:
    """Have the workers forget whoever was forgotten since: at once, and again behind each input."""
    stages = [
        stage
        for stage, _ in map(split_key, verdicts)
        if (source := topology.stages[stage].source) and user_column(source.schema) is not None
    ]
    async for record in app.read_topic(topic_name(app.settings, "forgotten")):
        request: Request = orjson.loads(record.value)
        home = snapshot.shards[shard_of(request["user"], len(snapshot.shards))]
        if not has_arrived(View(home, app.settings, snapshot.time_ms), request):
            enqueue(snapshot, REQUESTS.record(home.index, [request]))
            for shard, stage in product(snapshot.shards, stages):
                snapshot.put(TO_FORGET_AGAIN, shard.index, join_key(stage, request["user"]), request)


async def _manifest_under_name(app: App, header: Header) -> Manifest:
    """The backup's manifest. Under another name it is another app's, which owns nothing of the first one."""
    if header.app_id == app.settings.app_id:
        return header.manifest
    topic = app.settings.enriched_topic
    ends = await app.ends(await partitions_of(app.admin, topic, may_be_hidden=True))
    borrowed = {topic: header.app_id} if any(ends.values()) else {}
    return header.manifest | {
        "epoch": renamed(header.manifest["epoch"], app.settings.app_id),
        "borrowed": borrowed,
    }


async def _load(
    app: App, backup: Backup, manifest: Manifest, snapshot: Snapshot, keeps: RejectTest, say: Say
) -> None:
    settings = app.settings.with_spare_topics(False)
    tables = _known_tables(settings, snapshot)
    with respread(snapshot, settings) as pages:
        topic = topic_name(settings, "settings")
        await ensure_topic(app.admin, settings, topic, *internal_topics(settings)[topic])
        async with publishing(app) as publisher:
            restored = _next_manifest(manifest, settings, snapshot)
            earlier = await _require_empty(app, backup, snapshot)
            # The note of a reset is kept for a second try.
            restored["cleared"] = earlier and earlier.get("cleared")
            unfinished = {
                "epoch": uuid.uuid4().hex,
                "replaces": earlier and earlier["epoch"],
                "restoring": True,
            }
            await publisher.switch(restored | unfinished)
            say(f"Writing {settings.partitions} partition(s) to Kafka.")
            ends = await publisher.fill(settings, pages(), tables)
            await keep_rejects(app, keeps)
            await restore_rejects(app, snapshot)
            finished = {"replaces": unfinished["epoch"], "backup": backup.digest, "ends": ends}
            await publisher.switch(restored | finished, snapshot.outputs)


def _next_manifest(manifest: Manifest, settings: Settings, snapshot: Snapshot) -> Manifest:
    """Rows of an earlier format say so themselves, and the workers migrate them."""
    kept = {
        name: value
        for name, value in manifest.items()
        if name not in ("spare", "backup", "ends", "start_from", "cleared")
    }
    return kept | {
        "format": FORMAT_VERSION,
        "epoch": successor(manifest["epoch"], int(time.time() * 1000)),
        "replaces": manifest["epoch"],
        "partitions": settings.partitions,
        "copied_ms": snapshot.time_ms,
    }


def _known_tables(settings: Settings, snapshot: Snapshot) -> dict[str, Table]:
    """By their codes. Raises UserError if the snapshot has a table that is unknown here."""
    migrated = [step.table for steps in declared("migrations", "STEPS").values() for step in steps]
    tables = [*migrated, *build_topology(settings).tables.values()]
    by_code = {table.code: table for table in tables}
    if unknown := [code for code in snapshot.codes() if code not in by_code]:
        raise UserError(
            f"the state has tables that this adflow does not know (codes {' '.join(unknown)}); "
            "use the version that the workers ran"
        )
    return by_code


async def _stored_manifest(app: App) -> Manifest:
    settings = app.settings
    manifest = await find_manifest(app.admin, settings)
    if manifest is None:
        raise no_such_app(settings)
    require_whole(settings, manifest)
    if manifest["epoch"] != app.epoch:
        raise UnavailableError("the app's state was replaced meanwhile; run the command again")
    return manifest


async def _require_empty(app: App, backup: Backup, snapshot: Snapshot) -> Manifest | None:
    """Gives what a reset or an earlier try has left. A try may have finished, if no worker has run since."""
    manifest = await app.last_record()
    if manifest is None or manifest.get("restoring"):
        return manifest
    if manifest.get("backup") == backup.digest:
        logs = [p for kind in STATE_KINDS for p in await app.partitions(topic_name(app.settings, kind))]
        if sum((await app.ends(logs)).values()) == manifest["ends"]:
            return manifest
    refusal = (
        f"the app {app.settings.app_id} on Kafka at {app.settings.kafka} is not empty; restore under another "
        "ADFLOW_APP_ID, or back this one up and run `adflow reset`."
    )
    raise UserError("\n".join([refusal, *_days_plan(snapshot, await app.calendar())]))


def _start_of(settings: Settings) -> str | None:
    return settings.start_from if "start_from" in settings.model_fields_set else None


def _require_same_settings(settings: Settings, manifest: Manifest) -> None:
    for variable, value, pinned in changed_settings(settings, manifest | {"partitions": settings.partitions}):
        raise UserError(f"{variable} is {value!r}, but the backup was stored with {pinned!r}; set it to that")


def _restore_plan(settings: Settings, header: Header, verdicts: dict[str, str], has_note: bool) -> list[str]:
    lines = [
        f"The backup holds the app {header.app_id} as of {_when(settings, header.time_ms)}, in "
        f"{header.manifest['partitions']} partition(s). It becomes the app {settings.app_id} on Kafka at "
        f"{settings.kafka}, in {settings.partitions}."
    ]
    wording = {
        "same": "the same topic, so the workers go on from the backup's positions",
        "copy": "a copy of the topic, so the workers go on from the backup's positions",
        "other": f"another topic, so the workers read it from ADFLOW_START_FROM ({settings.start_from})",
    }
    lines += [f"  {split_key(key)[1]}: {wording[verdict]}." for key, verdict in verdicts.items()]
    undone = "any ban" if has_note else "any ban, `adflow forget` and `adflow token revoke`"
    lines.append(f"Commands that came after the backup are undone, so repeat {undone}.")
    if header.app_id == settings.app_id:
        lines.append(
            "Where Redis or MySQL holds this app's results, the workers set them back to the backup, and "
            "keep MySQL's older days. Stop any workers of this app that still write there."
        )
    else:
        lines.append(f"The results of the app {header.app_id} in Redis, MySQL and Kafka stay untouched.")
    return lines


def _days_plan(snapshot: Snapshot, later: Calendar | None) -> list[str]:
    """The days that going back to the snapshot opens again. `later` is the app's last calendar, if known."""
    calendar = Calendar()
    for table in (CALENDAR, CLOSED_THROUGH):
        for page in snapshot.rows(table.code):
            calendar.add(page.keys, page.values)
    effect = "They are counted again, so a bill that was issued for them may change:"
    if later:
        closed = later.closed_since(calendar)
        return [f"These days have closed since the backup. {effect}", *closed] if closed else []
    lines = []
    for job in calendar.entries:
        if days := sorted(calendar.days(job) - calendar.days(job, FINAL)):
            lines.append(f"  {job}: {', '.join(days)}, and any later day")
    return [f"These days may have closed since the backup. {effect}", *lines] if lines else []


def _when(settings: Settings, time_ms: int) -> str:
    return datetime.fromtimestamp(time_ms / 1000, settings.zone).isoformat(" ", "seconds")
