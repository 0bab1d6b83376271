"""`adflow forget`: delete what can be deleted of one user."""

import click

from adflow.cli.client import Client, connect, segment
from adflow.cli.listing import json_flag
from adflow.cli.render import print_json, show
from adflow.errors import UserError


@click.command()
@connect
@click.argument("user")
@click.option("--reason", metavar="TEXT", help="Why. It is kept in the audit, so name no person in it.")
@json_flag
def forget(client: Client, user: str, reason: str | None, as_json: bool) -> None:
    """Delete a user's profile, sessions, evidence and rejects, for good, and say what remains.

    No count of clicks or searches changes, and a ban stays in force.
    """
    answer = client.post(f"/api/users/{segment(user)}/forget", {"reason": reason})
    forgotten = answer["forgotten"]
    if as_json:
        print_json(answer)
    else:
        deleted = ", ".join(f"{what} {count:,}" for what, count in forgotten["deleted"].items())
        show(f"Deleted{'' if forgotten['done'] else ' so far'} of {forgotten['user']}: {deleted}.")
        show("What remains:", bold=True)
        for each in forgotten["remains"]:
            show(f"- {each['what']}: {each['until']}.")
    if not forgotten["done"]:
        raise UserError("still deleting. It goes on by itself; run the command again later to see it end")
