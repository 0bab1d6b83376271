"""A `World` whose clicks have further fields, and which is told rules."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from operator import itemgetter

from adflow.engine.state.table import split_key
from adflow.jobs.clicks.api.clicks import single_clicks
from adflow.jobs.clicks.rules.file import parse_rules
from adflow.jobs.clicks.rules.rulebook import apply_messages
from tests.chaos.comparisons import differences
from tests.jobs.clicks.judging.generate import FURTHER, as_toml
from tests.jobs.clicks.world import World, every_row
from tests.recount.rules import in_order, series_of
from tests.recount.tables import as_verdicts, in_rule_tables

OF_BILLS = ("price", "credited", "billed", "name", "campaign", "advertiser")
_FIVE_FIELDS = ("time", "province", "city", "user", "ad")


class RuledWorld(World):
    """A click is a row of the five fields and a dict of the further ones."""

    def __init__(self, folder, **settings):
        super().__init__(
            folder, click_fields=",".join(f"{name}={name}" for name in [*FURTHER, "x_pair"]), **settings
        )
        # Each set of rules that was applied, and every click that was fed.
        self.versions, self.fed = [{}], []
        self._held_back = None
        # The first copy of each click that has been fed since the last check, and its partition.
        self._unsettled = {}

    @property
    def rules(self):
        return self.versions[-1]

    def feed(self, rows, partition=0):
        rows = [self._out_of_the_race(row, partition) for row in rows]
        self.fed += rows
        for row in rows:
            self.rejected += not self.recount.click(*row)
            self._seen_ms.setdefault(self.recount.day_of(row[0]), self.driver.now_ms())
        records = (dict(zip(_FIVE_FIELDS, own, strict=True)) | further for *own, further in rows)
        self._send([json.dumps(record).encode() for record in records], partition)

    def apply(self, rules):
        """`rules` is what `as_toml` takes."""
        self.versions.append(rules)
        text, id_ = as_toml(rules), f"id{next(self._offsets)}"
        for message in apply_messages(parse_rules(text), id_, "a test", self.driver.now_ms()):
            self.driver.send(*message)
        if self._held_back is None:
            self.recount.apply(text)
        else:
            self._held_back.append(text)

    @contextmanager
    def passing(self, duration_ms):
        """The clock jumps, so that days close during the block, each under any version of that time."""
        self._held_back = []
        self.driver._now_ms += duration_ms
        yield
        self.driver.settle()
        named = {day: row.get("rules", 0) for day, row in self.rows("day_totals") if row["final"]}
        for text in self._held_back:
            for day in (day for day, version in named.items() if version == self.recount.version):
                self.recount.close(day)
            self.recount.apply(text)
        self._held_back = None
        self.wait(0)

    def verdicts(self):
        """The stored clicks of the open days, the earliest first. Of equal ones, a valid one is first."""
        return in_order(sorted(as_verdicts(self._listed()), key=lambda click: not click["valid"]))

    async def check(self):
        self.driver.settle()
        self._unsettled.clear()
        assert not differences(in_rule_tables(self._parted_rows, self._listed(), self.recount)), as_toml(
            self.rules
        )
        await super().check()
        self._check_leftovers()

    def _check_leftovers(self):
        """Nothing stays of a final day, or of a rule that has gone."""
        for name in ("click_blocks", "click_spans", "click_marks", "click_days", "watched", "user_ads"):
            assert not {day for (day, *_), _ in self._parted_rows(name)} & self.recount.final.keys()
        newest = max((row for _, row in self.rows("rule_versions")), key=itemgetter("version"), default=None)
        numbers = {str(rule["number"]) for rule in newest["rules"]} if newest else set()
        for name in ("rekeyed_rules", "rekeyed_spans", "rekeyed_blocks"):
            for (day, number, *_), _ in self._parted_rows(name):
                assert day not in self.recount.final and number in numbers

    def _listed(self):
        """The open days' clicks. They are read on a loop of their own, so that a caller need not wait."""
        if not (days := tuple(sorted(self.recount.open_days()))):
            return []
        listing = every_row("clicks", single_clicks, self.driver, day=days, limit=10_000)
        with ThreadPoolExecutor(1) as thread:
            listed = thread.submit(asyncio.run, listing).result()
        return [{name: value for name, value in click.items() if name not in OF_BILLS} for click in listed]

    def _out_of_the_race(self, row, partition):
        """The row, or the first copy of it if that may still be on its way through another partition.

        Of copies that differ, the first to arrive is the click, and the recount cannot tell who wins a race.
        """
        time_ms, _, _, user, ad, further = row
        if not (series := series_of({"id": further.get("id") or "-", "user": user, "ad": ad})):
            return row
        first, its_partition = self._unsettled.setdefault((series, time_ms), (row, partition))
        return row if partition == its_partition else first

    def _parted_rows(self, name):
        return [(tuple(split_key(key)), value) for key, value in self.rows(name)]
