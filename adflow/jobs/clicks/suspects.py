"""What stands out among the valid clicks. docs/guide/suspects.md gives each test and its thresholds.

`Evidence` reduces one day at a time to small sums and three columns, and each finding is a query over those.
Ids are replaced by their hashes, so that a month fits in memory, and days by their positions.

A finding gives a frame with a row for each suspect: the hashes that pick its clicks, its `first` and `last`
day, the figures `seen` and `usual`, and a `chart` of both by day. `api/suspects.py` puts that into words.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import NormalDist
from typing import Any

from adflow.engine.frames import by_value
from adflow.engine.queries.groups import FrameFile, Place
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.verdict import SHARED_ID
from adflow.lazy import np, pl

HASHED = ("publisher", "ip", "user", "agent", "subnet", "advertiser", "ad")

# The chance that one test names anyone in honest traffic. It is divided among all whom the test tries.
FALSE_ALARM = 0.004
# A publisher's rate must be this many times the usual one, or that small a part of it.
LEAST_RATIO = 4
AT_ONCE_MS = 10_000
# A user who keeps returning does so on at least this many days.
LEAST_DAYS = 7

# Spreads are standard deviations of the logarithm of an honest rate. That between publishers is measured,
# starting from a guess that weighs as much as four publishers.
_GUESSED_SPREAD, _GUESS_WEIGHT = 0.5, 4
_LEAST_SPREAD, _MOST_SPREAD = 0.4, 0.8
# How much one honest publisher or address differs from itself at other times.
_OWN_SPREAD = 0.3
_HOUR_MS = 3_600_000
# Two gaps are equal if their difference is at most this part of their sum. With each tolerance go the chance
# of that in honest clicks, taken as three times that of random times, and the least share of equal gaps.
_RHYTHMS = {"exact": (0.02, 0.06, 0.5), "loose": (0.13, 0.39, 0.8)}
# Longer gaps are pauses, and are compared only with each other.
_PAUSE_MS = 6 * _HOUR_MS
_USER_PARTS = 16


def hashed(clicks: pl.DataFrame) -> pl.DataFrame:
    """Each id as a hash. It is null where it names nobody: if it is missing, unknown or shared by many."""
    hashes = []
    for name in HASHED:
        if name in clicks:
            text = pl.col(name).cast(pl.String)
            is_named = ~text.str.contains(SHARED_ID) if name == "user" else text != UNKNOWN
            hashes.append(pl.when(is_named).then(text.hash()).alias(name))
    return clicks.with_columns(hashes)


class Evidence:
    """The sums that the findings need, each as a frame with the column `day`."""

    def __init__(self) -> None:
        self.days, self.tick_ms = 0, _HOUR_MS
        # The columns in which some click has a value, and `impressions` if one of those has a publisher.
        self.inputs: set[str] = set()
        self.parts: defaultdict[str, list[pl.DataFrame]] = defaultdict(list)
        # By a part of the users: a frame for each day, of each click's user, advertiser, time and day.
        self._file, self._clicks = FrameFile(), defaultdict[int, list[Place]](list)

    def __getitem__(self, name: str) -> pl.DataFrame:
        return pl.concat(self.parts[name])

    def by_user(self, least_clicks: int) -> Iterator[pl.DataFrame]:
        """The clicks of the users who have so many, in parts. All at once would take most of the memory."""
        for part in sorted(self._clicks):
            clicks = pl.concat(map(self._file.read, self._clicks[part]))
            yield clicks.filter(pl.len().over("user") >= least_clicks)

    def add_day(self, clicks: pl.DataFrame, impressions: pl.DataFrame | None, start_ms: int) -> None:
        """Take in the next day's valid clicks and its impressions by ad and publisher, both `hashed`.

        Beside its ids a click has `time`, `has_id`, and `converted_ms`, which is null unless it converted.
        """
        self.inputs.update(column.name for column in clicks if column.null_count() < len(clicks))
        cells = clicks.group_by("publisher", "ad").agg(
            clicks=pl.len(),
            with_id=pl.sum("has_id"),
            conversions=pl.count("converted_ms"),
            at_once=(pl.col("converted_ms") <= AT_ONCE_MS).sum(),
        )
        converted = cells.filter(pl.col("conversions") > 0)
        sums = {
            "conversion_rates": _against_elsewhere(cells, "conversions", "with_id"),
            "converted": converted.select("publisher", "ad", trials="conversions", events="at_once"),
            "agent": _main_sources(clicks, "agent"),
            "subnet": _main_sources(clicks, "subnet"),
            "advertisers": clicks.group_by("advertiser").agg(clicks=pl.len().cast(pl.Int64)).drop_nulls(),
            **_users_by_hour(clicks, start_ms),
        }
        if impressions is not None and impressions["publisher"].count():
            self.inputs.add("impressions")
            # A publisher that reports no impression on a day has no CTR on it.
            cells = cells.join(impressions, on="publisher", how="semi")
            cells = impressions.join(cells, on=["publisher", "ad"], how="full", coalesce=True)
            cells = cells.with_columns(pl.col("clicks", "impressions").fill_null(0))
            sums["click_rates"] = _against_elsewhere(cells, "clicks", "impressions")
        for name, frame in sums.items():
            self.parts[name].append(frame.with_columns(day=pl.lit(self.days, pl.Int16)))
        time_of_day = (pl.col("time") - start_ms).cast(pl.Int32)
        kept = clicks.select("user", "advertiser", "time", day=pl.lit(self.days, pl.Int16)).drop_nulls("user")
        for part, some in by_value(kept, kept["user"].to_numpy().view(np.int64) % _USER_PARTS):
            self._clicks[part].append(self._file.write(some))
        # Times that are rounded to seconds, minutes or hours make short gaps equal by themselves.
        while self.tick_ms > 1 and (clicks.select(time_of_day).to_series() % self.tick_ms != 0).any():
            self.tick_ms = {_HOUR_MS: 60_000, 60_000: 1000, 1000: 1}[self.tick_ms]
        self.days += 1


def _against_elsewhere(cells: pl.DataFrame, events: str, trials: str) -> pl.DataFrame:
    """Each publisher's events beside those of the same ads elsewhere, as the sums of Mantel and Haenszel.

    `own / expected` is the ratio of the two rates. An ad that runs nowhere else adds nothing to either.
    """
    all_trials, all_events = pl.sum(trials).over("ad"), pl.sum(events).over("ad")
    share = pl.col(trials) / all_trials
    parts = cells.filter(all_trials > 0).select(
        "publisher",
        events=pl.col(events).cast(pl.Float64),
        trials=pl.col(trials).cast(pl.Float64),
        compared=pl.col(trials) * (1 - share),
        own=pl.col(events) * (1 - share),
        expected=(all_events - pl.col(events)) * share,
        variance=all_events * share * (1 - share),
    )
    return parts.group_by("publisher").sum().filter(pl.col("trials") > 0)


def _main_sources(clicks: pl.DataFrame, field: str) -> pl.DataFrame:
    """The clicks of each publisher's five largest agents or subnets, and all its clicks that have one."""
    counts = clicks.select("publisher", field).drop_nulls().group_by("publisher", field).len("events")
    counts = counts.with_columns(pl.col("events").cast(pl.Int64))
    counts = counts.with_columns(trials=pl.sum("events").over("publisher"))
    return counts.sort("events", field, descending=True).group_by("publisher").head(5)


def _users_by_hour(clicks: pl.DataFrame, start_ms: int) -> dict[str, pl.DataFrame]:
    """The users of each address in each hour in which it has several, and those of all addresses."""
    hour = pl.col("time") - (pl.col("time") - start_ms) % _HOUR_MS
    sums = {"with_id": pl.sum("has_id"), "conversions": pl.count("converted_ms")}
    visits = clicks.drop_nulls(["ip", "user"]).group_by("ip", "user", hour=hour).agg(**sums)
    hours = visits.group_by("ip", "hour").agg(pl.sum(*sums), users=pl.len())
    network = hours.group_by("hour").agg(pl.sum(*sums), everyone=pl.sum("users"))
    return {"hours": hours.filter(pl.col("users") > 1), "network": network}


def _compare_gaps(clicks: pl.DataFrame, tick_ms: int) -> pl.DataFrame:
    """For each user and day, how many gaps between clicks follow another, and how many of those equal it."""
    gap, before = pl.col("gap"), pl.col("before")
    gaps = clicks.sort("user", "time").with_columns(gap=pl.col("time").diff())
    gaps = gaps.with_columns(before=gap.shift()).filter(
        pl.col("user") == pl.col("user").shift(2), (gap > _PAUSE_MS) == (before > _PAUSE_MS)
    )
    # A daily habit is no metronome, so the tolerance stops growing at gaps of two hours.
    difference = pl.when(gap >= 5 * tick_ms).then((gap - before).abs() / (gap + before).clip(1, 4 * _HOUR_MS))
    equal = {name: (difference <= tolerance).sum() for name, (tolerance, _, _) in _RHYTHMS.items()}
    return gaps.group_by("user", "day").agg(**equal, trials=pl.len(), gap_s=gap.median() / 1000)


def never_converts(evidence: Evidence) -> pl.DataFrame:
    days, spread = _against_typical(evidence["conversion_rates"], direction=-1)
    return _stand_out(days, spread, direction=-1, least=pl.col("trials") >= 100)


def too_many_clicks(evidence: Evidence) -> pl.DataFrame:
    days, spread = _against_typical(evidence["click_rates"], direction=1)
    return _stand_out(days, spread, direction=1, least=pl.col("events") >= 50)


def converts_at_once(evidence: Evidence) -> pl.DataFrame:
    """The usual share is the median publisher's: on the same ad or on all, whichever is more, or 2%."""
    cells = evidence["converted"].with_columns(pl.col("events", "trials").cast(pl.Float64))
    share = pl.col("events") / pl.col("trials")
    publishers = cells.group_by("publisher").agg(pl.sum("events", "trials"))
    # The publishers with few conversions count as one.
    publishers = publishers.group_by(pl.when(pl.col("trials") >= 10).then("publisher")).sum()
    overall = publishers.select(share.quantile(0.5, "lower")).item()
    ads = cells.group_by("ad", "publisher").agg(pl.sum("events", "trials"))
    ads = ads.group_by("ad").agg(usual=pl.when(pl.len() > 1).then(share.quantile(0.5, "lower")).otherwise(0))
    expected = (pl.col("trials") * pl.col("usual").clip(max(overall, 0.02))).sum()
    days = cells.join(ads, on="ad", nulls_equal=True)
    days = days.group_by("publisher", "day").agg(pl.sum("events", "trials"), expected=expected)
    days = days.with_columns(compared="trials", own="events", variance="expected")
    return _stand_out(days, _LEAST_SPREAD, direction=1, least=pl.col("events") >= 6)


def one_source(evidence: Evidence, field: str) -> pl.DataFrame:
    """`field` is agent or subnet. The usual share is that of the median publisher's largest source."""
    keys, days = ["publisher", field], evidence[field]
    totals = days.select("publisher", "day", "trials").unique()
    sources = days.group_by(keys).agg(pl.sum("events"), first=pl.min("day"), last=pl.max("day"))
    largest = sources.group_by("publisher").agg(pl.max("events"))
    largest = largest.join(totals.group_by("publisher").agg(pl.sum("trials")), on="publisher")
    shares = largest.filter(pl.col("trials") >= 20).select(pl.col("events") / pl.col("trials")).to_series()
    usual = float(shares.quantile(0.5, "lower") or 1)
    # The share at which the odds are LEAST_RATIO times the usual ones.
    chance = max(0.25, LEAST_RATIO * usual / (LEAST_RATIO * usual + 1 - usual))

    sources = sources.filter(pl.col("events") >= 50).drop("events")
    days = totals.join(sources.select(keys), on="publisher").join(
        days, on=[*keys, "day", "trials"], how="left"
    )
    days = days.with_columns(pl.col("events").fill_null(0))
    runs = _best_run(days, keys, pl.col("events") - max(0.5, chance) * pl.col("trials"))
    spans = pl.concat([_sum_within(days, span, keys) for span in (sources, runs)])
    found = spans.with_columns(seen=pl.col("events") / pl.col("trials"), usual=usual).filter(
        (pl.col("trials") >= 100)
        & (pl.col("seen") > 0.5)
        & (_binomial_z("events", "trials", chance) >= _bar(len(largest) * _runs_of(evidence.days)))
    )
    found = found.unique(keys, keep="first")
    return _with_chart(found, days, keys, pl.col("events") / pl.col("trials"), pl.lit(usual))


one_agent, one_subnet = partial(one_source, field="agent"), partial(one_source, field="subnet")


def crowd(evidence: Evidence) -> pl.DataFrame:
    """A carrier's address is shared at all hours, and others like it are too. So neither test names it."""
    network = evidence["network"]
    rates = network.group_by("day").agg(rate=pl.sum("conversions") / pl.sum("with_id").clip(1))
    hours = evidence["hours"].with_columns(pl.col("users").cast(pl.Float64)).join(rates, on="day")
    expected = (pl.col("with_id") * pl.col("rate")).sum()
    peaks = hours.group_by("ip").agg(
        pl.max("users"), pl.sum("conversions"), expected=expected, hours=pl.len()
    )
    hours = hours.join(peaks.filter(pl.col("users") >= 15), on="ip", how="semi")
    hours = hours.join(network.select("hour", "everyone"), on="hour")
    users, bar = pl.col("users"), _bar(network["everyone"].sum())

    def crowded(hours: pl.DataFrame) -> pl.DataFrame:
        hours = hours.filter(users >= 15, users >= 6 * pl.col("usual"))
        return hours.filter(_poisson_z(hours, "users", "usual", _OWN_SPREAD) >= bar)

    # Against the users that it has in a sixth of all hours, as a campus does, or more in a busy hour.
    rank = max(2, len(network) // 6)
    own = pl.when(pl.len() >= rank).then(users.top_k(rank).min()).otherwise(1).over("ip")
    busy = ((pl.col("everyone") - users) / network["everyone"].median()).clip(1)
    sudden = crowded(hours.with_columns(usual=own * busy, compared_with=pl.lit("in its other hours")))
    sudden = sudden if len(network) > 1 else sudden.clear()

    # Against the third busiest address, or against an unshared one if its clicks fail to convert.
    # One that converts as others do, hour after hour, has real people behind it.
    peaks = peaks.join(sudden, on="ip", how="anti")
    converts = (pl.col("conversions") >= (pl.col("expected") / 2).clip(5)) & (pl.col("hours") >= 3)
    fails = (pl.col("conversions") * LEAST_RATIO < pl.col("expected")) & (
        _poisson_z(peaks, "conversions", "expected", _GUESSED_SPREAD) >= _bar(hours["ip"].n_unique())
    )
    third = pl.when(pl.len() >= 3).then(users.top_k(3).min()).otherwise(1)
    peaks = peaks.with_columns(usual=pl.when(fails).then(1).otherwise(third))
    peaks = peaks.filter(~converts).select("ip", "usual", compared_with=pl.lit("at other addresses"))
    steady = crowded(hours.join(peaks, on="ip"))

    found = pl.concat([sudden, steady], how="diagonal_relaxed").sort("users", "hour")
    found = found.group_by("ip").agg(
        pl.last("usual", "compared_with"), seen=users.last(), first=pl.min("day"), last=pl.max("day")
    )
    days = hours.group_by("ip", "day").agg(users.max()).join(found, on="ip")
    return _with_chart(found, days, ["ip"], users, pl.col("usual"))


def metronome(evidence: Evidence) -> pl.DataFrame:
    """All of a user's days are tried together, and each alone."""
    days = pl.concat(_compare_gaps(clicks, evidence.tick_ms) for clicks in evidence.by_user(10))
    bar, trials = _bar(2 * len(days)), pl.col("trials")
    span = {"gap_s": pl.median("gap_s"), "first": pl.min("day"), "last": pl.max("day")}
    is_regular = pl.any_horizontal(
        (trials >= 8) & (pl.col(name) >= least * trials) & (_binomial_z(name, "trials", chance) >= bar)
        for name, (_, chance, least) in _RHYTHMS.items()
    )
    sums = pl.sum("trials", *_RHYTHMS)
    found = pl.concat([rows.group_by("user").agg(sums, **span) for rows in (days, days.filter(is_regular))])
    found = found.filter(is_regular).unique("user", keep="first")
    others = days.join(found, on="user", how="anti").select((pl.col("loose") / trials).mean())
    # With no other user to measure, the usual share is that of clicks at random times.
    usual = others.item() if others.item() is not None else _RHYTHMS["loose"][0]
    found = found.with_columns(seen=pl.col("loose") / trials, usual=usual)
    return _with_chart(found, days, ["user"], pl.col("loose") / trials, pl.lit(usual))


def keeps_returning(evidence: Evidence) -> pl.DataFrame:
    """A user is compared with the most loyal others, and with what their clicks on other ads explain."""
    keys, days = ["user", "advertiser"], pl.col("seen")
    odds = (pl.col("clicks") / (pl.sum("clicks") - pl.col("clicks"))).clip(None, 3)
    advertisers = evidence["advertisers"].group_by("advertiser").sum().select("advertiser", odds=odds)
    parts, visits, tries = [], [], 0
    for clicks in evidence.by_user(3):
        by_day = clicks.drop_nulls("advertiser").group_by(*keys, "day").len()
        pairs = by_day.group_by(keys).agg(
            pl.sum("len"), seen=pl.len(), first=pl.min("day"), last=pl.max("day")
        )
        pairs = pairs.with_columns(elsewhere=pl.sum("len").over("user") - pl.col("len")).filter(days >= 3)
        pairs = pairs.join(advertisers, on="advertiser").filter(
            days >= 2 * pl.col("elsewhere") * pl.col("odds")
        )
        tries += len(pairs)
        parts.append(
            pairs.filter(
                (days >= LEAST_DAYS) | (days.rank("ordinal", descending=True).over("advertiser") <= 50)
            )
        )
        visits.append(by_day.join(pairs.filter(days >= LEAST_DAYS), on=keys, how="semi"))
    loyal = pl.concat(parts)

    def ranked(rank: int, is_included: pl.Expr) -> int:
        most = loyal.filter(is_included)["seen"].top_k(rank).sort()
        return int(most[0]) if len(most) == rank else 2

    found = loyal.filter(days >= max(LEAST_DAYS, min(12, evidence.days / 2)))
    # A group of users passes for loyal customers sooner, unless they come on most days.
    groups = found.select("advertiser", days >= min(21, 0.7 * evidence.days)).rows()
    most_loyal = {}
    for advertiser, on_most_days in set(groups):
        is_own = pl.col("advertiser") == pl.lit(advertiser, pl.UInt64)
        own_rank, other_rank = (50, 20) if on_most_days else (10, 5)
        most_loyal[advertiser, on_most_days] = max(ranked(own_rank, is_own), ranked(other_rank, ~is_own))
    others = pl.Series([most_loyal[group] for group in groups], dtype=pl.Float64)
    found = found.with_columns(usual=pl.max_horizontal(others, (pl.col("elsewhere") + 2) * pl.col("odds")))
    z = _binomial_z("seen", pl.lit(evidence.days), pl.col("usual") / evidence.days)
    found = found.filter(days >= 1.5 * pl.col("usual"), z >= _bar(tries))
    # The chart counts the days so far.
    usual = pl.col("usual") * (pl.col("day") + 1) / evidence.days
    return _with_chart(
        found, pl.concat(visits).join(found, on=keys), keys, pl.col("day").rank().over(keys), usual
    )


def _against_typical(days: pl.DataFrame, direction: int) -> tuple[pl.DataFrame, float]:
    """Scale `expected` to what the median publisher would have, and measure the spread around that one.

    A fraud that is much of the traffic moves the rate elsewhere, but not the median.
    """
    events, trials = pl.sum("events"), pl.sum("trials")
    rate_of_rest = (events - events.over("publisher")) / (trials - trials.over("publisher"))
    # "Elsewhere" differs for a large publisher, so each is first compared with the whole network.
    days = days.with_columns(scale=(events / trials / rate_of_rest).replace(math.inf, 1).fill_nan(1))
    totals = days.group_by("publisher").agg(
        pl.sum("own"), expected=(pl.col("expected") * pl.col("scale")).sum()
    )
    totals = totals.filter(pl.col("expected") >= 5)
    own = totals["own"].to_numpy() + 0.5
    logs = np.log(own / totals["expected"].to_numpy())
    median, spread = 0.0, _GUESSED_SPREAD
    if len(logs) > 1:
        median = direction * float(np.quantile(direction * logs, 0.5, method="lower"))
        distance = np.abs(logs - (np.median(logs) if len(logs) > 2 else median))
        # Outliers are left out, and so is the part of the variance that small counts explain.
        is_ordinary = distance <= np.clip(3.7 * np.quantile(distance, 0.5, method="lower"), *np.log([4, 10]))
        squares = max(0, (distance**2 - 1 / own)[is_ordinary].sum()) + _GUESS_WEIGHT * _GUESSED_SPREAD**2
        spread = math.sqrt(squares / (is_ordinary.sum() - 1 + _GUESS_WEIGHT))
        spread = min(max(spread, _LEAST_SPREAD), _MOST_SPREAD)
    scale = pl.col("scale") * math.exp(median) if len(logs) > 1 else 1
    return days.with_columns(pl.col("expected", "variance") * scale).drop("scale"), spread


def _stand_out(days: pl.DataFrame, spread: float, *, direction: int, least: pl.Expr) -> pl.DataFrame:
    """The publishers whose rate is far above (1) or below (-1) the expected one, on all days or on a run.

    A run is also held against the publisher's own other days, which differ less than publishers do. So it
    finds fraud that began among honest traffic.
    """
    keys, days = ["publisher"], days.drop_nulls("publisher")
    whole = days.group_by(keys).agg(first=pl.min("day"), last=pl.max("day"))
    whole = _sum_within(days, whole, keys)
    rate, ratio = pl.col("events") / pl.col("trials"), float(LEAST_RATIO) ** direction

    def beyond(value: pl.Expr, other: Any, times: float) -> pl.Expr:
        is_beyond: pl.Expr = value >= other * times if direction > 0 else value * times <= other
        return is_beyond

    def passing(rows: pl.DataFrame, expected: str, spread: Any, tries: float) -> pl.DataFrame:
        z = _poisson_z(rows, "own", expected, spread, pl.col("variance") / pl.col("expected"))
        is_far = beyond(pl.col("own"), pl.col(expected), LEAST_RATIO) & (pl.col(expected) > 0)
        # Another publisher's fraud on the same ads moves `expected`, so the plain rate must stand out too.
        typical = whole.filter(pl.col("expected") >= 1).select(rate.median()).item() or 0
        return rows.filter(least, is_far, z >= _bar(tries), beyond(rate, typical, 1))

    # This is the log of how much likelier a day is at the least ratio than at the expected rate.
    gain = pl.col("own") * math.log(ratio) - pl.col("expected") * (ratio - 1)
    runs = _sum_within(days, _best_run(days, keys, gain), keys).join(whole, on=keys, suffix="_all")
    rest = {name: pl.col(f"{name}_all") - pl.col(name) for name in ("own", "expected", "events", "trials")}
    runs = runs.filter(rest["expected"] >= 1, rest["own"] >= 1, beyond(pl.col("own"), pl.col("expected"), 3))
    runs = runs.filter(beyond(rate, rest["events"] / rest["trials"], 3))
    runs = runs.with_columns(as_before=pl.col("expected") * rest["own"] / rest["expected"])
    own_spread = (_OWN_SPREAD**2 + 1 / rest["own"]).sqrt()
    in_runs = passing(runs, "as_before", own_spread, len(whole) * _runs_of(days["day"].n_unique()))

    found = pl.concat([in_runs.select(whole.columns), passing(whole, "expected", spread, len(whole))])
    usual = pl.col("expected") / pl.col("compared")
    found = found.unique(keys, keep="first").with_columns(seen=rate, usual=usual)
    return _with_chart(found, days, keys, rate, usual.fill_nan(None))


def _best_run(days: pl.DataFrame, keys: list[str], gain: pl.Expr) -> pl.DataFrame:
    """For each key, the `first` and `last` of the consecutive days whose gains add up to most."""
    days = days.sort("day").with_columns(total=gain.cum_sum().over(keys))
    days = days.with_columns(before=pl.col("total").shift(fill_value=0).over(keys))
    days = days.with_columns(lowest=pl.col("before").cum_min().over(keys))
    first = pl.when(pl.col("before") == pl.col("lowest")).then("day").forward_fill().over(keys)
    runs = days.select(*keys, first=first, last="day", gain=pl.col("total") - pl.col("lowest"))
    return runs.sort("gain", "last").unique(keys, keep="last").drop("gain")


def _sum_within(days: pl.DataFrame, spans: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    rows = days.join(spans, on=keys).filter(pl.col("day").is_between("first", "last"))
    return rows.drop("day").group_by(*keys, "first", "last").sum()


def _with_chart(
    found: pl.DataFrame, days: pl.DataFrame, keys: list[str], seen: pl.Expr, usual: pl.Expr
) -> pl.DataFrame:
    days = days.join(found, on=keys, how="semi").sort("day")
    points = days.with_columns(chart=pl.struct("day", seen=seen.round(6), usual=usual.round(6)))
    return found.join(points.group_by(keys).agg("chart"), on=keys)


def _runs_of(days: int) -> int:
    return days * (days + 1) // 2


def _bar(tries: Any) -> float:
    """The z that all of so many honest tries stay under, but for a false alarm (Bonferroni's bound)."""
    return -NormalDist().inv_cdf(FALSE_ALARM / max(1, tries))


def _binomial_z(hits: str, trials: str | pl.Expr, chance: float | pl.Expr) -> pl.Expr:
    """The root of the likelihood-ratio statistic for more hits than chance gives, or 0 for fewer."""
    k = pl.col(hits).cast(pl.Float64)
    n = (pl.col(trials) if isinstance(trials, str) else trials).cast(pl.Float64)
    misses = ((n - k) * ((n - k) / (n - n * chance)).log()).fill_nan(0)
    return pl.when(k > n * chance).then((2 * (k * (k / (n * chance)).log() + misses)).sqrt()).otherwise(0)


def _poisson_z(rows: pl.DataFrame, seen: str, expected: str, spread: Any, dispersion: Any = 1) -> pl.Series:
    """How far each count lies from its expected one, where honest rates are log-normal with that spread.

    The gap is explained partly by an unusual rate and partly by luck. z is that of the likeliest split.
    """
    columns = rows.with_columns(_spread=spread, _dispersion=pl.max_horizontal(dispersion, 1))
    count, mean, sigma, noise = columns.select(seen, expected, "_spread", "_dispersion").to_numpy().T
    mean = np.maximum(mean, 1e-9)
    count = count + np.clip(mean - count, -0.5, 0.5)  # The correction for whole numbers.
    shift = np.maximum(0, np.log(count / mean))
    for _ in range(30):  # Newton's method, for the log of the rate.
        rate = mean * np.exp(shift)
        shift -= ((rate - count) / noise + shift / sigma**2) / (rate / noise + 1 / sigma**2)
    rate = mean * np.exp(shift)
    deviance = 2 * (count * np.log(count / rate) - count + rate) / noise
    return pl.Series(np.sqrt(np.maximum(0, deviance) + (shift / sigma) ** 2)).fill_nan(0)
