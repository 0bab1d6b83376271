"""`adflow report sessions`: a task over files, with no server."""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from uuid import uuid4

import click

from adflow.cli.file_options import (
    FILE,
    file_options,
    json_option,
    layout_options,
)
from adflow.cli.reading import Reading
from adflow.cli.render import print_json
from adflow.engine.batch import ROUND_ROWS
from adflow.engine.driver import Driver
from adflow.engine.topology import Topology
from adflow.formats.files import read_text
from adflow.formats.schema import Chunk
from adflow.jobs.sessions.agents import build as session_job
from adflow.jobs.sessions.answer import run_task
from adflow.jobs.sessions.cli import print_sessions
from adflow.jobs.sessions.tables import ACTION, PROFILE
from adflow.jobs.sessions.task import Task, parse_task
from adflow.settings import Settings, load_settings


async def report_sessions(
    settings: Settings,
    actions: Iterable[Chunk],
    users: Iterable[Chunk],
    task: Task,
    now_ms: int,
    on_progress: Callable[[float], None] = lambda done: None,
) -> dict[str, Any]:
    """`on_progress` hears how much of the task is done, once all is read."""

    async def tell(done: float) -> None:
        on_progress(done)

    settings = settings.model_copy(update={"partitions": 1})
    with Driver(Topology(settings, [session_job(settings)]), now_ms) as driver:
        waiting = 0
        for stage, chunks in (("route_profiles", users), ("route_actions", actions)):
            for chunk in chunks:
                driver.feed(stage, chunk)
                waiting += len(chunk.values)
                if waiting >= ROUND_ROWS:
                    driver.step()
                    waiting = 0
        driver.settle()
        return await run_task(driver, str(uuid4()), task, tell)


class _ManyFiles(click.Command):
    """Takes `--actions a b`, as a shell expands `--actions *`, for `--actions a --actions b`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelled_out: list[str] = []
        option = ""
        for argument in args:
            if argument.startswith("-") and argument != "-":
                option = argument.partition("=")[0]
            elif option in ("--actions", "--users") and spelled_out[-1] != option:
                spelled_out.append(option)
            spelled_out.append(argument)
        return super().parse_args(ctx, spelled_out)


@click.command(cls=_ManyFiles)
@click.option("--actions", metavar="FILE...", type=FILE, multiple=True, required=True, help="Users' actions.")
@click.option("--users", metavar="FILE...", type=FILE, multiple=True, help="Users' profiles.")
@click.option("--task", "task_file", type=FILE, help="The filters, as JSON. Default: all sessions.")
@layout_options("action")
@layout_options("user", "user-")
@file_options
@json_option
def sessions(
    actions: tuple[str, ...],
    users: tuple[str, ...],
    task_file: str | None,
    as_json: bool,
    encoding: str,
    rejects: Path | None,
    **overrides: Any,
) -> None:
    """Session lengths, a sample, and the top categories with their top sessions."""
    settings = load_settings(**overrides)
    with Reading(settings, encoding, rejects) as reading:
        action_chunks = reading.chunks(actions, ACTION)
        user_chunks = reading.chunks(users, PROFILE, needed=False)
        if task_file:
            reading.protect(task_file)
        task = parse_task(read_text(task_file, encoding=encoding) if task_file else "")
        answer = asyncio.run(
            report_sessions(
                settings,
                action_chunks,
                user_chunks,
                task,
                reading.now_ms,
                on_progress=lambda done: reading.show_progress(f"Running the task: {done:.0%}"),
            )
        )
    reading.print_answer(answer, print_json if as_json else print_sessions)


REPORT = sessions
