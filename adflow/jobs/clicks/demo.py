"""What `adflow demo` sets up for clicks before its traffic starts."""

from adflow.cli.client import Client
from adflow.cli.render import show
from adflow.jobs.clicks.rules.disk import starting_rules


def prepare(client: Client) -> None:
    """Apply the starting rules, unless an earlier run has, or its user has applied their own."""
    if not client.get("/api/rules")["version"]:
        client.post("/api/rules", {"text": starting_rules(), "reason": "the demo's starting rules"})
        show("Applied the starting rules. To read them: adflow rules init")
