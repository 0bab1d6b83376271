"""What several of the click job's commands share: their flags, and printing a version of a file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click

from adflow.cli.client import Client
from adflow.cli.listing import Form, day_filter, filter_option, from_option, local_time, to_option
from adflow.cli.render import Row, print_json, warn
from adflow.engine.queries.parameters import Answer
from adflow.errors import UserError
from adflow.jobs.clicks.wording import by_whom

F = TypeVar("F", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options of a command as one decorator, in this order."""

    def add_options(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


days_or_range = together(day_filter, from_option, to_option)
month_or_range = together(
    click.option("--month", metavar="MONTH", help="Such as 2020-08."), from_option, to_option
)
ad_option = filter_option("--ad", "Only this ad.")

RULES_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True)

_OPTIONS = {
    "ad": filter_option("--ad", "Only this ad, by its id or its name."),
    "advertiser": filter_option("--advertiser", "Only this advertiser."),
    "campaign": filter_option("--campaign", "Only this campaign."),
    "publisher": filter_option("--publisher", "Only this publisher."),
    "area": filter_option("--area", "Only this area."),
    "province": filter_option("--province", "Only this province."),
    "user": filter_option("--user", "Only this user."),
    "ip": filter_option("--ip", "Only this IP address, or a range such as 192.0.2.0/24."),
    "agent": filter_option("--agent", "Only this user agent."),
    "id": filter_option("--id", "Only the clicks with this id."),
    "reason": filter_option("--reason", "Only the clicks that are invalid for this rule, or blacklist."),
    "rule": filter_option("--rule", "Only the clicks that this rule marks, in shadow too."),
    "invalid": click.option("--invalid", is_flag=True, help="Only the invalid clicks."),
    "valid": click.option("--valid", is_flag=True, help="Only the valid clicks."),
}


def filter_options(*, without: Sequence[str] = ()) -> Callable[[F], F]:
    """Give a command a flag for each part."""

    return together(*(option for name, option in _OPTIONS.items() if name not in without))


_NONE_YET = {
    "rules": "rules have been applied; `adflow rules init` prints a file to start from",
    "ads": "ads have been applied; `adflow ads apply FILE` or ADFLOW_ADS does that",
}
version_reason_option = click.option(
    "--reason", metavar="TEXT", required=True, help="Why. It is kept with the version."
)
from_version_option = click.option(
    "--from-version",
    type=click.IntRange(0),
    metavar="N",
    help="The version that FILE was made from. It is refused if another has come since.",
)
version_option = click.option(
    "--version", type=click.IntRange(1), metavar="N", help="Print this version's file."
)


def rules_and_lists(file: str) -> tuple[str, Mapping[str, str]]:
    """The texts to send. The file is checked here first, so that a refusal names it."""
    from adflow.jobs.clicks.rules.file import read_rules

    checked, lists = read_rules(file)
    return checked.text, lists


def post(client: Client, path: str, body: Row) -> Answer:
    """For a route whose answer has `warnings`, which go to standard error."""
    answer = client.post(path, body)
    for warning in answer["warnings"]:
        warn(warning)
    return answer


def describe_version(answer: Answer, book: str) -> str:
    if not answer["version"]:
        return f"No {_NONE_YET[book]}."
    time = local_time(answer["time_ms"], answer["timezone"])
    return f"Version {answer['version']} is in force, applied {time}{by_whom(answer)}: {answer['reason']}"


def print_file(answer: Answer, form: Form, book: str) -> None:
    if not answer["version"]:
        raise UserError(f"no {_NONE_YET[book]}")
    if form == "json":
        print_json(answer)
    else:
        click.echo(answer["text"].encode(), nl=False)
