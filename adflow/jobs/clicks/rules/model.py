"""What a rules file means, once it has been read and checked."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal, NamedTuple, Self
from zlib import compress, decompress

import orjson

Kind = Literal["match", "repeat", "limit"]
Mode = Literal["enforce", "shadow"]
Void = Literal["window", "excess", "ban"]

# The reason of an invalid click that no enforced rule marks. No rule may have this name.
BLACKLIST = "blacklist"
# The reason of a later copy of a click, and the name of the built-in rule that finds those.
RESENT = "resent"


class FieldTest(NamedTuple):
    """One line of a rule's `where` or `unless`."""

    field: str
    test: Literal["in", "in_ranges", "matches", "known_bot", "missing"]
    # A JSON value that holds all that the test needs, with any list read from its file.
    argument: Any


@dataclass(frozen=True)
class Rule:
    name: str
    kind: Kind
    mode: Mode = "enforce"
    where: Sequence[FieldTest] = ()
    unless: Sequence[FieldTest] = ()
    first_day: str | None = None
    last_day: str | None = None
    by: Sequence[str] = ()
    within_ms: int = 0
    over: int = 0
    # The length of a limit's windows, or 0 for the whole day.
    per_ms: int = 0
    distinct: str | None = None
    void: Void = "window"

    @property
    def bans(self) -> bool:
        return self.void == "ban" and self.mode == "enforce"

    @property
    def is_rekeyed(self) -> bool:
        """Whether it counts by something other than the user, and so cannot be judged on the user's shard."""
        return bool(self.by) and "user" not in self.by

    def covers(self, day: str) -> bool:
        return (self.first_day or day) <= day <= (self.last_day or day)

    @cached_property
    def digest(self) -> str:
        """Equal for rules that mark the same clicks and ban the same users, under the same name."""
        return digest_of(_as_dict(self) | {"mode": self.bans})


@dataclass(frozen=True)
class RuleFile:
    text: str
    # In the file's order.
    rules: Sequence[Rule]

    @cached_property
    def digest(self) -> str:
        """Equal for files that differ only in their comments and spelling."""
        return digest_of([(rule.digest, rule.mode) for rule in self.rules])

    def pack(self) -> str:
        """The file and its lists, for Kafka and the tables."""
        return to_stored({"text": self.text, "rules": [_as_dict(rule) for rule in self.rules]})

    @classmethod
    def unpack(cls, packed: str) -> Self:
        stored = from_stored(packed)
        for rule in stored["rules"]:
            rule |= {part: [FieldTest(*test) for test in rule[part]] for part in ("where", "unless")}
        return cls(stored["text"], [Rule(**rule) for rule in stored["rules"]])


def _as_dict(rule: Rule) -> dict[str, Any]:
    return {field.name: getattr(rule, field.name) for field in fields(rule)}


def digest_of(value: Any) -> str:
    return sha256(_as_json(value)).hexdigest()[:32]


def to_stored(value: Any) -> str:
    """A JSON value as compressed text. This is a stored format."""
    return b64encode(compress(_as_json(value), 1)).decode()


def from_stored(text: str) -> Any:
    return orjson.loads(decompress(b64decode(text)))


def _as_json(value: Any) -> bytes:
    return orjson.dumps(value, default=list, option=orjson.OPT_SORT_KEYS)
