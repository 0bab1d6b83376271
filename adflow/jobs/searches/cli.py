"""`adflow keywords`."""

import click

from adflow.cli.client import Client, connect
from adflow.cli.listing import Form, day_filter, form_options, keyword_rows, print_footer, print_listing


@click.command()
@connect
@day_filter
@form_options
def keywords(client: Client, form: Form, day: tuple[str, ...]) -> None:
    """Show each day's top search keywords by distinct users."""
    columns = ["day", "total", "position", "keyword", "users", "final"]
    answer = client.get("/api/keywords", day=day)
    print_listing(form, [answer], "days", columns, flatten=keyword_rows, empty="No searches.")
    print_footer(form, answer)


COMMANDS = (keywords,)
