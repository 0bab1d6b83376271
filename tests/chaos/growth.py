"""`python -m tests.chaos.growth`: 30 days of all four jobs on two workers, each day a few seconds long.

Every span that bounds a store shrinks with the day: the days that stay open, the history, and Kafka's
segments, compaction lag and tombstones.
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from random import Random

import click

from adflow.runtime.kafka.topics import internal_topics
from tests.chaos.traps import rig_workers
from tests.jobs.enrichment.workload import measurements, resource_files, write_file
from tests.jobs.searches.workload import searches
from tests.jobs.sessions.generate import actions
from tests.support import App, own_kafka, own_redis, until

DAYS, OPEN_DAYS, HISTORY_DAYS = 30, 3, 7
_DAY_MS = 86_400_000
# Each new segment costs the broker several syncs.
_SHORTEST_MS = 2000
_CLICKS_A_DAY = 5000
_LOGS = ("changelog", "results", "shuffle", "rejects")
_BROKER = {
    "log.cleaner.backoff.ms": 200,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "log.retention.check.interval.ms": 500,
    "log.initial.task.delay.ms": 0,
    "log.index.size.max.bytes": 1 << 20,
}
# A store that kept everything would be 1.6 times as large in the last week as in the one that ends on day 20.
_MOST_GROWTH = 1.2


def create_hurried_topics(app, day_s):
    for name, (partitions, config) in internal_topics(app.settings(history_days=HISTORY_DAYS)).items():
        hurried = {
            key: max(_SHORTEST_MS, int(value * day_s / 86_400))
            if key.endswith(".ms") and value > 0
            else value
            for key, value in config.items()
        }
        app.topics.create(name, partitions, {key: str(value) for key, value in hurried.items()})


def send_day(app, number, resources):
    """New users, sessions and keys each day, so that nothing is bounded by a small vocabulary."""
    random = Random(number)
    start_ms = (int(time.time()) // 86_400 - 2 * DAYS + number) * _DAY_MS

    def line(user, ad):
        return f"{start_ms + random.randrange(_DAY_MS)},p{random.randrange(10)},c,{user},{ad}"

    clicks = [line(f"{number}-{random.randrange(2000)}", random.randrange(40)) for _ in range(_CLICKS_A_DAY)]
    clicks += [line(f"bot-{number}", 1) for _ in range(150)] + ["not a click"] * 50
    [rows] = resource_files(number, 200, start_ms, files=1, days=1).values()
    write_file(resources, f"day-{number:02}.csv", rows)
    (resources / f"day-{number - OPEN_DAYS:02}.csv").unlink(missing_ok=True)
    app.send_lines("click", clicks)
    app.send_lines("search", searches(number, 500, start_ms, days=1, users=10**6))
    app.send_lines("measurement", measurements(number, 300, start_ms, days=1))
    visits = actions(number, 100, start_ms=start_ms, hours=20)
    app.send_lines("action", [act.line() for act in visits if act.time_ms < start_ms + _DAY_MS])


def measure(app, kafka):
    def kilobytes(files):
        return sum(_size(file) for file in files) // 1000

    keys = list(app.redis.scan_iter(f"{app.redis_prefix}*"))
    logs = kafka.nodes[0].folder / "log"
    return {
        "RocksDB kB": kilobytes(file for worker in app.workers for file in worker.datadir.rglob("*.sst")),
        **{f"{log} kB": kilobytes(logs.glob(f"{app.id}-{log}-*/*.log")) for log in _LOGS},
        "Redis keys": len(keys),
        "Redis kB": sum(app.redis.memory_usage(key) or 0 for key in keys) // 1000,
    }


def _size(file):
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def rows_by_table(worker):
    names = (table["name"] for table in worker.get("/api/tables")["tables"])
    return {name: worker.get(f"/api/tables/{name}/stats")["stats"][0]["rows"] for name in names}


def simulate(folder, day_s):
    """Gives the sizes at the end of each day, and the tables' rows once every day has expired."""
    (resources := folder / "resources").mkdir()
    with ExitStack() as stack:
        kafka = stack.enter_context(own_kafka(folder / "kafka", properties=_BROKER))
        redis = stack.enter_context(own_redis(folder / "redis"))
        spans = {"keep_days": OPEN_DAYS * day_s / 86_400, "history_days": HISTORY_DAYS * day_s / 86_400}
        app = App(folder, kafka.address, redis.url, tidy=False, resource_dir=resources, join_wait=1, **spans)
        stack.enter_context(app)
        create_hurried_topics(app, day_s)
        env = rig_workers(app) | {"CHAOS_TRIM_S": "1", "CHAOS_TOMBSTONE_MS": str(_SHORTEST_MS)}
        for worker in [app.worker(wait=False, env=env) for _ in range(2)]:
            worker.wait_ready()
        sizes, began = [], time.monotonic()
        for number in range(1, DAYS + 1):
            send_day(app, number, resources)
            time.sleep(max(0, began + number * day_s - time.monotonic()))
            sizes.append(measure(app, kafka))
            if number == 1:
                print("day", *(f"{name:>13}" for name in sizes[0]))
            print(f"{number:3}", *(f"{size:13}" for size in sizes[-1].values()), flush=True)

        def has_expired():
            entries = worker.get("/api/tables/calendar")["rows"]
            return all(entry["value"]["step"] == "expired" for entry in entries)

        until(has_expired, timeout_s=120 + HISTORY_DAYS * day_s)
        assert worker.get("/api/ledger")["ledger"]["valid"] == DAYS * _CLICKS_A_DAY
        return sizes, rows_by_table(worker)


@click.command()
@click.option("--day-seconds", default=6.0, show_default=True, help="Lengthen it on a busy machine.")
def main(day_seconds):
    """Show that RocksDB, the internal topics and Redis stop growing."""
    with tempfile.TemporaryDirectory(prefix="adflow-growth-") as folder:
        sizes, rows = simulate(Path(folder), day_seconds)
    print(f"\n{'mean size':13} {'days 14-20':>11} {'days 24-30':>11}")
    growing = []
    for name in sizes[0]:
        earlier, later = (statistics.mean(day[name] for day in sizes[end - 7 : end]) for end in (20, 30))
        print(f"{name:13} {earlier:11.0f} {later:11.0f}")
        # The shuffle topic is near empty, and so is judged against the first day's changelog.
        if later > _MOST_GROWTH * max(earlier, sizes[0]["changelog kB"] if name == "shuffle kB" else 0):
            growing.append(name)
    print("\nRows left once every day has expired:", ", ".join(f"{n} {c}" for n, c in rows.items() if c))
    if growing:
        sys.exit(f"Still growing: {', '.join(growing)}. On a busy machine, try longer days.")


if __name__ == "__main__":
    main()
