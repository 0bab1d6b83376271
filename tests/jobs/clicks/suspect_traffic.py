"""A month of honest traffic that is hard to tell from fraud, and fraud to plant in it."""

from datetime import date, timedelta

import numpy as np
import polars as pl

from tests.jobs.clicks.world import DAY, HOUR, at

START = at("2020-07-01T00:00")
DAYS = 30
ADVERTISERS = 8
_BY_HOUR = np.array([2, 1, 1, 1, 1, 2, 4, 6, 8, 9, 9, 10, 11, 10, 9, 9, 9, 10, 11, 13, 13, 11, 7, 4])


def day_named(index):
    return str(date(2020, 7, 1) + timedelta(index))


def _skewed(count, power):
    weights = 1 / np.arange(1, count + 1) ** power
    return weights / weights.sum()


def _named(prefix, numbers):
    return prefix + pl.Series(numbers).cast(pl.String)


class Month:
    """`clicks` and `impressions` are frames. The seed also chooses the network's size and shape."""

    def __init__(self, seed, size=None, publishers=None):
        self.rng = rng = np.random.default_rng(seed)
        size = size or int(rng.choice([20_000, 60_000, 120_000]))
        publishers, self.ads = publishers or int(rng.choice([4, 12, 40, 150])), int(rng.choice([24, 80]))
        # Publishers differ severalfold in both rates: evenly up to ninefold, or with the tails of a bell.
        draw = (lambda n: rng.uniform(-1.1, 1.1, n)) if seed % 2 else (lambda n: rng.normal(0, 0.5, n))
        self._ctr, self._cvr, quick = (np.exp(draw(publishers)) for _ in range(3))
        self._ad_ctr, self._ad_cvr = np.exp(rng.normal(0, 0.6, (2, self.ads)))
        self._ad_cvr[3::ADVERTISERS] = 0  # This advertiser reports no conversions.
        self._users = size // 2

        # Each publisher favours its own ads, and the last ad runs on one publisher alone.
        mix = _skewed(self.ads, 1) * np.exp(rng.normal(0, 0.8, (publishers, self.ads)))
        mix[:, -1], mix[1, -1] = 0, 0.5
        cells = np.tile(_skewed(publishers, 1.1)[:, None] * mix, (DAYS, 1, 1))
        cells *= np.exp(rng.normal(0, 0.3, (DAYS, publishers, 1)))
        cells[:12, -1] = 0  # This publisher joins late.
        ctr = 0.01 * self._ctr[:, None] * self._ad_ctr * np.exp(rng.normal(0, 0.15, (DAYS, publishers, 1)))
        # A sale of three days, which is largest for one advertiser.
        cells[20:23] *= 2
        cells[20:23, :, ::ADVERTISERS] *= 3
        ctr[20:23, :, ::ADVERTISERS] *= 3
        shown = rng.poisson(cells * size / (cells * ctr).sum())
        day, publisher, ad = np.nonzero(shown)
        self.impressions = self._impressions(day, _named("p", publisher), ad, shown[day, publisher, ad])

        counts = rng.binomial(shown, np.minimum(ctr, 1))[day, publisher, ad]
        day, publisher, ad = (np.repeat(column, counts) for column in (day, publisher, ad))
        size = len(day)
        time, user = self.times(day), rng.integers(0, self._users, size)
        # Heavy users click everything. Loyal ones return to one advertiser.
        user = np.where(rng.random(size) < 0.08, rng.choice(300, size, p=_skewed(300, 0.8)), user)
        fans = 1000 + ad % ADVERTISERS * 100 + rng.integers(0, 25, size)
        share = 25 * 9 / np.bincount(ad % ADVERTISERS, minlength=ADVERTISERS)[ad % ADVERTISERS]
        user = np.where(rng.random(size) < share, fans, user)
        # A visit of several clicks.
        for _ in range(3):
            follows = np.flatnonzero((rng.random(size) < 0.15) & (day == np.roll(day, 1)))
            user[follows] = user[follows - 1]
            later = time[follows - 1] + rng.integers(15_000, 180_000, len(follows))
            time[follows] = np.minimum(later, START + (day[follows] + 1) * DAY - 1)
        cvr = 0.04 * self._cvr[publisher] * self._ad_cvr[ad] * np.where((day >= 20) & (day < 23), 2, 1)
        # One ad is for a phone call, which converts at once wherever it runs.
        at_once = np.where(ad == 2, 0.7, 0.015 * quick[publisher])
        clicks = self.made(time, _named("p", publisher), _named("u", user), ad, cvr, at_once)

        # A quarter of the clicks come through a carrier's few addresses, and some from a campus by day.
        carrier = _named("100.64.0.", rng.choice(8, size, p=_skewed(8, 0.7)))
        in_class = (day % 7 < 5) & (np.abs(time % DAY // HOUR - 13) < 5) & (rng.random(size) < 0.12)
        ip = pl.when(pl.Series(in_class)).then(pl.lit("198.18.0.1"))
        ip = ip.when(pl.Series(rng.random(size) < 0.25)).then(carrier).otherwise("ip")
        shared = pl.when(pl.Series(rng.random(size) < 0.03)).then(pl.lit("0" * 32)).otherwise("user")
        self.clicks = clicks.with_columns(ip=ip, user=shared)

    def times(self, day):
        hour = self.rng.choice(24, len(day), p=_BY_HOUR / _BY_HOUR.sum())
        return START + day * DAY + hour * HOUR + self.rng.integers(0, HOUR, len(day))

    def made(self, time, publisher, user, ad, cvr, at_once=0.015):
        rng, size = self.rng, len(time)
        is_quick = rng.random(size) < at_once
        wait = np.where(is_quick, rng.integers(0, 10_001, size), rng.integers(10_001, DAY, size))
        home = pl.col("user").hash(0)
        parts = [(home // 256**at % 256).cast(pl.String) for at in range(3)]
        columns = {"time": time, "publisher": publisher, "user": user, "ad": _named("", ad)}
        return pl.DataFrame(columns).with_columns(
            advertiser=_named("firm", ad % ADVERTISERS),
            ip=pl.concat_str(pl.lit("10"), *parts, separator="."),
            agent="browser " + (home % 97 * (home % 89) // 500).cast(pl.String),
            converted_ms=pl.when(pl.Series(rng.random(size) < cvr)).then(pl.Series(wait)),
        )

    def _impressions(self, day, publisher, ad, counts):
        columns = {"day": day, "publisher": publisher, "ad": _named("", ad), "impressions": counts}
        return pl.DataFrame(columns).cast({"impressions": pl.Int64})

    def plant(
        self, size, publisher="bad", days=range(DAYS), ads=None, cvr=1.0, ctr=1.0, at_once=0.015, **fields
    ):
        """Clicks that are ordinary, but for what is given. The rates are multiples of the usual ones."""
        rng, tag = self.rng, len(self.clicks)
        ad = rng.choice(ads, size) if ads else rng.choice(self.ads - 1, size, p=_skewed(self.ads - 1, 1))
        time = np.asarray(fields.pop("time") if "time" in fields else self.times(rng.choice(days, size)))
        user = fields.pop("user") if "user" in fields else _named(f"new{tag}-", np.arange(size))
        clicks = self.made(time, publisher, user, ad, 0.04 * cvr * self._ad_cvr[ad], at_once)
        given = {name: pl.lit(value) if isinstance(value, str) else value for name, value in fields.items()}
        self.clicks = pl.concat([self.clicks, clicks.with_columns(**given)])
        shown = rng.poisson(100 / ctr / self._ad_ctr[ad])
        added = self._impressions((time - START) // DAY, publisher, ad, shown)
        self.impressions = pl.concat([self.impressions, added]).group_by("day", "publisher", "ad").sum()
        return self
