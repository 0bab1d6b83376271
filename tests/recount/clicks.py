"""The click rules, the slow and obvious way. It imports nothing of adflow."""

import json
from collections import Counter, defaultdict
from datetime import datetime
from zoneinfo import ZoneInfo

from tests.recount.rules import canonical, in_order, marked_by, read_rules, resent, series_of, stands_for_many


def rank(clicks, size):
    def order(ad):
        is_number = all(character in "0123456789" for character in ad)
        return -clicks[ad], not is_number, int(ad) if is_number else 0, ad

    return [(ad, clicks[ad]) for ad in sorted(clicks, key=order) if clicks[ad] > 0][:size]


class Recount:
    """Tell it the accepted clicks, the commands and rules in order and the days that close; then ask.

    `threshold`, `areas` and `top_n` may be set at any time, as by a restart. Days are ISO text.
    """

    def __init__(self, threshold=100, timezone="UTC", areas=None, top_n=3):
        self.threshold = threshold
        self.zone = ZoneInfo(timezone)
        self.areas = areas or {}
        self.top_n = top_n
        self.clicks = Counter()  # (day, minute, province, city, user, ad)
        self.singles = defaultdict(list)  # day -> each click with all its fields
        self.duplicates = self.removed = 0
        self._duplicates_on = Counter()
        self.rules, self.version = {}, 0
        self.commands = defaultdict(list)
        self.final = {}  # day -> what held when it closed
        self.expired = set()
        self._with_id = set()
        self._marked = {}

    def day_of(self, time_ms):
        return datetime.fromtimestamp(time_ms // 1000, self.zone).strftime("%Y-%m-%d")

    def click(self, time_ms, province, city, user, ad, further=None):
        """False, and not counted, if its day is final. `further` has any other fields, by name.

        Of copies with the same id, time, user and ad, the first that is told is the click.
        """
        day = self.day_of(time_ms)
        if day in self.final:
            return False
        click = {"time_ms": time_ms, "day": day, "user": user, "ad": ad, "province": province, "city": city}
        click |= {name: text for name, value in (further or {}).items() if (text := canonical(name, value))}
        if series := series_of(click):
            if (series, time_ms) in self._with_id:
                self.duplicates += 1
                self._duplicates_on[day] += 1
                return True
            self._with_id.add((series, time_ms))
        self.clicks[_key(click)] += 1
        self.singles[day].append(click)
        self._marked.pop(day, None)
        return True

    def add(self, lines):
        """Good lines of `milliseconds,province,city,user,ad`, or of JSON with the standard names."""
        for line in lines:
            if line.startswith("{"):
                fields = json.loads(line)
                self.click(*map(fields.pop, ("time", "province", "city", "user", "ad")), fields)
            else:
                time_ms, *ids = line.split(",")
                self.click(int(time_ms), *ids)
        return self

    def apply(self, text, lists=None):
        """Put a rule file in force. `lists` has the items of each file that it names."""
        rules = read_rules(text, lists)
        if list(rules.items()) != list(self.rules.items()):
            self.rules, self.version = rules, self.version + 1
            self._marked = {day: marks for day, marks in self._marked.items() if day in self.final}
        return self

    def command(self, user, action, time_ms, day=None):
        self.commands[user].append((action, self.day_of(time_ms), day))

    def clear(self, day):
        """As if the day's records so far had never been sent."""
        duplicates = self._duplicates_on.pop(day, 0)
        self.duplicates -= duplicates
        self.removed += duplicates + len(self.singles.pop(day, []))
        self.clicks = Counter({key: clicks for key, clicks in self.clicks.items() if key[0] != day})
        self._with_id = {(series, ms) for series, ms in self._with_id if self.day_of(ms) != day}
        self._marked.pop(day, None)

    def close(self, day):
        if day not in self.final:
            held = {name: getattr(self, name) for name in ("threshold", "areas", "top_n", "rules", "version")}
            self.final[day] = held | {"bans": self.blacklist(), "allowed": self.allowed()}

    def expire(self, day):
        self.expired.add(day)

    def user_counts(self):
        """(day, user, ad) -> gross clicks."""
        counts = Counter()
        for (day, _, _, _, user, ad), clicks in self.clicks.items():
            counts[day, user, ad] += clicks
        return dict(counts)

    def allowed(self):
        return {user for user, commands in self.commands.items() if commands[-1][0] == "allow"}

    def rule_offences(self):
        """Each (user, day, rule), those that are forgiven or of an allowed user too."""
        return {
            (click["user"], day, name)
            for day in self.singles
            for name, rule in self._setting(day, "rules").items()
            if rule.get("void") == "ban" and _mode(rule) == "enforce"
            for click, names in self._marks(day)
            if name in names
        }

    def blacklist(self):
        """user -> the day they are banned from."""
        offences = defaultdict(set)
        for (day, user, _), clicks in self.user_counts().items():
            if clicks > self._setting(day, "threshold") and not stands_for_many(user):
                offences[user].add(day)
        for user, day, _ in self.rule_offences():
            offences[user].add(day)
        bans = {}
        for user in {*offences, *self.commands}:
            manual, days, allowed = set(), set(offences[user]), False
            for action, today, day in self.commands.get(user, []):
                allowed = action == "allow"
                if action == "ban":
                    manual = {day or min(manual | {today})}
                if action == "unban":
                    manual, days = set(), {offence for offence in days if offence > today}
            if (manual or days) and not allowed:
                bans[user] = min(manual | days)
        return bans

    def marks(self, days=None):
        """Each click with all that marks it, shadow rules and "blacklist" too, and its reason or None.

        `days` is by default every day that has not expired.
        """
        now = {"bans": self.blacklist(), "allowed": self.allowed(), "rules": self.rules}
        for day in sorted(self.singles.keys() - self.expired if days is None else days):
            held = self.final.get(day, now)
            for click, names in self._marks(day):
                if click["user"] in held["allowed"]:
                    names = [name for name in names if name == "resent"]
                reasons = [name for name in names if _mode(held["rules"].get(name, {})) == "enforce"]
                banned = ["blacklist"] if held["bans"].get(click["user"], "never") <= day else []
                yield click, names + banned, (reasons + banned + [None])[0]

    def open_days(self):
        return sorted(self.singles.keys() - self.final.keys())

    def verdicts(self, days=None):
        """Each click, without its empty fields, as `adflow clicks` lists it."""
        return [click | {"valid": not reason, "reason": reason} for click, _, reason in self.marks(days)]

    def rule_figures(self, days=None):
        """The "rules" of an answer, by default for the open days."""
        marked, invalid = Counter(), Counter()
        for _, names, reason in self.marks(self.open_days() if days is None else days):
            marked.update(names)
            invalid[reason] += 1
        built_in = {"resent": {}, "blacklist": {}} if marked["resent"] else {"blacklist": {}}
        return [
            {"rule": name, "mode": _mode(rule), "marked": marked[name], "invalid": invalid[name]}
            for name, rule in (self.rules | built_in).items()
        ]

    def clicks_by(self, *fields):
        """Fields of a verdict, such as "day", "publisher" and "reason", -> clicks. An empty one is None."""
        return dict(Counter(tuple(map(verdict.get, fields)) for verdict in self.verdicts()))

    def judged(self, expired_too=False):
        """Each (day, minute, province, city, user, ad) with its gross and its valid clicks."""
        days = self.singles.keys() - (set() if expired_too else self.expired)
        invalid = Counter(_key(click) for click, _, reason in self.marks(days) if reason)
        for key, clicks in self.clicks.items():
            if key[0] in days:
                yield key, clicks, clicks - invalid[key]

    def ledger(self, rejected=0):
        gross = self.clicks.total()
        valid = sum(valid for _, _, valid in self.judged(expired_too=True))
        read = gross + rejected + self.duplicates + self.removed
        return {
            "read": read,
            "valid": valid,
            "invalid": gross - valid,
            "rejected": rejected,
            "skipped": 0,
            "duplicate": self.duplicates,
            "removed": self.removed,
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

    def _marks(self, day):
        """The day's clicks, each with the names of the rules that would mark it for any user."""
        if day not in self._marked:
            clicks, rules = in_order(self.singles.get(day, [])), self._setting(day, "rules")
            marked = {name: marked_by(rule, clicks, self.zone) for name, rule in rules.items()}
            marked["resent"] = resent(clicks)
            self._marked[day] = [
                (c, [name for name in marked if p in marked[name]]) for p, c in enumerate(clicks)
            ]
        return self._marked[day]


def _key(click):
    return click["day"], click["time_ms"] // 60_000, *map(click.get, ("province", "city", "user", "ad"))


def _mode(rule):
    return rule.get("mode", "enforce")
