"""Clears what one app has stored, so that it starts again from its input."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from aiokafka import errors

from adflow.admin.app import App, open_app
from adflow.admin.replica import Days, open_replica
from adflow.engine.state.store import RocksStore
from adflow.errors import UnavailableError, UserError
from adflow.outputs.output import Output
from adflow.outputs.ownership import Ownership
from adflow.outputs.registry import OUTPUTS
from adflow.runtime.epochs import succeeds
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.topics import describe, internal_topics, topic_name
from adflow.runtime.state_directory import Checkpoint
from adflow.settings import Settings

_DELETE_WAIT_S = 30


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
        await require_stopped(self.app)
        for step in self.steps:
            await step()


@asynccontextmanager
async def plan_reset(settings: Settings, stores: Iterable[Path]) -> AsyncIterator[Plan]:
    """`stores` are shards' folders, of any app. Every server must answer before anything is deleted.

    Kafka comes last, as it tells what is the app's own: a reset that was cut short can be run again.
    """
    async with AsyncExitStack() as stack:
        app = await stack.enter_async_context(open_app(settings, older_format=True))
        await require_stopped(app)
        plan = Plan(app)
        days = await _days(app)
        for kind in OUTPUTS:
            if kind.is_on(settings):
                await _plan_output(plan, await stack.enter_async_context(kind.connect(app.settings)), days)
            else:
                plan.notes.append(f"{kind.name} is left alone, as {kind.variable()} is not set.")
        if app.epoch:
            ours = [path for path in stores if _is_of(app.epoch, _epoch_of(path, settings))]
            folders = sorted({str(path.parent) for path in ours})
            plan.add("Local state", folders, partial(_delete_folders, ours))
            plan.add(
                "Consumer group", [settings.app_id], partial(patches.delete_group, app.admin, settings.app_id)
            )
            usual, spare = (internal_topics(settings.with_spare_topics(each)) for each in (False, True))
            topics = [topic for topic in usual | spare if await app.partitions(topic)]
            plan.add("Kafka topics", topics, partial(_delete_own_topics, app, topics))
        yield plan


async def _days(app: App) -> Days:
    """The app's days. They are unknown if a log is missing, or has the wrong number of partitions."""
    logs = [app.shards_of(kind) for kind in ("results", "changelog")]
    if not app.epoch or any([await app.partitions(log[0].topic) != log for log in logs]):
        return {}
    async with open_replica(app, ()) as replica:
        return replica.all_days()


async def _plan_output(plan: Plan, output: Output, days: Days) -> None:
    app = plan.app
    owners = await Ownership.read(output.offset_store, app.settings.app_id, app.epoch)
    # With no app in Kafka, the results under its name are what the operator means to delete.
    if app.epoch and not owners.is_inherited and (cause := owners.foreign(sharing=True)):
        plan.notes.append(f"{output.name} is left alone, as {cause}.")
        return
    if owners.other_apps:
        plan.notes.append(f"The results in {output.name} stay, as the app {owners.other_apps} writes there.")
    if owners.ours or owners.other_instances:
        contents = [] if owners.other_apps else await output.contents(days)
        plan.add(output.name, contents, partial(output.clear, contents))


async def require_stopped(app: App) -> None:
    if count := await app.count_workers():
        raise UserError(
            f"the app {app.settings.app_id} has running workers ({count}); stop them first. "
            "Kafka takes 10 s to notice one that was killed"
        )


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
    await delete_topics(app, [topic for topic in topics if topic != manifest])
    await delete_topics(app, [manifest])


async def delete_topics(app: App, topics: list[str]) -> None:
    if not topics:
        return
    for topic, code in (await app.admin.delete_topics(topics)).topic_error_codes:
        if (error := errors.for_code(code)) not in (errors.NoError, errors.UnknownTopicOrPartitionError):
            raise error(topic)
    # A worker that starts next must not find a topic that is about to vanish.
    for _ in range(_DELETE_WAIT_S * 10):
        if set((await describe(app.admin, topics)).values()) == {"missing"}:
            return
        await asyncio.sleep(0.1)
    raise UnavailableError(
        "Kafka has not finished deleting the topics; wait for that before starting a worker"
    )
