"""`adflow backup`, `restore`, `repartition` and `reset`: the commands that move or clear an app's state."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click

from adflow.admin.moving import commands
from adflow.admin.moving.commands import back_up
from adflow.admin.reset import Plan, plan_reset
from adflow.cli.listing import json_flag
from adflow.cli.render import print_json, show, warn
from adflow.cli.table import is_in_use
from adflow.errors import UserError
from adflow.runtime.state_directory import SHARD_FOLDERS
from adflow.settings import MAX_PARTITIONS, Settings, load_settings

_NAMED = 12


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Write one consistent copy of every job's state to FILE. The workers may run."""
    show(asyncio.run(back_up(load_settings(), file, warn)))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--start-from",
    metavar="TIME",
    help="Where to read a topic that is not the backup's: a time, earliest or latest.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def restore(file: Path, start_from: str | None, yes: bool) -> None:
    """Load the backup FILE into an empty app, in ADFLOW_PARTITIONS partitions."""

    def confirm(plan: list[str]) -> None:
        for line in plan:
            show(line)
        if not (yes or click.confirm("Restore it?", err=True)):
            raise UserError("nothing was changed")

    # With asyncio.run, Ctrl-C would not interrupt the question.
    with closing(asyncio.new_event_loop()) as loop:
        restoring = commands.restore(
            load_settings(start_from=start_from), file, warn, confirm, bool(start_from)
        )
        show(loop.run_until_complete(restoring))


@click.command()
@click.argument("count", metavar="N", type=click.IntRange(1, MAX_PARTITIONS))
def repartition(count: int) -> None:
    """Change the app's number of partitions to N. Stop the workers first."""
    show(asyncio.run(commands.repartition(load_settings(), count, warn)))


@click.command()
@click.option(
    "--datadir",
    "folders",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A worker's data folder, or one that holds several. May be repeated.  [default: <app id>-data]",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@json_flag
def reset(folders: tuple[Path, ...], yes: bool, as_json: bool) -> None:
    """Delete this app's own topics, offsets, state and results. Input topics stay."""
    settings = load_settings()
    stores = _find_stores(folders or [Path(f"{settings.app_id}-data")])
    # With asyncio.run, Ctrl-C would not interrupt the question.
    loop = asyncio.new_event_loop()
    plan = loop.run_until_complete(_reset(settings, stores, yes))
    loop.close()
    if as_json:
        print_json({"deleted": plan.to_delete, "notes": plan.notes})
    elif not plan.to_delete:
        show(f"Nothing of an app named {settings.app_id} was found.")
    else:
        show(f"The app {settings.app_id} is cleared. Its next worker reads from ADFLOW_START_FROM.")
        show("Delete any other data folder of its workers: they refuse to start on one.")


def _find_stores(folders: Sequence[Path]) -> list[Path]:
    patterns = (SHARD_FOLDERS, f"*/{SHARD_FOLDERS}")
    stores = sorted({path.resolve() for folder in folders for glob in patterns for path in folder.glob(glob)})
    return [path for path in stores if not is_in_use(path.parents[2])]


async def _reset(settings: Settings, stores: list[Path], yes: bool) -> Plan:
    async with plan_reset(settings, stores) as plan:
        if plan.to_delete:
            warn(f"This deletes for good, of the app {settings.app_id} on Kafka at {settings.kafka}:")
            for kind, names in plan.to_delete.items():
                more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
                warn(f"  {kind}: {', '.join(names[:_NAMED])}{more}")
            warn("Bans, rules, tokens and the audit go with them, unless you have run `adflow backup`.")
            warn(f"The input topics and {settings.enriched_topic} stay.")
        for note in plan.notes:
            warn(note)
        if plan.to_delete and not (yes or click.confirm("Delete them?", err=True)):
            raise UserError("nothing was deleted")
        await plan.carry_out()
        return plan
