"""The versions of the rules, as each shard knows them. `rulebook.py` numbers them and sends them out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from adflow.engine.batch import Batch
from adflow.engine.days.dates import DAY_MS
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key
from adflow.errors import UserError
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.click import Click
from adflow.jobs.clicks.rules.model import RESENT, Mode, Rule, RuleFile
from adflow.jobs.clicks.rules.selection import require_mapped, selector
from adflow.jobs.clicks.tables import RULE_VERSIONS, RULES_IN_FORCE
from adflow.jobs.clicks.verdict import Verdict, verdict_of

_VERSION_KEY = "version"
# The built-in rule comes after those of any file, and has a number that none of them has.
_RESENT_NUMBER = 0
# A day can have more than 24 hours.
RESENT_RULE = Rule(RESENT, "repeat", by=("user", "ad", "id"), within_ms=2 * DAY_MS)


@dataclass
class Version:
    """What a verdict needs of the rules. Version 0 has only the built-in one."""

    number: int = 0
    # The name and mode of each rule by its number, in the file's order. A rule keeps its number from one
    # version to the next for as long as it marks the same clicks. No number is used again.
    rules: Mapping[int, tuple[str, Mode]] = field(default_factory=dict)
    _verdicts: dict[tuple[int, ...], Verdict] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rules = {**self.rules, _RESENT_NUMBER: (RESENT, "enforce")}

    def verdict(self, marks: Sequence[int] | None, standing: int) -> Verdict:
        """`marks` are the numbers of the rules that have marked the click."""
        if (key := (standing, *(marks or ()))) not in self._verdicts:
            marked = [rule for number, rule in self.rules.items() if number in key[1:]]
            self._verdicts[key] = verdict_of(marked, standing)
        return self._verdicts[key]


class Versions(dict[int, Version]):
    """By number. Each is read when it is first asked for."""

    def __init__(self, view: View) -> None:
        super().__init__({0: Version()})
        self._table = view.rows(RULE_VERSIONS)

    def __missing__(self, number: int) -> Version:
        rules = self._table.get(version_key(number))["rules"]
        self[number] = Version(number, {rule["number"]: (rule["name"], rule["mode"]) for rule in rules})
        return self[number]


class ActiveRule(NamedTuple):
    number: int
    rule: Rule
    # Gives the indexes of the clicks that pass `where` and `unless`.
    select: Callable[[Sequence[Click]], Sequence[int]]


@dataclass
class InForce:
    version: int = 0
    rules: Sequence[ActiveRule] = ()

    def __post_init__(self) -> None:
        self.rules = [*self.rules, ActiveRule(_RESENT_NUMBER, RESENT_RULE, selector(RESENT_RULE))]


# Lists can be large, so the shards of one worker share the compiled rules.
_compiled: WeakValueDictionary[tuple[Any, ...], InForce] = WeakValueDictionary()


def version_key(number: int) -> str:
    return f"{number:06}"


def version_in_force(view: View) -> int:
    return int(view.rows(RULES_IN_FORCE).get(_VERSION_KEY, 0))


def file_in_force(view: View) -> RuleFile:
    parts = [text for _, text in view.rows(RULES_IN_FORCE).scan(version_key(version_in_force(view)))]
    return RuleFile.unpack("".join(parts)) if parts else RuleFile("", ())


def in_force(batch: Batch) -> InForce:
    """Raises UserError if this worker's mapping lacks a field that the rules cannot do without."""

    def load() -> InForce:
        compiled = _compile(batch)
        try:
            require_mapped([active.rule for active in compiled.rules], batch.settings)
        except UserError as error:
            raise UserError(f"{error} with `adflow rules apply` while a worker still maps it") from None
        return compiled

    return batch.remember("rules", load)


def take_versions(batch: Batch) -> bool:
    """Store what `rulebook` has sent. Gives whether another version has come into force."""
    table = batch.rows(RULES_IN_FORCE)
    for number, index, text in batch.received(channels.VERSION_PARTS).get("", ()):
        table.put(join_key(version_key(number), f"{index:04}"), text)
    versions = batch.received(channels.VERSIONS).get("", ())
    for version in versions:
        table.update({key: None for key, _ in table.scan(version_key(version_in_force(batch)))})
        table.put(_VERSION_KEY, version["version"])
        batch.rows(RULE_VERSIONS).put(version_key(version["version"]), version)
        batch.forget("rules")
    return bool(versions)


def _compile(view: View) -> InForce:
    if not (number := version_in_force(view)):
        return InForce()
    version = view.rows(RULE_VERSIONS).get(version_key(number))
    numbers = [rule["number"] for rule in version["rules"]]
    if compiled := _compiled.get(key := (number, version["digest"], *numbers)):
        return compiled
    rules = zip(numbers, file_in_force(view).rules, strict=True)
    return _compiled.setdefault(
        key, InForce(number, [ActiveRule(n, rule, selector(rule)) for n, rule in rules])
    )
