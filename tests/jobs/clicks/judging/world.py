"""A `World` whose clicks have further fields, and which is told rules."""

import json
from contextlib import contextmanager

from adflow.engine.state.table import split_key
from adflow.jobs.clicks.rules.file import parse_rules
from adflow.jobs.clicks.rules.rulebook import apply_messages
from tests.chaos.comparisons import differences
from tests.jobs.clicks.judging.generate import FURTHER, as_toml
from tests.jobs.clicks.world import World
from tests.recount.rules import in_order, series_of
from tests.recount.tables import in_rule_tables, stored_verdicts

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
        return in_order(sorted(stored_verdicts(self._parted_rows), key=lambda click: not click["valid"]))

    async def check(self):
        self.driver.settle()
        self._unsettled.clear()
        assert not differences(in_rule_tables(self._parted_rows, self.recount)), as_toml(self.rules)
        await super().check()
        assert not self.rows("released_windows")
        for name in ("rule_windows", "click_ids"):
            assert not {day for (day, *_), _ in self._parted_rows(name)} & self.recount.final.keys()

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
