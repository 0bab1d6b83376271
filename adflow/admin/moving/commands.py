"""`backup`, `restore` and `repartition`."""

import time
import uuid
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from adflow.admin.app import App, open_app
from adflow.admin.moving.backup_file import Backup, Header, drafting, open_backup, write_backup
from adflow.admin.moving.capture import capture
from adflow.admin.moving.inputs import compare_inputs, describe_inputs, follow_verdicts
from adflow.admin.moving.publish import Publisher, publishing
from adflow.admin.moving.respread import respread
from adflow.admin.moving.snapshot import Say, Snapshot, new_snapshot
from adflow.admin.reset import require_stopped
from adflow.engine.state.table import split_key
from adflow.engine.topology import build_topology
from adflow.errors import UnavailableError, UserError
from adflow.registry import declared
from adflow.runtime.epochs import successor
from adflow.runtime.kafka.topics import STATE_KINDS, ensure_topic, internal_topics, topic_name
from adflow.runtime.manifest import (
    FORMAT_VERSION,
    Manifest,
    changed_settings,
    find_manifest,
    require_whole,
)
from adflow.settings import Settings


async def back_up(settings: Settings, path: Path, say: Say) -> str:
    """Each of the three gives its report."""
    with drafting(path) as file:
        async with open_app(settings, older_format=True) as app:
            await _stored_manifest(app)
            with new_snapshot(app.settings.partitions) as snapshot:
                say("Reading the state from Kafka.")
                await capture(app, snapshot)
                # The format is read last, since workers may have raised it meanwhile.
                manifest = await _stored_manifest(app)
                header = Header(
                    settings.app_id, snapshot.time_ms, manifest, await describe_inputs(app, snapshot)
                )
                say("Writing the file.")
                rows = write_backup(file, header, snapshot.pages())
    size = f"{rows:,} rows in {path.stat().st_size:,} bytes"
    return f"{path} holds the app {settings.app_id} as of {_when(settings, header.time_ms)}: {size}."


async def restore(settings: Settings, path: Path, say: Say, confirm: Callable[[list[str]], None]) -> str:
    """`confirm` is told what will happen, and raises UserError to stop it."""
    with open_backup(path) as backup:
        header = backup.header
        _require_same_settings(settings, header.manifest)
        async with open_app(settings, older_format=True) as app:
            await _require_empty(app, backup)
            await require_stopped(app)
            app.settings = settings
            verdicts = await compare_inputs(app, build_topology(settings), header.inputs)
            confirm(_restore_plan(settings, header, verdicts))
            with new_snapshot(header.manifest["partitions"], header.time_ms) as snapshot:
                say("Reading the file.")
                for page in backup.pages():
                    snapshot.add(page)
                follow_verdicts(snapshot, verdicts)
                await _load(app, backup, snapshot, say)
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
    with new_snapshot(manifest["partitions"]) as snapshot:
        say("Reading the state from Kafka.")
        await capture(app, snapshot)
        log_of = _logs(settings, snapshot)
        with respread(snapshot, settings) as pages:
            outputs = snapshot.outputs
            for spare in (False,) if manifest.get("spare") else (True, False):
                say(f"Writing {count} partition(s) to the {'spare' if spare else 'usual'} topics.")
                await publisher.fill(settings.with_spare_topics(spare), pages(), log_of)
                manifest = _next_manifest(manifest, settings, snapshot) | {"spare": spare}
                await publisher.switch(manifest, outputs)
                outputs = []


async def _load(app: App, backup: Backup, snapshot: Snapshot, say: Say) -> None:
    settings = app.settings.with_spare_topics(False)
    log_of = _logs(settings, snapshot)
    with respread(snapshot, settings) as pages:
        topic = topic_name(settings, "settings")
        await ensure_topic(app.admin, settings, topic, *internal_topics(settings)[topic])
        async with publishing(app) as publisher:
            restored = _next_manifest(backup.header.manifest, settings, snapshot)
            earlier = await _require_empty(app, backup)
            unfinished = {
                "epoch": uuid.uuid4().hex,
                "replaces": earlier and earlier["epoch"],
                "restoring": True,
            }
            await publisher.switch(restored | unfinished)
            say(f"Writing {settings.partitions} partition(s) to Kafka.")
            ends = await publisher.fill(settings, pages(), log_of)
            finished = {"replaces": unfinished["epoch"], "backup": backup.digest, "ends": ends}
            await publisher.switch(restored | finished, snapshot.outputs)


def _next_manifest(manifest: Manifest, settings: Settings, snapshot: Snapshot) -> Manifest:
    """Rows of an earlier format say so themselves, and the workers migrate them."""
    kept = {name: value for name, value in manifest.items() if name not in ("spare", "backup", "ends")}
    return kept | {
        "format": FORMAT_VERSION,
        "epoch": successor(manifest["epoch"], int(time.time() * 1000)),
        "replaces": manifest["epoch"],
        "partitions": settings.partitions,
        "copied_ms": snapshot.time_ms,
    }


def _logs(settings: Settings, snapshot: Snapshot) -> dict[str, str]:
    """By each table's code, its log. Raises UserError if the snapshot has a table that is unknown here."""
    migrated = [step.table for steps in declared("migrations", "STEPS").values() for step in steps]
    tables = [*migrated, *build_topology(settings).tables.values()]
    logs = {table.code: "results" if table.result else "changelog" for table in tables}
    if unknown := [code for code in snapshot.codes() if code not in logs]:
        raise UserError(
            f"the state has tables that this adflow does not know (codes {' '.join(unknown)}); "
            "use the version that the workers ran"
        )
    return logs


async def _stored_manifest(app: App) -> Manifest:
    settings = app.settings
    manifest = await find_manifest(app.admin, settings)
    if manifest is None:
        raise UserError(
            f"Kafka at {settings.kafka} holds no app named {settings.app_id}; "
            "give this command the workers' settings, such as ADFLOW_KAFKA and ADFLOW_APP_ID"
        )
    require_whole(settings, manifest)
    if manifest["epoch"] != app.epoch:
        raise UnavailableError("the app's state was replaced meanwhile; run the command again")
    return manifest


async def _require_empty(app: App, backup: Backup) -> Manifest | None:
    """Gives the manifest of an earlier try. That may have finished, if no worker has written since."""
    manifest = await find_manifest(app.admin, app.settings)
    if manifest is None or manifest.get("restoring"):
        return manifest
    if manifest.get("backup") == backup.digest:
        logs = [p for kind in STATE_KINDS for p in await app.partitions(topic_name(app.settings, kind))]
        if sum((await app.ends(logs)).values()) == manifest["ends"]:
            return manifest
    raise UserError(
        f"the app {app.settings.app_id} on Kafka at {app.settings.kafka} is not empty; restore under another "
        "ADFLOW_APP_ID, or first run `adflow reset`, with ADFLOW_MYSQL_URL empty to keep MySQL's older days"
    )


def _require_same_settings(settings: Settings, manifest: Manifest) -> None:
    for variable, value, pinned in changed_settings(settings, manifest | {"partitions": settings.partitions}):
        raise UserError(f"{variable} is {value!r}, but the backup was stored with {pinned!r}; set it to that")


def _restore_plan(settings: Settings, header: Header, verdicts: dict[str, str]) -> list[str]:
    lines = [
        f"The backup holds the app {header.app_id} as of {_when(settings, header.time_ms)}, in "
        f"{header.manifest['partitions']} partition(s). It becomes the app {settings.app_id} on Kafka at "
        f"{settings.kafka}, in {settings.partitions}."
    ]
    wording = {
        "same": "the same topic, so the workers go on from the backup's positions",
        "copy": "a copy of the topic, so the workers go on from the backup's positions",
        "other": f"another topic, so the workers read it from ADFLOW_START_FROM ({settings.start_from}); "
        "a record there that the backup has counted would count again",
    }
    lines += [f"  {split_key(key)[1]}: {wording[verdict]}." for key, verdict in verdicts.items()]
    lines.append(
        "Where Redis or MySQL holds that app's results, the workers set them back to the backup, and keep "
        "MySQL's older days. Stop any workers of that app that still write there."
    )
    return lines


def _when(settings: Settings, time_ms: int) -> str:
    return datetime.fromtimestamp(time_ms / 1000, settings.zone).isoformat(" ", "seconds")
