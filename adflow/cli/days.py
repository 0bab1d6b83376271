"""`adflow days close`: make days final ahead of their deadline."""

import click

from adflow.cli.client import Client, connect
from adflow.cli.listing import json_flag
from adflow.cli.render import print_json, show
from adflow.engine.queries.parameters import read_day
from adflow.errors import UserError
from adflow.registry import JOBS


@click.group()
def days() -> None:
    """Make days final ahead of their deadline."""


@days.command()
@connect
@click.option("--through", metavar="DAY", required=True, type=read_day, help="The last day to close.")
@click.option("--job", multiple=True, type=click.Choice(JOBS), help="Only this job.  [default: all that run]")
@click.option("--reason", metavar="TEXT", help="Why. It is kept in the audit.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@json_flag
def close(
    client: Client, through: str, job: tuple[str, ...], reason: str | None, yes: bool, as_json: bool
) -> None:
    """Make every day through DAY final, those with no records too.

    What is in Kafka now is still counted. Any later record for these days is rejected as late, their per-user
    detail is deleted, and no ban changes them. It cannot be undone.
    """
    if not yes:
        jobs = ", ".join(job) or "every job"
        click.confirm(f"Make every day through {through} final for {jobs}, for good?", abort=True, err=True)
    answer = client.post("/api/days/close", {"through": through, "job": job, "reason": reason})
    if as_json:
        print_json(answer)
    elif final := [each["job"] for each in answer["closed"]["jobs"] if each["final"]]:
        show(f"Every day through {through} is final for: {', '.join(final)}.")
    if closing := [each["job"] for each in answer["closed"]["jobs"] if not each["final"]]:
        raise UserError(
            f"still closing: {', '.join(closing)}. It goes on by itself once the input is read; "
            "`adflow status` names what holds a job up, and running this again is harmless"
        )
