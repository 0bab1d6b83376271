"""`adflow days`: make days final, clear a wrong load, or allow earlier deadlines."""

from functools import partial
from uuid import uuid4

import click

from adflow.cli.client import Client, connect
from adflow.cli.listing import confirm, json_flag, print_summary, reason_option, run_asking, yes_flag
from adflow.cli.render import print_json, show, warn
from adflow.engine.queries.parameters import Answer, read_day
from adflow.errors import UnavailableError, UserError
from adflow.registry import JOBS, OWN_INPUTS
from adflow.settings import load_settings


@click.group()
def days() -> None:
    """Make days final, clear a wrong load, or allow earlier deadlines."""


@days.command()
@connect
@click.option("--through", metavar="DAY", required=True, type=read_day, help="The last day to close.")
@click.option("--job", multiple=True, type=click.Choice(JOBS), help="Only this job.  [default: all that run]")
@reason_option
@yes_flag
@json_flag
def close(
    client: Client, through: str, job: tuple[str, ...], reason: str | None, yes: bool, as_json: bool
) -> None:
    """Make every day through DAY final, those with no records too.

    It first shows what is unpriced, and what waits. What is in Kafka now is still counted. Any later record
    for these days is rejected as late, and no ban, rule or price changes them. It cannot be undone.
    """
    if "clicks" in job or not job:
        _show_preview(client.get("/api/days/close", through=through), as_json)
    if not yes:
        jobs = ", ".join(job) or "every job"
        click.confirm(f"Make every day through {through} final for {jobs}, for good?", abort=True, err=True)
    answer = client.post("/api/days/close", {"through": through, "job": job, "reason": reason})
    if as_json:
        print_json(answer)
    elif final := [each["job"] for each in answer["closed"]["jobs"] if each["final"]]:
        show(f"Every day through {through} is final for: {', '.join(final)}.")
    if unfinished := [each["job"] for each in answer["closed"]["jobs"] if not each["final"]]:
        raise UserError(
            f"still closing: {', '.join(unfinished)}. It goes on by itself once the input is read; "
            "`adflow status` names what holds a job up, and running this again is harmless"
        )


@days.command()
@connect
@click.argument("day", type=read_day)
@click.option(
    "--input",
    "input_",
    type=click.Choice(["clicks", *OWN_INPUTS]),
    default="clicks",
    show_default=True,
    help="Which records to remove. The others stay.",
)
@click.option("--reason", metavar="TEXT", required=True, help="Why. It is kept in the audit.")
@yes_flag
@json_flag
def clear(client: Client, day: str, input_: str, reason: str, yes: bool, as_json: bool) -> None:
    """Remove the clicks that Kafka holds so far for an open DAY, as if they had never been sent.

    Their marks and offences go with them, and operators' bans stay. The day can then be fed again.
    With --input it removes the day's impressions instead, or the conversions made on any day.
    """
    if not yes:
        _show_preview(client.get("/api/days/clear", day=day, input=input_), as_json)
        click.confirm(f"Remove the {input_} of {day}, for good?", abort=True, err=True)
    request = {"day": day, "input": input_, "reason": reason, "id": uuid4().hex}
    try:
        answer = client.post("/api/days/clear", request)
    except UnavailableError as error:
        raise UnavailableError(f"{str(error).rstrip('.')}. Run this again before you feed {day}.") from None
    while not answer["cleared"]["settled"]:
        warn(f"Removed so far: {answer['cleared']['removed']:,}. Ctrl-C only ends the wait.")
        answer = client.post("/api/days/clear", request)
    print_summary(answer, as_json)


def _show_preview(answer: Answer, as_json: bool) -> None:
    for line in answer["preview"]["summary"]:
        (warn if as_json else show)(line)


@days.command()
@click.option("--keep-days", metavar="N", type=float, help="The new ADFLOW_KEEP_DAYS.")
@click.option("--history-days", metavar="N", type=float, help="The new ADFLOW_HISTORY_DAYS.")
@yes_flag
def shorten(yes: bool, **options: float | None) -> None:
    """Let the workers start with a lower ADFLOW_KEEP_DAYS or ADFLOW_HISTORY_DAYS. Needs their settings."""
    # The Kafka client is slow to import, and the other commands here do without it.
    from adflow.admin import app

    values = {name: value for name, value in options.items() if value is not None}
    if not values:
        raise click.UsageError("give --keep-days or --history-days")
    run_asking(app.shorten(load_settings(**values), values, partial(confirm, "Allow it?", yes)))
    variables = " and ".join(f"ADFLOW_{name.upper()}={value}" for name, value in values.items())
    show(f"It takes hold once the workers run with {variables}.")
