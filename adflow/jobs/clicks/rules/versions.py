"""The rules as a shard uses them: those in force, compiled, and what a click's stored marks mean.

A click's marks are bits, and each version of the rules says which rule a bit stands for. `rulebook.py`
numbers the versions and sends them out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from adflow.engine.batch import Batch
from adflow.engine.state.shard import Shard, View
from adflow.errors import UserError
from adflow.jobs.clicks.rules.file import require_mapped
from adflow.jobs.clicks.rules.kinds import Selector
from adflow.jobs.clicks.rules.model import Mode, Rule, RuleFile
from adflow.jobs.clicks.rules.rulebook import RULES
from adflow.jobs.clicks.rules.rulebook import version_key as version_key
from adflow.jobs.clicks.tables import RULE_VERSIONS
from adflow.jobs.clicks.verdict import ALLOWED, BANNED, CLEAR, Verdict, verdict_of
from adflow.lazy import np

# A click's marks are the bits of one number: a bit for each rule of the file in its order, and then these.
# They are stored. The last says that the audit counts the click as moved by its version.
RESENT_BIT, _BANNED_BIT, _ALLOWED_BIT, MOVED_BIT = (1 << place for place in range(56, 60))
STANDING_BITS = _BANNED_BIT | _ALLOWED_BIT
STANDINGS = {CLEAR: 0, BANNED: _BANNED_BIT, ALLOWED: _ALLOWED_BIT}


class Marking(NamedTuple):
    """What a click's bits mean."""

    # The name and mode of each rule that marks it, in their order.
    rules: tuple[tuple[str, Mode], ...]
    is_resent: bool
    standing: int
    verdict: Verdict

    def gain(self, standing: int) -> int:
        """1 if another standing of its user would restore the click, and -1 if it would take it back."""
        return verdict_of(self.rules, self.is_resent, standing).is_valid - self.verdict.is_valid


@dataclass
class Version:
    """What a verdict needs of the rules. Version 0 has none."""

    number: int = 0
    # The name and mode of each rule by its number, in the file's order. A rule keeps its number from one
    # version to the next for as long as it marks the same clicks. No number is used again.
    rules: Mapping[int, tuple[str, Mode]] = field(default_factory=dict)

    @cached_property
    def bits(self) -> dict[int, int]:
        """By the rule's number."""
        return {number: 1 << place for place, number in enumerate(self.rules)}

    def marking(self, bits: int) -> Marking:
        rules = [rule for number, rule in self.rules.items() if bits & self.bits[number]]
        is_resent = bool(bits & RESENT_BIT)
        standing = BANNED if bits & _BANNED_BIT else ALLOWED if bits & _ALLOWED_BIT else CLEAR
        return Marking(tuple(rules), is_resent, standing, verdict_of(rules, is_resent, standing))


class Versions(dict[int, Version]):
    """By number. Each is read when it is first asked for."""

    def __init__(self, shard: Shard) -> None:
        super().__init__({0: Version()})
        self._table = shard.rows(RULE_VERSIONS)

    def __missing__(self, number: int) -> Version:
        rules = self._table.get(version_key(number))["rules"]
        self[number] = Version(number, {rule["number"]: (rule["name"], rule["mode"]) for rule in rules})
        return self[number]

    def markings(self, versions: np.ndarray, bits: np.ndarray) -> tuple[list[Marking], np.ndarray]:
        """The different markings of some clicks, and the index of each click's among them."""
        markings, which = [self[0].marking(0)], np.zeros(len(bits), np.int64)
        marked = np.flatnonzero(bits)
        for number in np.unique(versions[marked]).tolist():
            at = marked[versions[marked] == number]
            distinct, inverse = np.unique(bits[at], return_inverse=True)
            which[at] = inverse + len(markings)
            markings += map(self[number].marking, distinct.tolist())
        return markings, which

    def carry_over(self, bits: np.ndarray, old: int, new: int) -> np.ndarray:
        """A copy of the bits as another version places them, less those of the rules that have gone."""
        if old == new:
            return bits.copy()
        carried: np.ndarray = bits & (RESENT_BIT | STANDING_BITS)
        for number in self[old].bits.keys() & self[new].bits.keys():
            carried[bits & self[old].bits[number] != 0] |= self[new].bits[number]
        return carried


class ActiveRule(NamedTuple):
    """A rule in force, compiled. The threshold is one too, and has no bit."""

    # The rule's number, as text.
    key: str
    bit: int
    rule: Rule
    sees: Selector


@dataclass
class InForce:
    version: int = 0
    rules: Sequence[ActiveRule] = ()


# Lists can be large, so the shards of one worker share the compiled rules.
_compiled: WeakValueDictionary[tuple[Any, ...], InForce] = WeakValueDictionary()


def version_in_force(view: View) -> int:
    return RULES.number(view)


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
    if has_changed := RULES.take_versions(batch):
        batch.forget("rules")
    return has_changed


def _compile(view: View) -> InForce:
    if not (number := version_in_force(view)):
        return InForce()
    version = view.rows(RULE_VERSIONS).get(version_key(number))
    numbers = [rule["number"] for rule in version["rules"]]
    if compiled := _compiled.get(key := (number, version["digest"], *numbers)):
        return compiled
    rules = enumerate(zip(numbers, RuleFile.unpack(RULES.packed(view, number)).rules, strict=True))
    active = [ActiveRule(str(n), 1 << place, rule, Selector(rule)) for place, (n, rule) in rules]
    return _compiled.setdefault(key, InForce(number, active))
