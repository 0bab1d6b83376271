"""Which clicks pass a rule's `where` and `unless`."""

from collections.abc import Callable, Sequence
from itertools import compress

from adflow.jobs.clicks.click import UNKNOWN, Click, column
from adflow.jobs.clicks.rules.model import FieldTest, Rule
from adflow.jobs.clicks.rules.patterns import finder
from adflow.jobs.clicks.rules.ranges import membership

# Says of each value in a column whether it passes a test. An empty field's value is None.
ColumnTest = Callable[[list[str | None]], list[bool]]


def selector(rule: Rule) -> Callable[[Sequence[Click]], Sequence[int]]:
    """A function that gives the indexes of the clicks that pass. Keep it: making one compiles the tests."""
    steps = [(test.field, _compile(test), True) for test in rule.where]
    steps += [(test.field, _compile(test), False) for test in rule.unless]

    def select(clicks: Sequence[Click]) -> Sequence[int]:
        indexes: Sequence[int] = range(len(clicks))
        for field, test, must_pass in steps:
            passed = test(column(clicks, field))
            kept = passed if must_pass else [not each for each in passed]
            indexes, clicks = list(compress(indexes, kept)), list(compress(clicks, kept))
        return indexes

    return select


def _compile(test: FieldTest) -> ColumnTest:
    argument = test.argument
    match test.test:
        case "missing":
            empty = UNKNOWN if test.field in ("province", "city") else None
            return lambda values: [(value == empty) == argument for value in values]
        case "in":
            listed = frozenset(argument)
            return lambda values: [value in listed for value in values]
        case "in_ranges":
            return _by_distinct_value(membership(argument))
        case "matches":
            return _by_distinct_value(finder(argument))
        case "known_bot":
            is_bot = finder(argument["patterns"])
            return _by_distinct_value(lambda agent: is_bot(agent) == argument["is_bot"])


def _by_distinct_value(passes: Callable[[str], bool]) -> ColumnTest:
    def test(values: list[str | None]) -> list[bool]:
        passing = {value for value in set(values) if value is not None and passes(value)}
        return [value in passing for value in values]

    return test
