"""Which clicks pass a rule's `where` and `unless`."""

from collections.abc import Callable, Sequence
from itertools import compress

from adflow.errors import UserError
from adflow.formats.mapping import Mapping
from adflow.jobs.clicks.click import UNKNOWN, Click, column
from adflow.jobs.clicks.rules.model import FieldTest, Rule
from adflow.jobs.clicks.rules.patterns import finder
from adflow.jobs.clicks.rules.ranges import membership
from adflow.jobs.clicks.schema import CLICK
from adflow.settings import Settings

# Says of each value in a column whether it passes a test. An empty field's value is None.
_SHOWN_AS_UNKNOWN = ("province", "city", "publisher")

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


def require_mapped(rules: Sequence[Rule], settings: Settings) -> None:
    """Raise UserError if an enforced rule would mark more than its author meant, for want of a field."""
    mapping = Mapping(CLICK, settings)
    mapped = {field.name for field in mapping.fields}
    for field, position in zip(mapping.fields, mapping.columns or (), strict=False):
        if position is None:
            mapped.remove(field.name)
    for rule in rules:
        harms = [(test, "every click would pass its where") for test in rule.where if _passes_empty(test)]
        harms += [
            (test, "its unless would spare no click") for test in rule.unless if not _passes_empty(test)
        ]
        for test, harm in harms:
            needed = "ip" if test.field == "subnet" else test.field
            if rule.mode == "enforce" and needed not in mapped:
                raise UserError(
                    f"the rule {rule.name} tests {needed}, which {mapping.setting} does not name, so {harm}; "
                    f"map {needed}, or change the rule"
                )


def _passes_empty(test: FieldTest) -> bool:
    if test.test == "in":
        return test.field in _SHOWN_AS_UNKNOWN and UNKNOWN in test.argument
    return test.test == "missing" and bool(test.argument)


def _compile(test: FieldTest) -> ColumnTest:
    argument = test.argument
    match test.test:
        case "missing":
            return lambda values: [(value is None) == argument for value in values]
        case "in":
            listed = frozenset([*argument, None] if _passes_empty(test) else argument)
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
