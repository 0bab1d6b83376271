"""Which clicks a rule sees, and which of those it marks. Nothing else in adflow's agents decides either.

Clicks come in any order, so a new click may mark one that came long ago. It never unmarks one. So a rule that
is shown only some of the day's clicks gives only right marks, and marks depend on the set of clicks alone.
"""

from __future__ import annotations

from collections.abc import Callable

from adflow.engine.days.dates import DAY_MS, MINUTE_MS
from adflow.jobs.clicks.click import MINUTE_ONLY, STANDARD, UNKNOWN, Fields, in_order
from adflow.jobs.clicks.rules.matchers import finder, membership
from adflow.jobs.clicks.rules.model import RESENT, FieldTest, Rule
from adflow.lazy import np, pl

# No day is as long, not even the one on which the clocks go back.
WHOLE_DAY_MS = 3 * DAY_MS // 2
RESENT_RULE = Rule(RESENT, "repeat", by=("user", "ad", "id"), within_ms=WHOLE_DAY_MS)


def marks(rule: Rule, day_start_ms: int) -> pl.Expr:
    """Whether the rule marks a click, among the clicks that it sees, the earliest first."""
    if rule.kind == "match":
        return pl.lit(True)
    if rule.kind == "repeat":
        return pl.col("time").diff().over(rule.by) <= rule.within_ms
    group = [*rule.by, window(rule, day_start_ms)]
    if rule.void == "excess":
        return pl.int_range(pl.len()).over(group) >= rule.over
    if rule.distinct:
        return pl.col(rule.distinct).n_unique().over(group) > rule.over
    return pl.len().over(group) > rule.over


def window(rule: Rule, day_start_ms: int) -> pl.Expr:
    """A limit's windows are fixed, and counted from the day's start."""
    return ((pl.col("time") - day_start_ms) // (rule.per_ms or WHOLE_DAY_MS)).alias("window")


def marked(rule: Rule, seen: pl.DataFrame, day_start_ms: int) -> pl.DataFrame:
    return (in_order(seen) if needs_order(rule) else seen).filter(marks(rule, day_start_ms))


def needs_order(rule: Rule) -> bool:
    return rule.kind == "repeat" or rule.void == "excess"


def counted_fields(rule: Rule) -> list[str]:
    return [*rule.by, rule.distinct] if rule.distinct else list(rule.by)


def read_fields(rule: Rule) -> list[str]:
    return counted_fields(rule) + [test.field for test in (*rule.where, *rule.unless)]


def can_see_minutes(rule: Rule) -> bool:
    """Whether the rule can judge a click of which only the minute, place, user and ad are known."""
    return set(read_fields(rule)) <= set(STANDARD) and not needs_order(rule) and rule.per_ms % MINUTE_MS == 0


class Selector:
    """Says of each click whether a rule sees it. Keep one, since making it compiles the rule's tests."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._tests = [(test, _compile(test), True) for test in rule.where]
        self._tests += [(test, _compile(test), False) for test in rule.unless]

    def __call__(self, fields: Fields) -> np.ndarray:
        is_seen = np.ones(len(fields.clicks), bool)
        for field in counted_fields(self._rule):
            if fields[field].has_nulls():
                is_seen &= fields[field].is_not_null().to_numpy()
        if MINUTE_ONLY in fields.clicks and not can_see_minutes(self._rule):
            is_seen &= fields[MINUTE_ONLY].is_null().to_numpy()
        for test, passes, must_pass in self._tests:
            values = fields[test.field]
            if test.test == "missing":
                passed = values.is_null() == test.argument
            else:
                passing = pl.Series(filter(passes, values.drop_nulls().unique().to_list()), dtype=pl.String)
                passed = values.is_in(passing.implode()).fill_null(passes_empty(test))
            is_seen &= passed.to_numpy() == must_pass
        return is_seen


def passes_empty(test: FieldTest) -> bool:
    if test.test == "in":
        # Reports show these as `unknown` where they are empty, so a list may name them so.
        return test.field in ("province", "city", "publisher") and UNKNOWN in test.argument
    return test.test == "missing" and bool(test.argument)


def _compile(test: FieldTest) -> Callable[[str], bool]:
    """The test of one value."""
    argument = test.argument
    match test.test:
        case "missing":
            return lambda value: not argument
        case "in":
            return frozenset(argument).__contains__
        case "in_ranges":
            return membership(argument)
        case "matches":
            return finder(argument)
        case "known_bot":
            is_bot = finder(argument["patterns"])
            return lambda agent: is_bot(agent) == argument["is_bot"]
