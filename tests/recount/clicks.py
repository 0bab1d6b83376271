"""The click rules, the slow and obvious way. It imports nothing of adflow."""

from collections import Counter, defaultdict
from datetime import datetime
from zoneinfo import ZoneInfo


def rank(clicks, size):
    def order(ad):
        is_number = all(character in "0123456789" for character in ad)
        return -clicks[ad], not is_number, int(ad) if is_number else 0, ad

    return [(ad, clicks[ad]) for ad in sorted(clicks, key=order) if clicks[ad] > 0][:size]


class Recount:
    """Tell it the accepted clicks, the commands in order and the days that close; then ask.

    `threshold`, `areas` and `top_n` may be set at any time, as by a restart. Days are ISO text.
    """

    def __init__(self, threshold=100, timezone="UTC", areas=None, top_n=3):
        self.threshold = threshold
        self.zone = ZoneInfo(timezone)
        self.areas = areas or {}
        self.top_n = top_n
        self.clicks = Counter()  # (day, minute, province, city, user, ad)
        self.commands = defaultdict(list)
        self.final = {}  # day -> what held when it closed
        self.expired = set()

    def day_of(self, time_ms):
        return datetime.fromtimestamp(time_ms // 1000, self.zone).strftime("%Y-%m-%d")

    def click(self, time_ms, province, city, user, ad):
        """False, and not counted, if its day is final."""
        day = self.day_of(time_ms)
        if day not in self.final:
            self.clicks[day, time_ms // 60_000, province, city, user, ad] += 1
        return day not in self.final

    def add(self, lines):
        """Good lines of `milliseconds,province,city,user,ad`."""
        for line in lines:
            time_ms, *ids = line.split(",")
            self.click(int(time_ms), *ids)
        return self

    def command(self, user, action, time_ms, day=None):
        self.commands[user].append((action, self.day_of(time_ms), day))

    def close(self, day):
        if day not in self.final:
            self.final[day] = {name: getattr(self, name) for name in ("threshold", "areas", "top_n")}
            self.final[day]["bans"] = self.blacklist()

    def expire(self, day):
        self.expired.add(day)

    def user_counts(self):
        """(day, user, ad) -> gross clicks."""
        counts = Counter()
        for (day, _, _, _, user, ad), clicks in self.clicks.items():
            counts[day, user, ad] += clicks
        return dict(counts)

    def blacklist(self):
        """user -> the day they are banned from."""
        offences = defaultdict(set)
        for (day, user, _), clicks in self.user_counts().items():
            is_all_zero_id = user.replace("-", "") == "0" * 32
            if clicks > self._setting(day, "threshold") and not is_all_zero_id:
                offences[user].add(day)
        bans = {}
        for user in {*offences, *self.commands}:
            manual, days, allowed = set(), set(offences[user]), False
            for action, today, day in self.commands.get(user, []):
                allowed = action == "allow"
                if action == "ban":
                    manual = {day or today}
                if action == "unban":
                    manual, days = set(), {offence for offence in days if offence > today}
            if (manual or days) and not allowed:
                bans[user] = min(manual | days)
        return bans

    def judged(self, expired_too=False):
        """Each (day, minute, province, city, user, ad) with its gross and its valid clicks."""
        now = self.blacklist()
        for key, clicks in self.clicks.items():
            day, user = key[0], key[4]
            bans = self.final[day]["bans"] if day in self.final else now
            if expired_too or day not in self.expired:
                yield key, clicks, 0 if user in bans and bans[user] <= day else clicks

    def ledger(self, rejected=0):
        gross = self.clicks.total()
        valid = sum(valid for _, _, valid in self.judged(expired_too=True))
        read = gross + rejected
        return {
            "read": read,
            "valid": valid,
            "invalid": gross - valid,
            "rejected": rejected,
            "skipped": 0,
            "in_flight": 0,
        }

    def counts(self, *by):
        """(day, province, city, ad), or the names in `by`, -> (gross, valid)."""
        names = ("day", "minute", "province", "city", "user", "ad")
        indexes = [names.index(name) for name in by or ("day", "province", "city", "ad")]
        sums = {}
        for key, gross, valid in self.judged():
            group = tuple(key[index] for index in indexes)
            before = sums.get(group, (0, 0))
            sums[group] = before[0] + gross, before[1] + valid
        return sums

    def top(self, by="area"):
        """(day, area or province) -> [(ad, valid clicks)] in rank order. No place is empty."""
        places = defaultdict(Counter)
        for (day, province, ad), (_, valid) in self.counts("day", "province", "ad").items():
            place = self._setting(day, "areas").get(province, province) if by == "area" else province
            places[day, place][ad] += valid
        ranked = {key: rank(clicks, self._setting(key[0], "top_n")) for key, clicks in places.items()}
        return {key: ads for key, ads in ranked.items() if ads}

    def minutes(self):
        """(minutes since the epoch, ad) -> valid clicks, where there are any."""
        return {key: valid for key, (_, valid) in self.counts("minute", "ad").items() if valid}

    def trend(self, end_ms):
        """ad -> the 60 counts up to the minute of `end_ms`, oldest first."""
        first, ads = end_ms // 60_000 - 59, {}
        for (minute, ad), clicks in self.minutes().items():
            if 0 <= minute - first < 60:
                ads.setdefault(ad, [0] * 60)[minute - first] = clicks
        return ads

    def _setting(self, day, name):
        return self.final[day][name] if day in self.final else getattr(self, name)
