"""A rules file and its lists to a `RuleFile`. A wrong file is refused whole, with the line and the fix."""

import re
from collections.abc import Callable, Mapping
from typing import Any, get_args

from adflow.formats.rejects import quote
from adflow.jobs.clicks.rules import limits, values
from adflow.jobs.clicks.rules.conditions import Conditions, ListSource, checked
from adflow.jobs.clicks.rules.model import BLACKLIST, Kind, Mode, Rule, RuleFile, Void
from adflow.jobs.clicks.rules.source import KeyPath, Source, WrongKeyError, not_one_of

# A name becomes a reason in tables, a label of a metric and a part of a URL.
_NAME = re.compile(r"[^\W_][\w-]{0,63}")
_RESERVED_NAMES = (BLACKLIST, "resent", "valid")
_COMMON_KEYS = ("kind", "mode", "where", "unless", "from", "to")
# Each kind's own keys. One that is required has an example.
_OWN_KEYS: dict[str, dict[str, str | None]] = {
    "match": {},
    "repeat": {"by": '["user", "ad"]', "within": '"10s"'},
    "limit": {"by": '["user"]', "over": "20", "per": '"1m"', "distinct": None, "void": None},
}


def parse_rules(
    text: str,
    lists: Mapping[str, str] | ListSource | None = None,
    *,
    name: str = "the rules",
    in_force: RuleFile | None = None,
) -> RuleFile:
    """`lists` has the text of each list. One that it lacks is taken from `in_force`. Raises UserError."""
    source = Source(text, name)
    conditions = Conditions(lists if callable(lists) else (lists or {}).get, in_force)
    try:
        tables = _rule_tables(source.document)
        return RuleFile(source.text, [_rule(("rules", key), tables[key], conditions) for key in tables])
    except WrongKeyError as error:
        raise source.explain(error) from None


def _rule_tables(document: dict[str, Any]) -> dict[str, Any]:
    for key, value in document.items():
        if key != "rules" or not isinstance(value, dict):
            raise WrongKeyError((key,), "each rule stands under a header of the form [rules.NAME]")
    tables: dict[str, Any] = document.get("rules", {})
    for number, (name, table) in enumerate(tables.items()):
        path = ("rules", name)
        if not isinstance(table, dict):
            raise WrongKeyError(path, "each rule stands under a header of the form [rules.NAME]")
        if not _NAME.fullmatch(name):
            problem = "use up to 64 letters, digits, _ and -, and start with a letter or a digit"
            raise WrongKeyError(path, f"{quote(name)} cannot name a rule; {problem}")
        if name.lower() in _RESERVED_NAMES:
            raise WrongKeyError(path, f"{name} is a verdict of adflow's own; give the rule another name")
        if number == limits.MAX_RULES:
            raise WrongKeyError(path, f"a file may have {limits.MAX_RULES} rules; join some, with lists")
    return tables


def _rule(path: KeyPath, table: dict[str, Any], conditions: Conditions) -> Rule:
    def value(key: str, read: Callable[[Any], Any], default: Any = None) -> Any:
        return checked((*path, key), read, table[key]) if key in table else default

    kind = value("kind", _choice("a kind", Kind))
    _check_keys(path, table, kind)
    rule = Rule(
        name=path[-1],
        kind=kind,
        mode=value("mode", _choice("a mode", Mode), "enforce"),
        first_day=value("from", values.read_date),
        last_day=value("to", values.read_date),
        by=value("by", _key_fields, []),
        within_ms=value("within", values.read_length, 0),
        over=value("over", values.read_count, 0),
        per_ms=value("per", values.read_window, 0),
        distinct=value("distinct", values.read_field),
        void=value("void", _choice("a choice of void", Void), "window"),
        where=conditions.read((*path, "where"), table.get("where", {})),
        unless=conditions.read((*path, "unless"), table.get("unless", {})),
    )
    _check_together(path, rule)
    return rule


def _check_keys(path: KeyPath, table: dict[str, Any], kind: str | None) -> None:
    own = _OWN_KEYS[kind] if kind else _OWN_KEYS["repeat"] | _OWN_KEYS["limit"]
    for key in table:
        if key in _COMMON_KEYS or key in own:
            continue
        if kinds := [name for name, keys in _OWN_KEYS.items() if key in keys]:
            problem = f'a {kind} rule has no {key}; remove it, or write kind = "{kinds[0]}"'
        elif key in values.FIELDS:
            problem = f"a test starts with where or unless, as in where.{key}.in"
        else:
            problem = not_one_of(key, "a key of a rule", (*_COMMON_KEYS, *own))
        raise WrongKeyError((*path, key), problem)
    if not kind:
        raise WrongKeyError(path, f'the rule {path[-1]} has no kind; add kind = "match", "repeat" or "limit"')
    for key, example in own.items():
        if example and key not in table:
            raise WrongKeyError(path, f"the {kind} rule {path[-1]} has no {key}; add, say, {key} = {example}")


def _check_together(path: KeyPath, rule: Rule) -> None:
    if rule.void == "ban" and "user" not in rule.by:
        raise WrongKeyError((*path, "void"), 'only a user can be banned; add "user" to by, or remove void')
    if rule.void == "excess" and rule.distinct:
        raise WrongKeyError(
            (*path, "void"), "excess counts clicks, not distinct values; remove void or distinct"
        )
    if rule.first_day and rule.last_day and rule.first_day > rule.last_day:
        raise WrongKeyError((*path, "to"), f"{rule.last_day} is before from, {rule.first_day}; swap them")
    if len(rule.where) + len(rule.unless) > limits.MAX_TESTS_IN_RULE:
        raise WrongKeyError(path, f"a rule may have {limits.MAX_TESTS_IN_RULE} tests; remove some")


def _choice(what: str, choices: Any) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if value not in get_args(choices):
            raise ValueError(not_one_of(value, what, get_args(choices)))
        return value

    return read


def _key_fields(value: Any) -> list[str]:
    fields = value if isinstance(value, list) else [value]
    if not 0 < len(fields) <= limits.MAX_FIELDS_IN_KEY:
        raise ValueError(f'by takes 1 to {limits.MAX_FIELDS_IN_KEY} fields, such as ["user", "ad"]')
    return list(dict.fromkeys(map(values.read_field, fields)))
