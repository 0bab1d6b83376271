"""Which clicks the tables must hold, which they may hold, and by which bans and rules they judge them.

The replica is read at one moment, while clicks are on their way between stages. So the input positions are
noted earlier, everything in flight is waited for, and the positions are noted again afterwards.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import orjson
from aiokafka import TopicPartition

from adflow.admin.app import Offsets
from adflow.admin.replica import ChangelogReplica
from adflow.engine.access.forget import FORGOTTEN
from adflow.engine.intake import CLEARED_INPUT, INPUT_LOGS, REPLAYED
from adflow.engine.rejects import RecordId, rejects_topic
from adflow.engine.state.table import Table, join_key, split_key
from adflow.engine.topology import FIRST_OFFSETS, POSITIONS
from adflow.errors import UnavailableError
from adflow.jobs.clicks import tables
from adflow.jobs.clicks.places import PLACED_BY, Places, read_places
from adflow.jobs.clicks.rules.model import Rule, RuleFile
from adflow.jobs.clicks.verdict import ALLOWED, BANNED, CLEAR, is_valid
from adflow.runtime.positions import InputLog

SNAPSHOT_TABLES = (
    POSITIONS,
    FIRST_OFFSETS,
    INPUT_LOGS,
    REPLAYED,
    tables.USERS,
    tables.OFFENCES,
    tables.RULE_OFFENCES,
    FORGOTTEN,
    tables.RETRACTIONS,
    tables.EVIDENCE,
    tables.JUDGED_BY,
    tables.CLICK_DAYS,
    tables.REKEYED_RULES,
    tables.HELD_CHANGES,
    tables.CLEARS,
    CLEARED_INPUT,
    tables.HELD_CLICKS,
)

_STAGE = "route"
# A click takes this many messages: to `screen`, `judge` and `mark`, to `count` and `trend`, and to `rank`.
_HOPS = 5

RULES_TABLES = (
    tables.DAY_MAPPINGS,
    tables.DAY_TOTALS,
    tables.JUDGED_BY,
    tables.RULE_FILES,
    tables.RULE_VERSIONS,
)


class OffsetSnapshot:
    """Make it, await `drain`, read the replica's rows, and await `finish`."""

    def __init__(self, replica: ChangelogReplica) -> None:
        replica.watch()
        self._replica = replica
        self._topic = replica.app.settings.click_topic
        # Every click before these offsets is counted, and none from `maybe_counted` on.
        self.counted = self._by_partition(POSITIONS)
        self.maybe_counted = self.counted
        self.firsts = self._by_partition(FIRST_OFFSETS)
        read = (split_key(key) for key, _ in replica.rows(POSITIONS))
        self.earlier_topics = {topic for stage, topic in read if stage == _STAGE} - {self._topic}
        self.days = replica.kept_days("clicks")
        self.open_days = {day for day, step in replica.steps("clicks").items() if step in ("open", "drain")}
        self._final_days = {day for day, step in replica.steps("clicks").items() if step == "final"}
        self._bans = {user: row["banned_from"] for user, row in replica.rows(tables.USERS)}
        self._allowed = {user for user, row in replica.rows(tables.USERS) if row.get("allowed")}
        standings = ((key, row["standing"]) for key, row in replica.rows(tables.EVIDENCE))
        self._final_standings = {key: standing for key, standing in standings if standing != CLEAR}
        self._forgotten = {user: row["through"] for user, row in replica.rows(FORGOTTEN)}
        # These users have had a command, so they may have been allowed.
        self._commanded: set[str] = set()
        # These users' clicks may be counted either way.
        self.unsettled_users = {user for user, _ in replica.rows(tables.RETRACTIONS)}
        judged = [row for stage, row in replica.rows(tables.JUDGED_BY) if stage == "screen"]
        thresholds = {row["threshold"] if row["step"] is None else None for row in judged}
        # The threshold is None while the open days are being judged by a new one.
        self.threshold: int | None = thresholds.pop() if len(thresholds) == 1 else None
        # The days that `days clear` is at work on. Nothing of them is checked.
        self.clearing = {split_key(key)[0] for key, row in replica.rows(tables.CLEARS) if row["step"]}
        # By day and partition: the generation and the offset before which records are removed.
        self._cuts: dict[tuple[str, int], list[int]] = {}
        self.logs: defaultdict[TopicPartition, InputLog] = defaultdict(InputLog)
        # By partition: the offset and line index of the rejects, and of those being replayed just now.
        self.rejected: defaultdict[int, set[tuple[int, int | None]]] = defaultdict(set)
        self.replaying: defaultdict[int, set[tuple[int, int | None]]] = defaultdict(set)

    async def drain(self) -> None:
        app = self._replica.app
        # A worker that has stopped may not have read the marker of its own last transaction.
        slack = 0 if await app.count_workers() else 1
        for _ in range(_HOPS):
            ends = {p: end - slack for p, end in (await app.ends(app.shards_of("shuffle"))).items()}
            is_stuck = await self._replica.wait_for(partial(self._unread_messages, ends))
            if is_stuck or await self._replica.wait_for(partial(self._unfinished, self._work_in_hand())):
                raise UnavailableError("some clicks are half counted, and no worker is finishing them")
        await self._replica.catch_up()

    async def finish(self) -> None:
        replica = self._replica
        await replica.catch_up()
        self.maybe_counted = self._by_partition(POSITIONS)
        self.logs.update((p, InputLog(**entry)) for p, entry in self._by_partition(INPUT_LOGS).items())
        for key, cuts in replica.rows(CLEARED_INPUT, _STAGE, self._topic):
            self._cuts |= {(split_key(key)[2], int(partition)): cut for partition, cut in cuts.items()}
        self.clearing |= {split_key(key)[0] for key in replica.changed(tables.CLEARS)}
        self.days = (self.days & replica.kept_days("clicks")) - self.clearing
        self.open_days -= self.clearing
        for table in (tables.USERS, tables.RETRACTIONS, tables.OFFENCES, tables.RULE_OFFENCES):
            self.unsettled_users |= {split_key(key)[0] for key in replica.changed(table)}
        self._commanded = {user for user, row in replica.rows(tables.USERS) if row.get("commands")}
        if "screen" in replica.changed(tables.JUDGED_BY):
            self.threshold = None
        await self._find_rejects()

    def is_removed(self, day: str, partition: TopicPartition, offset: int) -> bool:
        generation, cut = self._cuts.get((day, partition.partition), (0, 0))
        return offset < cut and self.logs[partition].still_has(offset, generation)

    def standing(self, day: str, user: str, ad: str) -> tuple[bool | None, bool | None]:
        """Whether the tables count the click as a banned user's, and as an allowed one's. None is either."""
        is_known = user in self._bans
        if day in self._final_days:
            if not is_known or day > self._forgotten.get(user, ""):
                standing = self._final_standings.get(join_key(day, user, ad)) if is_known else CLEAR
                return standing == BANNED, standing == ALLOWED
        elif user not in self.unsettled_users and (not is_known or day in self.open_days):
            return not is_valid(day, self._bans.get(user)), user in self._allowed
        return None, None if user in self._commanded else False

    async def _find_rejects(self) -> None:
        """Whether a click came too late or too early cannot be told afterwards, so this is taken on trust."""
        async for record in self._replica.app.read_topic(rejects_topic(self._replica.app.settings)):
            try:
                reject = orjson.loads(record.value)
                if (reject["stage"], reject["topic"]) == (_STAGE, self._topic):
                    self.rejected[reject["partition"]] |= self._locate(
                        reject["partition"], RecordId.of(reject)
                    )
            except (ValueError, TypeError, KeyError):
                continue  # Anyone can write to a topic.
        for key, versions in self._replica.versions(REPLAYED):
            stage, topic, partition, record_id = split_key(key)
            if (stage, topic) == (_STAGE, self._topic):
                located = self._locate(int(partition), RecordId.parse(record_id))
                self.rejected[int(partition)] -= located
                if None in versions:
                    self.replaying[int(partition)] |= located

    def _locate(self, partition: int, record: RecordId) -> set[tuple[int, int | None]]:
        """The record's offset and line index, unless Kafka has replaced that part of the log."""
        log = self.logs[TopicPartition(self._topic, partition)]
        return (
            {(record.offset, record.line_index)} if log.still_has(record.offset, record.generation) else set()
        )

    async def _unread_messages(self, ends: Offsets) -> int:
        read = self._numbered(POSITIONS, join_key("shuffle", "shuffle"))
        return sum(max(0, end - read.get(partition.partition, 0)) for partition, end in ends.items())

    def _work_in_hand(self) -> dict[tuple[str, str, int], tuple[int, int]]:
        """What the agents have yet to judge or count: how far each is, and how far it must go."""
        replica, found = self._replica, {}
        for key, shard, row in replica.shard_rows(tables.CLICK_DAYS):
            found["clicks", key, shard] = (min(row["judged"].values(), default=row["clicks"]), row["clicks"])
        for key, shard, row in replica.shard_rows(tables.REKEYED_RULES):
            found["rekeyed", key, shard] = (row["judged"], row["clicks"])
        for table in (tables.HELD_CHANGES, tables.HELD_CLICKS):
            for key, shard, row in replica.shard_rows(table):
                found[table.name, f"{key} {hash(row)}", shard] = (0, 1)
        return found

    async def _unfinished(self, before: dict[tuple[str, str, int], tuple[int, int]]) -> int:
        now = self._work_in_hand()
        return sum(max(0, goal - now[key][0]) for key, (_, goal) in before.items() if key in now)

    def _by_partition(self, table: Table) -> dict[TopicPartition, Any]:
        numbered = self._numbered(table, join_key(_STAGE, self._topic))
        return {TopicPartition(self._topic, number): offset for number, offset in numbered.items()}

    def _numbered(self, table: Table, wanted: str) -> dict[int, Any]:
        rows = (row for key, row in self._replica.rows(table) if key == wanted)
        return {int(number): offset for row in rows for number, offset in row.items()}


class RulesSnapshot:
    """Make it together with an `OffsetSnapshot`, and call `finish` after that one's."""

    def __init__(self, replica: ChangelogReplica, open_days: set[str]) -> None:
        self._replica = replica
        self._versions = {row["version"]: row for _, row in replica.rows(tables.RULE_VERSIONS)}
        newest = max(self._versions, default=0)
        passes = [row for name, row in replica.rows(tables.JUDGED_BY) if name == "screen"]
        done = sum(row["version"] == newest and row["step"] is None for row in passes)
        self._is_applied = not newest or done == replica.app.settings.partitions
        self._open_days, self._newest = open_days, newest
        self._final = {
            day: row.get("rules", 0) for day, row in replica.rows(tables.DAY_TOTALS) if row["final"]
        }
        # How many records each day had been given, resends too.
        self.records: Counter[str] = Counter()
        for key, count in replica.rows(tables.DAY_MAPPINGS):
            self.records[split_key(key)[0]] += count
        # For each day, the field mappings that its clicks were read by.
        self.mappings: defaultdict[str, set[str]] = defaultdict(set)
        # For each day, the keys of the files that gave its clicks their places, with "" for no file.
        self._placed_by: defaultdict[str, set[str]] = defaultdict(set)
        self._places = read_places(replica.app.settings)
        self._file = lru_cache(maxsize=1)(self._read_file)

    def finish(self) -> None:
        replica = self._replica
        self._is_applied &= not replica.changed(tables.RULE_VERSIONS)
        for day, read_by in (split_key(key) for key, _ in replica.rows(tables.DAY_MAPPINGS)):
            mapping, _, file = read_by.partition(PLACED_BY)
            self.mappings[day].add(mapping)
            self._placed_by[day].add(file)

    def places_of(self, day: str) -> Places | None:
        """This command's ADFLOW_GEOIP, if the workers placed all of the day's clicks by that very file."""
        is_same = self._places and self._placed_by[day] == {self._places.key} and self.is_read_alike(day)
        return self._places if is_same else None

    def knows_places(self, day: str) -> bool:
        return self._placed_by[day] <= {""} or self.places_of(day) is not None

    def is_read_alike(self, day: str) -> bool:
        """Whether the workers read all of the day's clicks by the mapping that this command has."""
        return self.mappings.get(day) == {tables.mapping_key(self._replica.app.settings)}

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
        fields = {test.field for rule in file.rules for test in (*rule.where, *rule.unless)}
        fields.update(field for rule in file.rules for field in (*rule.by, rule.distinct or ""))
        return list(file.rules) if self.knows_places(day) or not fields & {"province", "city"} else None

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
        if unplaced := sorted(day for day in days if not self.knows_places(day)):
            yield (
                f"Not all clicks of {', '.join(unplaced)} were placed by this command's ADFLOW_GEOIP, "
                "so their places, the top ads and any rule on places were not checked."
            )

    def _read_file(self, version: int) -> RuleFile | None:
        id_ = self._versions[version]["id"]
        parts = sorted(row for row in self._replica.rows(tables.RULE_FILES) if split_key(row[0])[0] == id_)
        return RuleFile.unpack("".join(text for _, text in parts)) if parts else None
