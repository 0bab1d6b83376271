"""`adflow report searches`: the top keywords of files, with no server."""

import asyncio
from pathlib import Path
from typing import Any

import click

from adflow.cli.file_options import file_options, files_argument, json_option, layout_options, top_option
from adflow.cli.listing import keyword_rows
from adflow.cli.reading import Reading
from adflow.cli.render import print_json, print_table
from adflow.engine.driver import Driver
from adflow.engine.topology import Topology
from adflow.jobs.searches.agents import SEARCH, build, keywords
from adflow.settings import load_settings


@click.command()
@files_argument
@click.option("--cities", "search_cities", metavar="LIST", help="Count only these, such as 北京,天津.")
@top_option
@layout_options("search")
@file_options
@json_option
def searches(
    files: tuple[str, ...], as_json: bool, encoding: str, rejects: Path | None, **overrides: Any
) -> None:
    """Each day's top keywords, by distinct users."""
    settings = load_settings(partitions=1, **overrides)
    with (
        Reading(settings, encoding, rejects) as reading,
        Driver(Topology(settings, [build(settings)]), reading.now_ms) as driver,
    ):
        for chunk in reading.chunks(files, SEARCH):
            driver.feed("filter_cities", chunk)
            driver.step()
        driver.settle()
        answer = asyncio.run(keywords(driver))
    reading.print_answer({"days": answer["days"]}, print_json if as_json else _print_searches)


def _print_searches(answer: dict[str, Any]) -> None:
    columns = ("day", "total", "position", "keyword", "users")
    print_table(keyword_rows(answer["days"]), columns, empty="No search came from these cities.")


REPORT = searches
