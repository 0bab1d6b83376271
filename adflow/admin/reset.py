"""Clears what one app has stored, so that it starts again from its input."""

import asyncio
import shutil
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from adflow.admin.app import EXPIRED, App, Calendar, open_app
from adflow.engine.access.forget import Request, request_in
from adflow.engine.access.tokens import TOKENS
from adflow.engine.days.dates import name_days
from adflow.engine.state.store import RocksStore
from adflow.errors import UserError
from adflow.outputs.output import Output
from adflow.outputs.runner import OUTPUTS
from adflow.outputs.sink import Ownership
from adflow.registry import JOBS
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import connected, new_producer
from adflow.runtime.kafka.topics import ensure_topic, internal_topics, topic_name
from adflow.runtime.manifest import FORMAT_VERSION, Manifest, append_manifest, succeeds, trim_manifests
from adflow.runtime.state_directory import Checkpoint
from adflow.settings import Settings


@dataclass
class Plan:
    """What a reset will delete, by kind. Nothing is deleted until `carry_out` is called."""

    app: App
    to_delete: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    steps: list[Callable[[], Awaitable[None]]] = field(default_factory=list)

    def add(self, kind: str, names: list[str], step: Callable[[], Awaitable[None]]) -> None:
        self.steps.append(step)
        if names:
            self.to_delete[kind] = names

    async def carry_out(self) -> None:
        await self.app.require_stopped()
        for step in self.steps:
            await step()


@asynccontextmanager
async def plan_reset(settings: Settings, stores: Iterable[Path]) -> AsyncIterator[Plan]:
    """`stores` are shards' folders, of any app. Every server must answer before anything is deleted.

    Kafka comes last, as it tells what is the app's own: a reset that was cut short can be run again.
    """
    async with AsyncExitStack() as stack:
        app = await stack.enter_async_context(open_app(settings, older_format=True))
        await app.require_stopped()
        plan = Plan(app)
        calendar = await app.calendar()
        for kind in OUTPUTS:
            if kind.is_on(settings):
                await _plan_output(
                    plan, await stack.enter_async_context(kind.connect(app.settings)), calendar
                )
            else:
                plan.notes.append(f"{kind.name} is left alone, as {kind.variable()} is not set.")
        if app.epoch:
            ours = [path for path in stores if _is_of(app.epoch, _epoch_of(path, settings))]
            folders = sorted({str(path.parent) for path in ours})
            plan.add("Local state", folders, partial(_delete_folders, ours))
            plan.add(
                "Consumer group", [settings.app_id], partial(patches.delete_group, app.admin, settings.app_id)
            )
        if record := await app.last_record():
            await _plan_topics(plan, record, calendar)
        yield plan


async def _plan_topics(plan: Plan, record: Manifest, calendar: Calendar | None) -> None:
    """A first reset leaves what a restore needs: rejects, closed days, revoked tokens and forgotten users."""
    app, settings = plan.app, plan.app.settings
    usual, spare = (internal_topics(settings.with_spare_topics(each)) for each in (False, True))
    forgotten = topic_name(settings, "forgotten")
    topics = [topic for topic in [*usual | spare, forgotten] if await app.partitions(topic)]
    revoked, requests = await _revoked_and_forgotten(app) if calendar else ({}, [])
    rejects, manifests = topic_name(settings, "rejects"), topic_name(settings, "settings")
    _, ends = await app.bounds(rejects)
    async with aclosing(app.read_topic(rejects)) as records:
        has_rejects = await anext(records, None) is not None
    # A restore that has not finished still has the note of the reset before it.
    note = (record.get("restoring") and record.get("cleared")) or {
        "epoch": record["epoch"],
        "calendar": calendar and asdict(calendar),
        "revoked": revoked,
    }
    closed = Calendar(**note["calendar"] or {}).closed_since(Calendar())
    has_forgotten = requests or forgotten in topics
    if record.get("is_reset") or not (has_rejects or closed or note["revoked"] or has_forgotten):
        plan.add("Kafka topics", topics, partial(_delete_own_topics, app, topics))
        return
    topics = [topic for topic in topics if topic not in (rejects, manifests, forgotten)]
    # `restoring` keeps the workers of earlier releases away.
    left = {
        "format": FORMAT_VERSION,
        "epoch": uuid.uuid4().hex,
        "replaces": record["epoch"],
        "restoring": True,
    }
    left |= {"is_reset": True, "cleared": note | {"reject_ends": [ends[each] for each in sorted(ends)]}}

    async def delete_and_leave_note() -> None:
        await _leave_requests(app, requests)
        await app.delete_topics(topics)
        await trim_manifests(settings, app.admin, await append_manifest(settings, left))

    plan.add("Kafka topics", topics or [manifests], delete_and_leave_note)
    if closed:
        plan.notes += ["These days will no longer be final, so their bills may change:", *closed]
    plan.notes.append(
        f"{rejects} and a list of closed days and revoked tokens stay, for `adflow restore`. A worker that "
        "starts afresh drops them, and so does a second reset."
    )
    if has_forgotten:
        plan.notes.append(f"{forgotten} keeps the ids of the forgotten users, until a second reset.")


async def _revoked_and_forgotten(app: App) -> tuple[dict[str, Any], list[Request]]:
    """By key of the table `tokens`, who revoked each and when. And every request to forget a user."""
    revoked, requests = {}, []
    async for record in app.read_topic(topic_name(app.settings, "changelog")):
        if chr(record.key[0]) == TOKENS.code and (origin := orjson.loads(record.value)["revoked"]):
            revoked[record.key[1:].decode()] = origin
        elif request := request_in(record.key, record.value):
            requests.append(request)
    return revoked, requests


async def _leave_requests(app: App, requests: list[Request]) -> None:
    """They get a topic, since there may be too many for the one record of the note."""
    if not requests:
        return
    settings, topic = app.settings, topic_name(app.settings, "forgotten")
    _, config = internal_topics(settings)[topic_name(settings, "settings")]
    await ensure_topic(app.admin, settings, topic, 1, config)
    async with connected(settings, new_producer(settings)) as producer:
        await asyncio.gather(*[await producer.send(topic, orjson.dumps(each)) for each in requests])


async def _plan_output(plan: Plan, output: Output, calendar: Calendar | None) -> None:
    app = plan.app
    owners = await Ownership.read(output.offset_store, app.settings.app_id, app.epoch)
    # With no app in Kafka, the results under its name are what the operator means to delete.
    if app.epoch and not owners.is_inherited and (cause := owners.foreign(sharing=True)):
        plan.notes.append(f"{output.name} is left alone, as {cause}.")
        return
    if owners.other_apps:
        plan.notes.append(f"The results in {output.name} stay, as the app {owners.other_apps} writes there.")
        if owners.ours or owners.other_instances:
            plan.add(output.name, [], partial(output.clear, [], {}))
        return
    if not owners.offsets:
        return
    known = calendar or Calendar()
    keep = await output.only_copies({job: known.days(job) - known.days(job, EXPIRED) for job in JOBS})
    if keep and not calendar:
        plan.notes.append(f"{output.name} is left alone, as it is the only copy of its results.")
        return
    contents = await output.contents({job: known.days(job) for job in JOBS})
    plan.add(output.name, contents, partial(output.clear, contents, keep))
    for job, days in keep.items():
        what = name_days(sorted(days)) or "the answers to tasks"
        plan.notes.append(f"{output.name} keeps its tables, with what only it holds of the {job}: {what}.")


def _is_of(epoch: str, stored: str | None) -> bool:
    return stored is not None and (stored == epoch or succeeds(epoch, stored))


def _epoch_of(path: Path, settings: Settings) -> str | None:
    try:
        with closing(RocksStore(path, settings.cache_mb, read_only=True)) as store:
            checkpoint = Checkpoint.read(store)
    except Exception as error:  # rocksdict has no narrower class
        raise UserError(f"cannot read {path} ({error}); delete it by hand if it is this app's") from None
    return checkpoint.epoch if checkpoint else None


async def _delete_folders(paths: list[Path]) -> None:
    for path in paths:
        try:
            shutil.rmtree(path)
        except OSError as error:
            raise UserError(f"cannot delete {path} ({error.strerror}); delete it, and reset again") from None


async def _delete_own_topics(app: App, topics: list[str]) -> None:
    manifest = topic_name(app.settings, "settings")
    await app.delete_topics([topic for topic in topics if topic != manifest])
    await app.delete_topics([manifest])
