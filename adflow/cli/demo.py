"""`adflow demo`: the local stack with made-up traffic, and its results as they happen."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import click

from adflow.cli.client import Client
from adflow.cli.render import print_table, show
from adflow.cli.worker import count_workers, say, stack_options, until_stopped, watch
from adflow.errors import UnavailableError
from adflow.local.feeder import demo_settings, feeding
from adflow.local.stack import Ports, run_stack
from adflow.registry import declared
from adflow.settings import Settings, load_settings

_TOP_ADS_EVERY_S = 10


class _Ticker:
    """Prints each ban once, and each rule's clicks, the suspects and the top ads every few seconds."""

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
        totals += ", {duplicate:,} duplicate" if ledger["duplicate"] else ""
        totals += ", {in_flight:,} in flight" if ledger["in_flight"] else ""
        show(f"{self._clock()}  {totals.format(**ledger)}")
        self._show_rules()
        self._show_suspects()
        ranked = (
            {
                "area": row["area"],
                "top ads today": "  ".join(map("ad {ad} ({clicks:,})".format_map, row["ads"])),
            }
            for row in top
        )
        print_table(ranked, empty="No clicks today yet.")
        show()

    def _show_rules(self) -> None:
        rules = self._client.get("/api/rules")["rules"]
        for mode, title, figure in (("enforce", "Invalid", "invalid"), ("shadow", "In shadow", "marked")):
            if parts := [f"{row['rule']} {row[figure]:,}" for row in rules if row["mode"] == mode]:
                show(f"{title}: {', '.join(parts)}")

    def _show_suspects(self) -> None:
        if findings := sorted(
            {row["finding"] for row in self._client.get("/api/suspects/latest")["suspects"]}
        ):
            show(f"Suspects: {', '.join(findings)}. The evidence: adflow suspects")

    def _clock(self) -> str:
        return f"{datetime.now(self._zone):%H:%M:%S}"


def _prepare_jobs(settings: Settings, check_stack: Callable[[], None]) -> None:
    """Try until the workers can answer, which they cannot while partitions move between them."""
    while True:
        with suppress(UnavailableError):
            for prepare in declared("demo", "prepare").values():
                prepare(Client(settings))
            return
        check_stack()
        time.sleep(0.5)


@click.command()
@stack_options(".adflow/demo")
@click.option("--seed", type=int, default=0, show_default=True, help="Chooses the traffic.")
def demo(datadir: Path, workers: int | None, seed: int, **ports: int) -> None:
    """Run the local stack with live traffic for every job, the starting rules, and clicks that break them."""
    settings = demo_settings(load_settings(), datadir.absolute())
    count = count_workers(workers, settings)
    with until_stopped(), run_stack(settings, datadir, Ports(**ports), count, say) as stack:
        _prepare_jobs(stack.settings, stack.check)
        ticker = _Ticker(stack.settings)
        ticker.tick()
        with feeding(stack.settings, seed) as check_feeder:
            watch(stack.check, check_feeder, ticker.tick)
