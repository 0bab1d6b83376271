"""Warnings about a file that is right, but may not do what its author expects."""

from collections.abc import Collection, Iterator, Sequence

from adflow.engine.days.dates import name_days
from adflow.formats.mapping import Mapping
from adflow.jobs.clicks.rules.judging import sees_format_1
from adflow.jobs.clicks.rules.model import Rule, RuleFile
from adflow.jobs.clicks.schema import CLICK
from adflow.settings import Settings


def mapped_fields(settings: Settings) -> set[str]:
    return {field.name for field in Mapping(CLICK, settings).fields}


def warnings_about(
    file: RuleFile, mapped: Collection[str], mapping: str, format_1_days: Sequence[str] = ()
) -> list[str]:
    """`mapping` names the setting or the flag that gave the `mapped` fields."""
    warnings = [] if file.rules else ["The file has no rules, so only the blacklist makes a click invalid."]
    for rule in file.rules:
        warnings += [f"The rule {rule.name} {doubt}." for doubt in _doubts(rule, mapped, mapping)]
    if format_1_days and (blind := [rule.name for rule in file.rules if not sees_format_1(rule)]):
        warnings.append(
            f"Release 1 stored some clicks of {name_days(format_1_days)} with only their minute, place, user "
            f"and ad. These rules need more, and do not see those clicks: {', '.join(blind)}."
        )
    return warnings


def _doubts(rule: Rule, mapped: Collection[str], mapping: str) -> Iterator[str]:
    tests = [*rule.where, *rule.unless]
    needed = {*rule.by, *(test.field for test in tests), rule.distinct or "user"}
    if lacking := sorted({"ip" if field == "subnet" else field for field in needed}.difference(mapped)):
        yield f"needs {' and '.join(lacking)}, which {mapping} does not name; a click may have no value there"
    if rule.kind == "match" and not tests:
        yield "has no test, so it marks every click of its days"
    if rule.distinct in rule.by:
        yield f"counts distinct values of {rule.distinct}, which is in by, so a window has only one"
    for field, test, argument in tests:
        if test in ("in", "matches", "in_ranges") and not any(
            argument.values() if test == "in_ranges" else argument
        ):
            yield f"has an empty list for {field}.{test}, which no click passes"
