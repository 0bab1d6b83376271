"""`what-if --rules`: the job's own agents judge the open days' clicks again, on a scratch driver."""

import asyncio
from base64 import b64decode
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from adflow.engine.channel import Message, RepartitionRecord
from adflow.engine.driver import Driver
from adflow.engine.frames import unpack
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Days
from adflow.engine.topology import Topology
from adflow.errors import UnavailableError
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.queries.days import days, tally
from adflow.jobs.clicks.queries.rule_activity import is_closed_part
from adflow.jobs.clicks.queries.rule_changes import standings_part, stored_clicks_part
from adflow.jobs.clicks.queries.rules import figures, judging_part, modes_of, rule_sums_part, versions_part
from adflow.jobs.clicks.rules.applying import Lists, Text, read_request
from adflow.jobs.clicks.rules.model import RuleFile
from adflow.jobs.clicks.rules.rulebook import apply_messages
from adflow.jobs.clicks.tables import USERS
from adflow.jobs.clicks.wording import detail_gone

T = TypeVar("T")

# Every figure comes from the agents before these, so these need do nothing.
_IDLE_STAGES = ("count", "trend", "rank")
# With one thread, a trial that was given up has ended before the next one starts.
_THREAD = ThreadPoolExecutor(1, "adflow-trials")


class _Scratch(Driver):
    """One shard, which moves to a temporary folder as it grows."""

    def __init__(self, cluster: Cluster) -> None:
        job = cluster.topology.jobs["clicks"]
        stages = [replace(s, function=lambda _: None) if s.name in _IDLE_STAGES else s for s in job.stages]
        settings = cluster.settings.model_copy(update={"partitions": 1})
        super().__init__(Topology(settings, [replace(job, stages=tuple(stages))]), cluster.now_ms())
        self.shards[0].page_share = 4
        self.is_abandoned = False

    def step(self, only: Collection[int] | None = None) -> None:
        if self.is_abandoned:
            raise CancelledError
        super().step(only)

    def add_users(self, users: dict[str, Any]) -> None:
        shard = self.shards[0]
        shard.rows(USERS).update(users)
        shard.apply(shard.take_changes())

    def start(self, file: RuleFile) -> None:
        for message in apply_messages(file, "trial", "a trial", self.now_ms()):
            self.send(*message)
        self.settle()

    def judge(self, day: str, blocks: list[tuple[int, str]]) -> None:
        self.shards[0].is_backlogged = True
        for skipped, packed in blocks:
            message = Message(channels.CLICKS.kind, day, [None], unpack(b64decode(packed)).slice(skipped))
            self.deliver(RepartitionRecord(channels.CLICKS.stage, 0, message))
        self.step()

    def finish(self) -> None:
        self.shards[0].is_backlogged = False
        self.settle()


class _Figures:
    """Some clicks by rule, and by day."""

    def __init__(self) -> None:
        self.marked, self.invalid = Counter[str](), Counter[str]()
        self.day_gross, self.day_invalid = Counter[str](), Counter[str]()

    def add(self, day: str, reason: str, marked: list[str], clicks: int) -> None:
        self.marked.update(dict.fromkeys(marked, clicks))
        self.day_gross[day] += clicks
        if reason:
            self.invalid[reason] += clicks
            self.day_invalid[day] += clicks


async def what_if_rules(cluster: Cluster, *, text: Text, lists: Lists = None, day: Days = ()) -> Answer:
    """`rules` are the figures under the file, and `rules_now` those of the same clicks as they stand."""
    file, warnings = await read_request(cluster, text, lists)
    calendar = await days(cluster)
    open_days = [row["day"] for row in calendar["days"] if not row["final"]]
    closed = sorted([*calendar["expired"], *(row["day"] for row in calendar["days"] if row["final"])])
    shown = [each for each in open_days if not day or each in day]
    # An offence on an earlier day makes the clicks of a later one invalid.
    can_ban = shown and any(rule.bans for rule in file.rules)
    replayed = [each for each in open_days if each <= shown[-1]] if can_ban else shown
    version = await _require_settled(cluster, replayed)
    now, then = await _try(cluster, file, replayed, shown)
    await _require_settled(cluster, replayed, version)
    return {
        "rules": figures({rule.name: rule.mode for rule in file.rules}, then.marked, then.invalid),
        "rules_now": figures(
            modes_of(await cluster.ask(0, versions_part, [version])), now.marked, now.invalid
        ),
        "days": [_compare(each, now, then) for each in shown],
        "warnings": warnings,
        **detail_gone(
            [each for each in closed if not day or each in day], "no other rules can be tried on them"
        ),
    }


async def _require_settled(cluster: Cluster, replayed: list[str], expected: int | None = None) -> int:
    """The version in force. Raises UnavailableError if the stored clicks are not all there, under it."""
    parts = await cluster.gather(judging_part)
    version = parts[0][0] if expected is None else expected
    if any(number != version or not is_judged for number, is_judged, _ in parts):
        raise UnavailableError("The open days are being judged by new rules; ask again soon")
    for day in replayed:
        if any(await cluster.gather(is_closed_part, day)):
            raise UnavailableError(f"{day} is becoming final; ask again soon")
    return version


async def _try(
    cluster: Cluster, file: RuleFile, replayed: list[str], shown: list[str]
) -> tuple[_Figures, _Figures]:
    scratch, now, then = _Scratch(cluster), _Figures(), _Figures()
    try:
        async for users in _standings(cluster, replayed):
            await _in_thread(scratch.add_users, users)
        await _in_thread(scratch.start, file)
        for day in replayed:
            async for part in _clicks(cluster, day):
                await _in_thread(scratch.judge, day, part["blocks"])
                for verdict in part["verdicts"] if day in shown else ():
                    now.add(day, *verdict)
        await _in_thread(scratch.finish)
        for day in shown:
            marked, invalid = await _in_thread(rule_sums_part, scratch.view(0), [day])
            then.marked.update(marked)
            then.invalid.update(invalid)
            then.day_invalid[day] = invalid.total()
        return now, then
    finally:
        scratch.is_abandoned = True
        _THREAD.submit(scratch.__exit__)


async def _standings(cluster: Cluster, replayed: list[str]) -> AsyncIterator[dict[str, Any]]:
    for shard in range(cluster.settings.partitions):
        after: str | None = ""
        while after is not None:
            part: dict[str, Any] = await cluster.ask(shard, standings_part, replayed, after)
            yield part["users"]
            after = part["after"]


async def _clicks(cluster: Cluster, day: str) -> AsyncIterator[dict[str, Any]]:
    for shard in range(cluster.settings.partitions):
        start = 0
        while start is not None:
            part = await cluster.ask(shard, stored_clicks_part, day, start)
            yield part
            start = part["next"]


def _compare(day: str, now: _Figures, then: _Figures) -> dict[str, Any]:
    gross, invalid_after = now.day_gross[day], then.day_invalid[day]
    after = {"valid_after": gross - invalid_after, "invalid_after": invalid_after}
    return {"day": day, **tally(gross, now.day_invalid[day]), **after}


async def _in_thread(work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.wrap_future(_THREAD.submit(work, *arguments))
