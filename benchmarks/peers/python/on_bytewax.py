"""The click job on Bytewax: one worker, state in memory with snapshots, output at least once."""

from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import job
import orjson
from bytewax import operators
from bytewax.connectors.kafka import KafkaSink, KafkaSinkMessage, KafkaSource
from bytewax.dataflow import Dataflow
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.run import cli_main

Keyed = list[tuple[str, Any]]
VALID, OFFENCE, INVALID = range(3)


class Screen(operators.StatefulBatchLogic):
    """By user. Gives each click with its verdict."""

    def __init__(self, snapshot: tuple[dict[str, int], bool] | None) -> None:
        self.clicks, self.banned = snapshot or ({}, False)

    def on_batch(self, clicks: list[Any]) -> tuple[list[Any], bool]:
        return [(self.judge(f"{click[0]},{click[4]}"), click) for click in clicks], self.RETAIN

    def judge(self, day_ad: str) -> int:
        if self.banned:
            return INVALID
        self.clicks[day_ad] = clicks = self.clicks.get(day_ad, 0) + 1
        self.banned = clicks > job.THRESHOLD
        return OFFENCE if self.banned else VALID

    def snapshot(self) -> tuple[dict[str, int], bool]:
        return self.clicks.copy(), self.banned


class Tally(operators.StatefulBatchLogic):
    """By day, province, city and ad. Takes whether each click is valid."""

    def __init__(self, snapshot: tuple[int, int] | None) -> None:
        self.gross, self.valid = snapshot or (0, 0)

    def on_batch(self, valid: list[bool]) -> tuple[list[tuple[int, int]], bool]:
        self.gross += len(valid)
        self.valid += sum(valid)
        return [(self.gross, self.valid)], self.RETAIN

    def snapshot(self) -> tuple[int, int]:
        return self.gross, self.valid


class Trend(operators.StatefulBatchLogic):
    """By ad and minute."""

    def __init__(self, snapshot: int | None) -> None:
        self.clicks = snapshot or 0

    def on_batch(self, clicks: list[None]) -> tuple[list[int], bool]:
        self.clicks += len(clicks)
        return [self.clicks], self.RETAIN

    def snapshot(self) -> int:
        return self.clicks


class Rank(operators.StatefulBatchLogic):
    """By day and province. Takes the ad of each valid click."""

    def __init__(self, snapshot: tuple[Counter[str], job.Podium] | None) -> None:
        self.clicks, self.podium = snapshot or (Counter(), ())

    def on_batch(self, ads: list[str]) -> tuple[list[job.Podium], bool]:
        self.clicks.update(ads)
        for ad in set(ads):
            self.podium = job.climb(self.podium, ad, self.clicks[ad])
        return [self.podium], self.RETAIN

    def snapshot(self) -> tuple[Counter[str], job.Podium]:
        return self.clicks.copy(), self.podium


def bans(screened: Keyed) -> Keyed:
    return [(user, click[0]) for user, (verdict, click) in screened if verdict == OFFENCE]


def counts(screened: Keyed) -> Keyed:
    return [
        (f"{day},{province},{city},{ad}", verdict == VALID)
        for _, (verdict, (day, _, province, city, ad)) in screened
    ]


def minutes(screened: Keyed) -> Keyed:
    return [(f"{click[4]},{click[1]}", None) for _, (verdict, click) in screened if verdict == VALID]


def top(screened: Keyed) -> Keyed:
    return [(f"{click[0]},{click[2]}", click[4]) for _, (verdict, click) in screened if verdict == VALID]


def as_records(results: Keyed) -> list[KafkaSinkMessage]:
    return [KafkaSinkMessage(key.encode(), orjson.dumps(value)) for key, value in results]


flow = Dataflow("clicks")
tuning = {"group.id": job.ID, "fetch.queue.backoff.ms": "10"}
records = operators.input(
    "read", flow, KafkaSource([job.KAFKA], [job.INPUT], add_config=tuning, batch_size=5000)
)
parsed = operators.flat_map_batch("parse", records, lambda batch: [job.parse(one.value) for one in batch])
verdicts = operators.stateful_batch("screen", parsed, Screen)
branches: dict[Callable[[Keyed], Keyed], Any] = {bans: None, counts: Tally, minutes: Trend, top: Rank}
for rekey, logic in branches.items():
    name = rekey.__name__
    stream = operators.flat_map_batch(f"key_{name}", verdicts, rekey)
    if logic:
        stream = operators.stateful_batch(name, stream, logic)
    operators.output(
        f"write_{name}",
        operators.flat_map_batch(f"serialise_{name}", stream, as_records),
        KafkaSink([job.KAFKA], f"{job.ID}-{name}", add_config={"enable.idempotence": "true"}),
    )

init_db_dir(Path(job.FOLDER), 1)
recovery = RecoveryConfig(Path(job.FOLDER), backup_interval=timedelta())
cli_main(flow, epoch_interval=timedelta(seconds=job.COMMIT_S), recovery_config=recovery)
