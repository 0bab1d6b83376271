"""Warnings about a file that is right, but may not do what its author expects."""

from collections.abc import Collection, Iterator, Sequence

from adflow.engine.days.dates import name_days
from adflow.errors import UserError
from adflow.formats.mapping import Mapping
from adflow.jobs.clicks.rules.kinds import can_see_minutes, passes_empty
from adflow.jobs.clicks.rules.model import Rule, RuleFile
from adflow.jobs.clicks.schema import CLICK
from adflow.settings import Settings


def mapped_fields(settings: Settings) -> set[str]:
    return {field.name for field in Mapping(CLICK, settings).fields}


def warnings_about(
    file: RuleFile, mapped: Collection[str], mapping: str, minute_days: Sequence[str] = ()
) -> list[str]:
    """`mapping` names the setting or the flag that gave the `mapped` fields."""
    warnings = [] if file.rules else ["The file has no rules, so only the blacklist makes a click invalid."]
    for rule in file.rules:
        warnings += [f"The rule {rule.name} {doubt}." for doubt in _doubts(rule, mapped, mapping)]
    if minute_days and (blind := [rule.name for rule in file.rules if not can_see_minutes(rule)]):
        warnings.append(
            f"Some clicks of {name_days(minute_days)} were stored with only their minute, place, user "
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


def require_mapped(rules: Sequence[Rule], settings: Settings) -> None:
    """Raise UserError if an enforced rule would mark more than its author meant, for want of a field."""
    mapping = Mapping(CLICK, settings)
    mapped = {field.name for field in mapping.fields}
    for field, position in zip(mapping.fields, mapping.columns or (), strict=False):
        if position is None:
            mapped.remove(field.name)
    for rule in rules:
        harms = [(test, "every click would pass its where") for test in rule.where if passes_empty(test)]
        harms += [(test, "its unless would spare no click") for test in rule.unless if not passes_empty(test)]
        for test, harm in harms:
            needed = "ip" if test.field == "subnet" else test.field
            if rule.mode == "enforce" and needed not in mapped:
                raise UserError(
                    f"the rule {rule.name} tests {needed}, which {mapping.setting} does not name, so {harm}; "
                    f"map {needed}, or change the rule"
                )
