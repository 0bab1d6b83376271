"""Sets what a live app says of impressions and conversions beside an `EventRecount`, for `differences`."""

from datetime import UTC, datetime

from tests.chaos.comparisons import every_row


def in_events(app, worker, events):
    days = sorted({key[0] for key in events.impressions} | events.clicks.singles.keys())
    for by in (["day"], ["day", "ad", "publisher"], ["day", "hour", "ad"]):
        rows = list(every_row(worker, "/api/counts", "counts", by=",".join(by), **{"from": days[0]}))
        for name, expected in (
            ("impressions", events.impressions_by),
            ("conversions", events.conversions_by),
        ):
            found = {tuple(row[field] for field in by): row[name] for row in rows if row[name] != 0}
            yield f"{name} by {by}", found, expected(*by)
    listed = worker.get("/api/conversions", **{"from": "2000-01-01"})["conversions"]
    yield "conversions", {row["day"]: row for row in listed}, {row["day"]: row for row in events.by_own_day()}

    stored = app.sql("SELECT date, utc_hour, hour, ad_id, publisher, impression_count FROM ad_impression")
    expected = {}
    for (day, hour, ad, publisher), count in events.impressions.items():
        start = datetime.fromisoformat(hour)
        expected[day, start.astimezone(UTC).replace(tzinfo=None), start.hour, ad, publisher] = count
    yield "MySQL ad_impression", {(str(row[0]), *row[1:5]): row[5] for row in stored}, expected
