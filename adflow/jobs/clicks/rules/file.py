"""Reads a rules file and its lists. A wrong file is refused whole, with the line and the fix.

A file that is right, but may not do what its author expects, gets warnings.
"""

import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

from adflow.engine.days.dates import DAY_MS, name_days
from adflow.engine.queries.parameters import read_day
from adflow.errors import UserError
from adflow.formats.cells import has_bad_bytes
from adflow.formats.files.lines import open_text
from adflow.formats.files.opening import name_of, open_parts
from adflow.formats.mapping import Mapping as FieldMapping
from adflow.formats.rejects import quote
from adflow.jobs.clicks.click import CLICK
from adflow.jobs.clicks.rules.conditions import (
    FIELDS,
    MAX_LIST_BYTES,
    MIB,
    Conditions,
    KeyPath,
    ListSource,
    WrongKeyError,
    checked,
    not_one_of,
    read_field,
)
from adflow.jobs.clicks.rules.kinds import can_see_minutes, passes_empty
from adflow.jobs.clicks.rules.model import BLACKLIST, Kind, Mode, Rule, RuleFile, Void
from adflow.settings import Settings

# docs/guide/fraud-rules.md states these limits too.
MAX_FILE_BYTES = MIB
MAX_RULES = 50
MAX_TESTS_IN_RULE = 20
MAX_FIELDS_IN_KEY = 8

# JSON writes a quote or a line end as two bytes.
MAX_REQUEST_BYTES = 2 * (MAX_FILE_BYTES + MAX_LIST_BYTES)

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
_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
_LENGTH = re.compile(r"([0-9]{1,9}) ?(ms|s|m|h)")

_STRING_OR_COMMENT = (
    r'"""(?:[^\\"]|\\.?|"(?!""))*+"{0,5}' r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^\\"\n]|\\.)*+"?' r"|'[^'\n]*+'?|#[^\n]*+"
)  # fmt: skip
_TOKEN = re.compile(_STRING_OR_COMMENT + r"|[][{}\n]", re.DOTALL)
# tomllib's time and memory grow with the square of the number of a key's parts.
_DEEP_KEY = re.compile(r"(?:\.[\w \t-]*+){16}")
_POSITION = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", re.DOTALL)
_SYNTAX_FIXES = {
    "Invalid value": 'text needs straight quotes, as in within = "10s"; a day is 2026-11-17; a flag is true',
    "Expected newline": 'put one key on a line, and text in quotes, as in within = "10s"',
    "Unescaped": "put a pattern or a path in single quotes, as in matches = '\\d+'",
    "Cannot declare": "give each rule a name of its own",
    "Cannot overwrite": "give each key once in a rule; several values go in one list",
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
    stored = stored_lists(in_force) if in_force else {}
    conditions = Conditions(lists if callable(lists) else (lists or {}).get, stored)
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
        if number == MAX_RULES:
            raise WrongKeyError(path, f"a file may have {MAX_RULES} rules; join some, with lists")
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
        first_day=value("from", read_date),
        last_day=value("to", read_date),
        by=value("by", _key_fields, []),
        within_ms=value("within", read_length, 0),
        over=value("over", read_count, 0),
        per_ms=value("per", read_window, 0),
        distinct=value("distinct", read_field),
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
        elif key in FIELDS:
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
    if len(rule.where) + len(rule.unless) > MAX_TESTS_IN_RULE:
        raise WrongKeyError(path, f"a rule may have {MAX_TESTS_IN_RULE} tests; remove some")


def _choice(what: str, choices: Any) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if value not in get_args(choices):
            raise ValueError(not_one_of(value, what, get_args(choices)))
        return value

    return read


def _key_fields(value: Any) -> list[str]:
    fields = value if isinstance(value, list) else [value]
    if not 0 < len(fields) <= MAX_FIELDS_IN_KEY:
        raise ValueError(f'by takes 1 to {MAX_FIELDS_IN_KEY} fields, such as ["user", "ad"]')
    return list(dict.fromkeys(map(read_field, fields)))


def read_length(value: object) -> int:
    """A length of time, in milliseconds."""
    if not (parts := _LENGTH.fullmatch(str(value).strip())):
        raise ValueError(
            f'{quote(str(value))} is not a length; write one such as "500ms", "10s", "5m" or "1h"'
        )
    if (length_ms := int(parts[1]) * _UNIT_MS[parts[2]]) > DAY_MS:
        raise ValueError(f'a rule sees one day at a time, so {parts[0]} is too long; write "24h" at most')
    return length_ms


def read_window(value: object) -> int:
    """The length of a limit's windows in milliseconds, or 0 for the whole day."""
    if value == "day":
        return 0
    if not _LENGTH.fullmatch(str(value).strip()):
        raise ValueError(
            f'{quote(str(value))} is not a window; write "day", or a length such as "10s" or "1h"'
        )
    if not (length_ms := read_length(value)) or DAY_MS % length_ms:
        unit = str(value).strip().lstrip("0123456789 ")
        fitting = (n for n in range(length_ms // _UNIT_MS[unit], 0, -1) if not DAY_MS % (n * _UNIT_MS[unit]))
        raise ValueError(
            f'{value} does not divide 24 hours; use a length that does, such as "{next(fitting, 1)}{unit}"'
        )
    return length_ms


def read_count(value: object) -> int:
    if type(value) is not int or not 0 <= value <= 10**12:
        raise ValueError(f"{quote(str(value))} is not a count; write a whole number from 0, with no quotes")
    return value


def read_date(value: object) -> str:
    return value.isoformat() if type(value) is date else read_day(str(value))


class Source:
    def __init__(self, text: str, name: str) -> None:
        """Raises UserError if the text is not TOML."""
        self.name = name
        if len(text.encode(errors="replace")) > MAX_FILE_BYTES:
            raise UserError(f"{name} is over {MAX_FILE_BYTES // MIB} MiB; move its long lists into files")
        self.text = re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))
        self._check_depth()
        try:
            self.document = tomllib.loads(self.text, parse_float=Decimal)
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise self._syntax_error(error) from None

    def explain(self, error: WrongKeyError) -> UserError:
        return UserError(f"{self.name}, line {self._line_of(error.path, error.item)}: {error}")

    def _check_depth(self) -> None:
        bare = _TOKEN.sub(lambda token: "x" + "\n" * token[0].count("\n"), self.text)
        if deep := _DEEP_KEY.search(bare):
            line = bare.count("\n", 0, deep.start()) + 1
            raise UserError(
                f"{self.name}, line {line}: the key has too many parts; a test is where.FIELD.TEST"
            )

    def _syntax_error(self, error: Exception) -> UserError:
        if not (found := _POSITION.fullmatch(str(error))):
            return UserError(f"{self.name} holds a number that is too long, or lists that nest too deeply")
        line = found[2] or self.text.rstrip().count("\n") + 1
        fixes = (fix for start, fix in _SYNTAX_FIXES.items() if found[1].startswith(start))
        fix = next(fixes, "`adflow rules init` prints a file to start from")
        return UserError(f"{self.name}, line {line}: this is not TOML ({found[1]:.200}); {fix}")

    def _line_of(self, path: KeyPath, item: str) -> int:
        """The first line that writes the key, or as much of its path as any line does."""
        table: KeyPath = ()
        best_depth, best_line = 0, 1
        for line, statement in self._statements():
            written = tomllib.loads(statement)
            if statement.lstrip().startswith("["):
                table, written = _header_keys(written), {}
            for key in reversed(table):
                written = {key: written}
            if (depth := _depth_in(written, path)) > best_depth:
                at = (
                    re.search(rf"""(?<=["'\s,\[]){re.escape(item)}(?=["'\s,\]])""", statement)
                    if item
                    else None
                )
                best_depth, best_line = depth, line + statement.count("\n", 0, at.start() if at else 0)
            if best_depth == len(path):
                break
        return best_line

    def _statements(self) -> Iterator[tuple[int, str]]:
        """Each header, and each key with its value, with the number of its first line."""
        text, start, line, depth = self.text + "\n", 0, 1, 0
        for token in _TOKEN.finditer(text):
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            if token[0] == "\n" and not depth:
                if statement := text[start : token.start()]:
                    yield line, statement
                start, line = token.end(), line + statement.count("\n") + 1


def _header_keys(header: Any) -> KeyPath:
    keys = []
    while header and isinstance(header, dict):
        [(key, header)] = header.items()
        keys.append(key)
    return tuple(keys)


def _depth_in(document: Any, path: KeyPath) -> int:
    for depth, key in enumerate(path):
        if not isinstance(document, dict) or key not in document:
            return depth
        document = document[key]
    return len(path)


def stored_lists(file: RuleFile) -> dict[tuple[str, str, str], Any]:
    """What was read from each list file, by its name and the field and test that use it."""
    tables = Source(file.text, "the rules in force").document.get("rules", {})
    return {
        (name, test.field, test.test): test.argument
        for rule in file.rules
        for part, tests in (("where", rule.where), ("unless", rule.unless))
        for test in tests
        if test.test in ("in", "in_ranges")
        and isinstance(name := tables[rule.name][part][test.field][test.test], str)
    }


def starting_rules() -> str:
    return Path(__file__).with_name("starting.toml").read_text(encoding="utf-8")


def read_rules(path: str) -> tuple[RuleFile, dict[str, str]]:
    """The checked file, and the text of its lists by name. "-" is standard input. Raises UserError."""
    lists: dict[str, str] = {}

    def read_list(name: str) -> str:
        if not (file := list_path(path, name)).is_file():
            raise UserError(
                f'there is no file {name_of(file):.200}; for that one value, write ["{name:.40}"]'
            )
        lists[name] = _read_text(file, MAX_LIST_BYTES)
        return lists[name]

    return parse_rules(_read_text(path, MAX_FILE_BYTES), read_list, name=name_of(path)), lists


def list_path(rules_path: str, name: str) -> Path:
    return Path(rules_path).parent / name


def _read_text(path: str | Path, limit: int) -> str:
    """Reading stops just past the limit, which is enough for the parser to refuse the text."""
    text = ""
    for number, part in enumerate(open_parts(path)):
        if number or part.kind != "text":
            raise UserError(f"{name_of(path)} is not one text file; save it as text or CSV")
        with open_text(part, "utf-8") as (_, file):
            text = file.read(limit + 2)
    if has_bad_bytes(text):
        line = next(at for at, line in enumerate(text.split("\n"), 1) if has_bad_bytes(line))
        raise UserError(f"{name_of(path)}, line {line}: this is not UTF-8 text; save the file as UTF-8")
    return text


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
    mapping = FieldMapping(CLICK, settings)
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
