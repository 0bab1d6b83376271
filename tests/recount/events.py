"""Impressions and conversions, the slow and obvious way. It imports nothing of adflow."""

from collections import Counter, defaultdict
from datetime import datetime

from tests.recount.rules import stands_for_many

DAY_MS = 86_400_000


class EventRecount:
    """Tell it the impressions and conversions, beside a `Recount` that is told the clicks; then ask."""

    def __init__(self, clicks, conversion_days=7):
        self.clicks = clicks
        self.conversion_days = conversion_days
        self.impressions = Counter()  # (day, hour, ad, publisher)
        self.conversions = Counter()  # (time_ms, click id)

    def hour_of(self, time_ms):
        """The start of the local hour, as ISO text with its offset."""
        moment = datetime.fromtimestamp(time_ms // 1000, self.clicks.zone)
        # A clock that is put forward by half an hour starts an hour at half past.
        minutes = (moment.replace(minute=minute, second=0) for minute in range(60))
        return next(start for start in minutes if start.utcoffset() == moment.utcoffset()).isoformat()

    def impression(self, time_ms, ad, publisher=None):
        """False, and not counted, if its day is final."""
        day = self.clicks.day_of(time_ms)
        if day in self.clicks.final:
            return False
        self.impressions[day, self.hour_of(time_ms), ad, publisher or "unknown"] += 1
        return True

    def conversion(self, time_ms, click):
        self.conversions[time_ms, click] += 1

    def clear_impressions(self, day):
        """Gives how many there were."""
        return sum(self.impressions.pop(key) for key in list(self.impressions) if key[0] == day)

    def clear_conversions(self, day):
        """Those that were made on the day. Gives how many there were."""
        made = [key for key in self.conversions if self.clicks.day_of(key[0]) == day]
        return sum(map(self.conversions.pop, made))

    def impressions_by(self, *fields):
        """Any of "day", "hour", "ad" and "publisher" -> impressions."""
        sums = Counter()
        for key, count in self.impressions.items():
            row = dict(zip(("day", "hour", "ad", "publisher"), key, strict=True))
            if row["day"] not in self.clicks.expired:
                sums[tuple(row[field] for field in fields)] += count
        return dict(sums)

    def matches(self):
        """Each conversion's time, with the verdict of the click that it converts, or None."""
        with_id = defaultdict(list)
        for click in self.clicks.verdicts():
            if click.get("id") and not stands_for_many(click["id"]):
                with_id[click["id"]].append(click)
        for time_ms, id_ in self.conversions:
            earlier = [click for click in with_id[id_] if click["time_ms"] <= time_ms]
            last = min(earlier, key=_last_first, default=None)
            is_near = last and time_ms - last["time_ms"] <= self.conversion_days * DAY_MS
            yield time_ms, last if is_near else None

    def converted(self):
        """The verdict of each converted click, valid or not, with the wait for its first conversion."""
        found = {}
        for time_ms, click in sorted(self.matches(), key=lambda match: match[0]):
            if click:
                found.setdefault(id(click), click | {"converted_ms": time_ms - click["time_ms"]})
        return list(found.values())

    def conversions_by(self, *fields):
        """Fields of a click, and "hour", -> valid clicks that are converted."""
        sums = Counter()
        for click in self.converted():
            row = {"publisher": "unknown", "hour": self.hour_of(click["time_ms"])} | click
            if click["valid"]:
                sums[tuple(map(row.get, fields))] += 1
        return dict(sums)

    def by_own_day(self):
        """The rows of `adflow conversions`, while no day has expired."""
        days = defaultdict(Counter)
        for time_ms, click in self.matches():
            days[self.clicks.day_of(time_ms)].update(["conversions", "with_click" if click else "no_click"])
        names = ("conversions", "with_click", "no_click")
        return [{"day": day} | {name: days[day][name] for name in names} for day in sorted(days)]


def _last_first(click):
    fields = (click.get(name, "") for name in ("ad", "publisher", "province", "city", "user"))
    return -click["time_ms"], not click["valid"], *fields
