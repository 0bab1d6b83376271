"""By which rules the tables judge each day, and which days `verify` can therefore count again."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

from adflow.admin.replica import ChangelogReplica
from adflow.engine.state.table import split_key
from adflow.jobs.clicks.rules.model import Rule, RuleFile
from adflow.jobs.clicks.tables import (
    DAY_MAPPINGS,
    DAY_TOTALS,
    JUDGED_BY,
    RULE_FILES,
    RULE_VERSIONS,
    mapping_key,
)

RULES_TABLES = (DAY_MAPPINGS, DAY_TOTALS, JUDGED_BY, RULE_FILES, RULE_VERSIONS)


class RulesSnapshot:
    """Make it together with an `OffsetSnapshot`, and call `finish` after that one's."""

    def __init__(self, replica: ChangelogReplica, open_days: set[str]) -> None:
        self._replica = replica
        self._versions = {row["version"]: row for _, row in replica.rows(RULE_VERSIONS)}
        newest = max(self._versions, default=0)
        passes = [row for name, row in replica.rows(JUDGED_BY) if name == "screen"]
        done = sum(row["version"] == newest and row["step"] is None for row in passes)
        self._is_applied = not newest or done == replica.app.settings.partitions
        self._open_days, self._newest = open_days, newest
        self._final = {day: row.get("rules", 0) for day, row in replica.rows(DAY_TOTALS) if row["final"]}
        # How many records each day had been given, resends too.
        self.records: Counter[str] = Counter()
        for key, count in replica.rows(DAY_MAPPINGS):
            self.records[split_key(key)[0]] += count
        # For each day, the field mappings that its clicks were read by.
        self.mappings: defaultdict[str, set[str]] = defaultdict(set)
        self._file = lru_cache(maxsize=1)(self._read_file)

    def finish(self) -> None:
        replica = self._replica
        self._is_applied &= not replica.changed(RULE_VERSIONS)
        for day, mapping in (split_key(key) for key, _ in replica.rows(DAY_MAPPINGS)):
            self.mappings[day].add(mapping)

    def is_read_alike(self, day: str) -> bool:
        """Whether the workers read all of the day's clicks by the mapping that this command has."""
        return self.mappings.get(day) == {mapping_key(self._replica.app.settings)}

    def version_of(self, day: str) -> int | None:
        """None if the day's clicks may be counted by several versions, or by one that is not known yet."""
        if day in self._final:
            return int(self._final[day])
        is_steady = self._is_applied and (day in self._open_days or not self._newest)
        return self._newest if is_steady else None

    def rules_of(self, day: str) -> list[Rule] | None:
        """In the file's order, or None if they are unknown."""
        version = self.version_of(day)
        if version is None or not (version and self._versions[version]["rules"]):
            return None if version is None else []
        if not (self.is_read_alike(day) and (file := self._file(version))):
            return None
        return list(file.rules)

    def notes(self, days: set[str]) -> Iterator[str]:
        """Says what could not be checked on these days."""
        if changing := sorted(day for day in days if self.version_of(day) is None):
            yield (
                f"The rules were changing, or the day was closing, on {', '.join(changing)}, "
                "so the verdicts there were not checked; run this again later."
            )
        if other := sorted(day for day in days if not self.is_read_alike(day) and day in self.mappings):
            mappings = set[str]().union(*(self.mappings[day] for day in other))
            yield (
                f"Some clicks of {', '.join(other)} were not read by this command's ADFLOW_CLICK_FIELDS "
                f"and release (the workers had {'; '.join(sorted(mappings))}), "
                "so their resends, costs, publishers and rules' verdicts were not checked."
            )

    def _read_file(self, version: int) -> RuleFile | None:
        id_ = self._versions[version]["id"]
        parts = sorted(row for row in self._replica.rows(RULE_FILES) if split_key(row[0])[0] == id_)
        return RuleFile.unpack("".join(text for _, text in parts)) if parts else None
