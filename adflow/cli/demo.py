"""`adflow demo`: the local stack with made-up traffic, and its results as they happen."""

import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import click

from adflow.cli.client import Client
from adflow.cli.foreground import count_workers, say, stack_options, until_stopped, watch
from adflow.cli.render import print_table, show
from adflow.errors import UnavailableError
from adflow.local.feeder import demo_settings, feeding
from adflow.local.stack import Ports, run_stack
from adflow.settings import Settings, load_settings

_TOP_ADS_EVERY_S = 10


class _Ticker:
    """Prints each ban once, and the top ads every few seconds."""

    def __init__(self, settings: Settings) -> None:
        self._client = Client(settings)
        self._zone = settings.zone
        self._banned: set[str] | None = None
        self._top_ads_at = time.monotonic() + 3

    def tick(self) -> None:
        with suppress(UnavailableError):  # The workers cannot answer while partitions move between them.
            self._show_bans()
            if time.monotonic() >= self._top_ads_at:
                self._show_top_ads()
                self._top_ads_at = time.monotonic() + _TOP_ADS_EVERY_S

    def _show_bans(self) -> None:
        banned = {row["user"] for page in self._client.pages("/api/blacklist") for row in page["blacklist"]}
        for user in sorted(banned - self._banned if self._banned is not None else ()):
            show(f"{self._clock()}  Banned user {user}. The evidence: adflow blacklist why {user}", bold=True)
        self._banned = banned

    def _show_top_ads(self) -> None:
        ledger = self._client.get("/api/ledger")["ledger"]
        top = self._client.get("/api/top-ads", day=datetime.now(self._zone).date())["top"]
        totals = "{read:,} clicks read: {valid:,} valid, {invalid:,} invalid, {rejected:,} rejected"
        totals += ", {in_flight:,} in flight" if ledger["in_flight"] else ""
        show(f"{self._clock()}  {totals.format(**ledger)}")
        ranked = (
            {
                "area": row["area"],
                "top ads today": "  ".join(map("ad {ad} ({clicks:,})".format_map, row["ads"])),
            }
            for row in top
        )
        print_table(ranked, empty="No clicks today yet.")
        show()

    def _clock(self) -> str:
        return f"{datetime.now(self._zone):%H:%M:%S}"


@click.command()
@stack_options(".adflow/demo")
@click.option("--seed", type=int, default=0, show_default=True, help="Chooses the traffic.")
def demo(datadir: Path, workers: int | None, seed: int, **ports: int) -> None:
    """Run the local stack with live traffic for every job, and a few bots."""
    settings = demo_settings(load_settings(), datadir.absolute())
    count = count_workers(workers, settings)
    with until_stopped(), run_stack(settings, datadir, Ports(**ports), count, say) as stack:
        ticker = _Ticker(stack.settings)
        ticker.tick()
        with feeding(stack.settings, seed) as check_feeder:
            watch(stack.check, check_feeder, ticker.tick)
