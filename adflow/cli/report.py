"""`adflow report`: each job's rules over files, with no server."""

import asyncio
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from adflow.cli.file_options import FILE, FORMATS_HELP, file_options, files_argument, layout_options
from adflow.cli.reading import Reading
from adflow.cli.render import print_json, warn
from adflow.cli.report_tables import print_clicks, print_searches
from adflow.engine.driver import Driver
from adflow.engine.topology import Topology
from adflow.errors import UserError
from adflow.formats.files import read_areas, read_text
from adflow.jobs.clicks.report import report_clicks
from adflow.jobs.clicks.schema import CLICK
from adflow.jobs.enrichment.layouts import measurement_schema, resource_schema
from adflow.jobs.enrichment.report import enrich_report
from adflow.jobs.enrichment.resources.folder import list_files
from adflow.jobs.searches.agents import build as search_job
from adflow.jobs.searches.report import keywords
from adflow.jobs.searches.schema import SEARCH
from adflow.jobs.sessions.cli import print_sessions
from adflow.jobs.sessions.report import report_sessions
from adflow.jobs.sessions.schema import ACTION, PROFILE
from adflow.jobs.sessions.task import parse_task
from adflow.settings import load_settings

_Answer = dict[str, Any]

_json_option = click.option("--json", "as_json", is_flag=True, help="Print the whole answer as JSON.")
_top_option = click.option("--top", "top_n", type=int, help="Entries in each ranking. Default: 3.")


@click.group(epilog=FORMATS_HELP)
def report() -> None:
    """Run a job's rules over files, with no server.

    A flag overrides the setting of the same name.
    """


@report.command()
@files_argument
@click.option(
    "--threshold", "ban_threshold", type=int, help="The most clicks per user, ad and day. Default: 100."
)
@click.option("--areas", type=FILE, help="A two-column file of province and area.")
@click.option("--no-retract", is_flag=True, help="Keep an offender's earlier clicks, as the Spark jobs do.")
@_top_option
@layout_options("click")
@file_options
@_json_option
def clicks(
    files: tuple[str, ...],
    areas: str | None,
    no_retract: bool,
    as_json: bool,
    encoding: str,
    rejects: Path | None,
    **overrides: Any,
) -> None:
    """Bans, counts, top ads and the last hour of click files."""
    settings = load_settings(**overrides)
    with Reading(settings, encoding, rejects) as reading:
        chunks = reading.chunks(files, CLICK)
        area_of = {}
        if areas_file := areas or settings.areas:
            reading.protect(areas_file)
            # The setting names the workers' file, which they read as UTF-8.
            area_of = read_areas(areas_file, encoding=encoding if areas else "utf-8")
        answer = asyncio.run(
            report_clicks(chunks, settings, reading.now_ms, retract=not no_retract, areas=area_of)
        )
    if areas_file and answer["counts"] and not any(row["province"] in area_of for row in answer["counts"]):
        warn(f"{areas_file} names none of these clicks' provinces; check its columns and its encoding.")
    _finish(reading, answer, print_json if as_json else print_clicks)


@report.command()
@files_argument
@click.option("--cities", "search_cities", metavar="LIST", help="Count only these, such as 北京,天津.")
@_top_option
@layout_options("search")
@file_options
@_json_option
def searches(
    files: tuple[str, ...], as_json: bool, encoding: str, rejects: Path | None, **overrides: Any
) -> None:
    """Each day's top keywords, by distinct users."""
    settings = load_settings(partitions=1, **overrides)
    with (
        Reading(settings, encoding, rejects) as reading,
        Driver(Topology(settings, [search_job(settings)]), reading.now_ms) as driver,
    ):
        for chunk in reading.chunks(files, SEARCH):
            driver.feed("filter_cities", chunk)
            driver.step()
        driver.settle()
        answer = asyncio.run(keywords(driver))
    _finish(reading, answer, print_json if as_json else print_searches)


@report.command()
@files_argument
@click.option("--resources", "resource_dir", metavar="DIR", help="The folder of daily resource files.")
@click.option("--resource-encoding", metavar="NAME", help="Of the resource files. Default: --encoding.")
@layout_options("measurement")
@layout_options("resource", "resource-")
@file_options
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def enrich(files: tuple[str, ...], encoding: str, rejects: Path | None, **overrides: Any) -> None:
    """Join events with daily resource files, and print a line of JSON for each."""
    settings = load_settings(**overrides)
    if settings.resource_dir is None:
        raise UserError("name the folder of resource files with --resources or ADFLOW_RESOURCE_DIR")
    if not (resource_files := list_files(settings.resource_dir)):
        warn(f"{settings.resource_dir} holds no resource files, so no event has a match.")
    own_encoding = settings.resource_encoding if "resource_encoding" in settings.model_fields_set else None
    with Reading(settings, encoding, rejects) as reading:
        resources = reading.chunks(
            resource_files, resource_schema(settings), needed=False, encoding=own_encoding
        )
        events = reading.chunks(files, measurement_schema(settings))
        for lines in enrich_report(settings, resources, events, reading.now_ms):
            reading.check()
            reading.hide_progress()
            sys.stdout.buffer.writelines(line + b"\n" for line in lines)
            sys.stdout.buffer.flush()
    reading.check()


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


@report.command(cls=_ManyFiles)
@click.option("--actions", metavar="FILE...", type=FILE, multiple=True, required=True, help="Users' actions.")
@click.option("--users", metavar="FILE...", type=FILE, multiple=True, help="Users' profiles.")
@click.option("--task", "task_file", type=FILE, help="The filters, as JSON. Default: all sessions.")
@layout_options("action")
@layout_options("user", "user-")
@file_options
@_json_option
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
    _finish(reading, answer, print_json if as_json else print_sessions)


def _finish(reading: Reading, answer: _Answer, printer: Callable[[_Answer], None]) -> None:
    """A program gets its JSON even when the command fails; a person is spared the empty tables."""
    if printer is not print_json:
        reading.check()
    printer(answer | {"skipped": reading.skipped})
    reading.check()
