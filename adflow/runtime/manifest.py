"""The manifest in the settings topic: the app's epoch, its format, and the settings that shape its state.

An epoch names one state of an app: its topics, and the offsets that data folders and outputs hold of them.
A new app's is 32 random hexadecimal digits. A restore or a repartition keeps the first half, and puts the
time in the second. So the epochs alone tell whether a folder or an output comes from an earlier state of this
app, and may be rebuilt unasked. A restore under another name makes another app, with another first half.

Workers that start together may each propose a manifest. The first record's epoch wins, and the newest record
with that epoch counts. Release 1 reads only the first record, so raising the format deletes the earlier ones.

A restore or a repartition appends a manifest with a new epoch, which names the one that it `replaces`.
While it says `restoring`, the topics are incomplete. If it says `spare`, the state is in the spare topics.

`retention` has the keep_days and history_days in force, and `shortened` the lower ones that an operator has
allowed. A reset may leave a last record, which says `is_reset` and is no app's manifest. Its `cleared` tells
a restore what the app had closed, and tells a new app which rejects are not its own.
"""

import uuid
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

import orjson
from aiokafka import TopicPartition, errors
from aiokafka.admin import RecordsToDelete

from adflow.engine.state.migrations import FORMAT
from adflow.errors import UnavailableError, UserError
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_admin, new_producer
from adflow.runtime.kafka.reader import read_range, reading
from adflow.runtime.kafka.topics import STATE_KINDS, partitions_of, topic_name
from adflow.settings import Settings

# The format of table rows, log records and shuffle records alike.
FORMAT_VERSION = FORMAT
_START_AGAIN = "start again with another ADFLOW_APP_ID or with `adflow reset`"
_REPLACED = "a restore or a repartition has just replaced the app's state"

_LINEAGE = 16
# This sorts after every hexadecimal digit.
_MARK = "x"

Manifest = dict[str, Any]


def successor(epoch: str, now_ms: int) -> str:
    earlier_ms = int(epoch[_LINEAGE + 1 :]) if epoch[_LINEAGE : _LINEAGE + 1] == _MARK else 0
    return f"{lineage(epoch)}{_MARK}{max(now_ms, earlier_ms + 1):015}"


def renamed(epoch: str, app_id: str) -> str:
    return sha256(f"{lineage(epoch)} {app_id}".encode()).hexdigest()[: 2 * _LINEAGE]


def lineage(epoch: str) -> str:
    """What the epochs of one app have in common, through every restore and repartition."""
    return epoch[:_LINEAGE]


def are_related(epoch: str, other: str) -> bool:
    return lineage(epoch) == lineage(other)


def succeeds(epoch: str, other: str) -> bool:
    """Whether `epoch` is a later state of the app that had `other`."""
    return epoch.startswith(lineage(other) + _MARK) and epoch > other


def _pinned(settings: Settings) -> dict[str, Any]:
    """A setting that is added here needs a default that does what earlier releases did."""
    return {
        "timezone": settings.timezone,
        "partitions": settings.partitions,
        "search_cities": ",".join(sorted(set(settings.search_cities))),
    }


async def read_manifest(settings: Settings) -> Manifest | None:
    """None if no worker has stored one. The topic must exist. Raises UserError if the format is newer."""
    newest = await last_record(settings)
    return None if newest is None or newest.get("is_reset") else newest


async def last_record(settings: Settings) -> Manifest | None:
    """As `read_manifest`, but it may be what a reset has left."""
    return _newest(settings, await _read_records(settings))


async def find_manifest(admin: Any, settings: Settings) -> Manifest | None:
    """As `read_manifest`, but the topic may be missing. `settings` then names the topics of that state."""
    has_topic = await partitions_of(admin, topic_name(settings, "settings"), may_be_hidden=True)
    stored = await read_manifest(settings) if has_topic else None
    settings.use_spare_topics(bool(stored and stored.get("spare")))
    return stored


def no_such_app(settings: Settings) -> UserError:
    return UserError(
        f"Kafka at {settings.kafka} holds no app named {settings.app_id}; "
        "give this command the workers' settings, such as ADFLOW_KAFKA and ADFLOW_APP_ID"
    )


def require_whole(settings: Settings, stored: Manifest | None) -> None:
    if stored and stored.get("restoring"):
        raise UserError(
            f"the app {settings.app_id} is only half restored; let `adflow restore` finish, or run it again"
        )


def changed_settings(settings: Settings, stored: Manifest) -> Iterator[tuple[str, Any, Any]]:
    """The variable, its value and the stored value, for each pinned setting that differs."""
    defaults = _pinned(Settings.model_construct())
    for name, value in _pinned(settings).items():
        if (pinned := stored.get(name, defaults[name])) != value:
            yield f"ADFLOW_{name.upper()}", value, pinned


async def check_pinned(settings: Settings, partition_counts: Mapping[str, int]) -> str:
    """Store the manifest of a new app, refuse settings that differ from it, and return the app's epoch."""
    while (stored := await last_record(settings)) is None or stored.get("is_reset"):
        manifest = {"format": FORMAT_VERSION, "epoch": uuid.uuid4().hex, **_pinned(settings)}
        manifest["retention"] = _retention(settings)
        if stored:
            count = partition_counts[topic_name(settings, "rejects")]
            await _drop_rejects(settings, stored["cleared"]["reject_ends"][:count])
            manifest["replaces"] = stored["epoch"]
        await append_manifest(settings, manifest)
    require_whole(settings, stored)
    _require_retention(settings, stored)
    for variable, value, pinned in changed_settings(settings, stored):
        other = f"run `adflow repartition {value}`" if variable == "ADFLOW_PARTITIONS" else _START_AGAIN
        raise UserError(
            f"{variable} is {value!r}, but the app {settings.app_id} was stored with {pinned!r}; "
            f"set {variable} back, or {other}"
        )
    if stored.get("spare", False) != settings.spare_topics:
        raise UnavailableError(_REPLACED)
    for topic in (topic_name(settings, kind) for kind in STATE_KINDS):
        if partition_counts[topic] != settings.partitions:
            raise UserError(
                f"the topic {topic} has {partition_counts[topic]} partitions, not {settings.partitions}; "
                + _START_AGAIN
            )
    return str(stored["epoch"])


async def _drop_rejects(settings: Settings, ends: list[int]) -> None:
    """A new app reads its input afresh, so replaying an earlier app's reject would count it twice."""
    partitions = [TopicPartition(topic_name(settings, "rejects"), number) for number in range(len(ends))]
    async with connected(settings, new_admin(settings)) as admin, reading(settings) as reader:
        # The topic is shorter if it was deleted by hand, and made again.
        now = await reader.offsets(partitions, "end")
        await admin.delete_records(
            {p: RecordsToDelete(min(end, ends[p.partition])) for p, end in now.items()}
        )


def _retention(settings: Settings) -> dict[str, float]:
    return {"keep_days": settings.keep_days, "history_days": settings.history_days}


def _require_retention(settings: Settings, stored: Manifest) -> None:
    for name, days in stored.get("retention", {}).items():
        value = getattr(settings, name)
        if value < min(days, stored.get("shortened", {}).get(name, days)):
            raise UserError(
                f"ADFLOW_{name.upper()} is {value:.12g}, but the app {settings.app_id} runs with "
                f"{days:.12g}, and a lower value ends days for good; set it back, or first run "
                f"`adflow days shorten --{name.replace('_', '-')} {repr(value).removesuffix('.0')}`"
            )


async def claim_retention(settings: Settings) -> None:
    """Store this worker's keep_days and history_days, or refuse them. Call it before it runs the calendar."""
    if stored := await read_manifest(settings):
        _require_retention(settings, stored)
        retention = _retention(settings)
        if stored.get("retention") != retention:
            # Leave to lower a value is used up once the value has fallen that far.
            unused = {
                name: days for name, days in stored.get("shortened", {}).items() if days < retention[name]
            }
            await append_manifest(settings, stored | {"retention": retention, "shortened": unused})


async def claim_format(settings: Settings, admin: Any, epoch: str) -> None:
    """Raise the manifest to this release's format, so that older workers refuse to start.

    Call it as a member of the group, which then holds no worker of another format, and before any row is
    migrated. Several workers may call it at once, and the next call finishes one that was cut short.
    """
    records = await _read_records(settings)
    if (stored := _newest(settings, records)) is None:
        raise UnavailableError(f"the topic {topic_name(settings, 'settings')} has been emptied")
    if stored["epoch"] != epoch:
        raise UnavailableError(_REPLACED)
    if next(iter(records.values()))["format"] == FORMAT_VERSION:
        return
    offset = await append_manifest(settings, stored | {"format": FORMAT_VERSION})
    await trim_manifests(settings, admin, offset)


async def trim_manifests(settings: Settings, admin: Any, offset: int) -> None:
    """Delete the manifests before this offset."""
    try:
        await admin.delete_records({_partition(settings): RecordsToDelete(offset)})
    except errors.TopicAuthorizationFailedError:
        topic = topic_name(settings, "settings")
        raise UserError(f"adflow must trim the topic {topic}; grant this user Delete on it") from None


def _partition(settings: Settings) -> TopicPartition:
    return TopicPartition(topic_name(settings, "settings"), 0)


def _newest(settings: Settings, records: Mapping[int, Manifest]) -> Manifest | None:
    if not records:
        return None
    newest = next(iter(records.values()))
    for manifest in records.values():
        if newest["epoch"] in (manifest["epoch"], manifest.get("replaces")):
            newest = manifest
    if newest["format"] > FORMAT_VERSION:
        raise UserError(
            f"the app {settings.app_id} was stored by a newer adflow, in format {newest['format']}, and this "
            f"one reads up to format {FORMAT_VERSION}; upgrade this one"
        )
    return newest


async def _read_records(settings: Settings) -> dict[int, Manifest]:
    """The manifests in the settings topic, by offset."""
    partition = _partition(settings)
    async with reading(settings) as reader:
        starts, ends = await reader.offsets([partition], "start"), await reader.offsets([partition], "end")
        runs = [run async for _, run in read_range(reader, starts, ends, stall_s=REQUEST_TIMEOUT_S)]
    try:
        records = {record.offset: orjson.loads(record.value) for run in runs for record in run}
        if all(isinstance(stored["format"], int) and stored["epoch"] for stored in records.values()):
            return records
    except (ValueError, TypeError, KeyError):
        pass
    raise UserError(f"the topic {partition.topic} is not adflow's; check ADFLOW_APP_ID")


async def append_manifest(settings: Settings, manifest: Manifest) -> int:
    async with connected(settings, new_producer(settings)) as producer:
        sent = await producer.send_and_wait(_partition(settings).topic, orjson.dumps(manifest), partition=0)
    return int(sent.offset)
