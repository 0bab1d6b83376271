"""Seeded resource files and events, and a join that shares no code with adflow."""

import json
from collections import Counter, defaultdict
from datetime import UTC, datetime
from random import Random

DAY_MS = 86_400_000
FIELDS = ("int_id", "rsrp", "enodeb_id", "mro_timestamp", "res_timestamp")


def resource_files(seed, rows, start_ms, *, files=3, days=3, keys=1000, step_s=3600):
    """{name: [line]}, with `rows` lines in each file and times in UTC. Some rows share a key and a time."""
    random = Random(seed)
    times = range(start_ms // 1000, start_ms // 1000 + int(days * 86_400), step_s)

    def line():
        moment = datetime.fromtimestamp(random.choice(times), UTC)
        return f"{random.randrange(keys)},{random.randrange(10**6)},{moment:%Y-%m-%d %H:%M:%S}"

    return {f"part-{number}.csv": [line() for _ in range(rows)] for number in range(files)}


def measurements(seed, count, start_ms, *, days=3, keys=1100):
    """Yield `count` lines in no order of time. Some fall just where a row starts or stops serving."""
    random = Random(seed)
    for _ in range(count):
        offset_ms = random.randrange(int(days * DAY_MS))
        if random.random() < 0.2:
            offset_ms = max(0, offset_ms // 3_600_000 * 3_600_000 - random.randrange(2))
        rsrp = "" if random.random() < 0.05 else random.randint(-140, -44)
        yield f"{random.randrange(keys)},{rsrp},{start_ms + offset_ms}"


def rejoin(events, files):
    """A Counter of (int_id, rsrp, enodeb_id, mro_timestamp, res_timestamp), had all files come in time."""
    rows = defaultdict(dict)
    for name in sorted(files):
        for line in files[name]:
            key, enodeb_id, time = line.split(",")
            time_ms = (
                int(time) if time.isdigit() else int(datetime.fromisoformat(f"{time}Z").timestamp()) * 1000
            )
            rows[key][time_ms] = enodeb_id
    records = Counter()
    for line in events:
        key, rsrp, time = line.split(",")
        newest = max((at for at in rows[key] if int(time) - DAY_MS < at <= int(time)), default=None)
        records[key, int(rsrp) if rsrp else None, rows[key].get(newest), int(time), newest] += 1
    return records


def as_rejoin(records):
    """The values of the enriched topic, in the shape of `rejoin`."""
    return Counter(tuple(record[name] for name in FIELDS) for record in map(json.loads, records))


def write_file(folder, name, lines):
    """Put a whole file in place at once."""
    draft = folder / f"{name}.tmp"
    draft.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    draft.replace(folder / name)
