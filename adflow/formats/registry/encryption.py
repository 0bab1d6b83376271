"""Finds the mapped fields that a schema's rules encrypt. Ciphertext must not be counted as a value."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from adflow.errors import UnavailableError
from adflow.formats.paths import fold
from adflow.formats.records import Layout
from adflow.formats.rejects import quote


class Member(NamedTuple):
    """A field of a record, in any of the three kinds of schema."""

    name: str
    # The name by which a schema's metadata gives tags to it.
    full_name: str
    tags: Sequence[str]
    # Its type, in the form that the function which listed it takes.
    kind: Any


# Lists the fields of a type, looking through unions, arrays and maps. A plain type has none.
Members = Callable[[Any], Iterator[Member]]


def encrypting_rules(answer: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those rules in the registry's answer that encrypt fields or the whole value."""
    rule_set = answer.get("ruleSet") or {}
    rules = [*(rule_set.get("domainRules") or ()), *(rule_set.get("encodingRules") or ())]
    return [
        rule for rule in rules if str(rule.get("type")).startswith("ENCRYPT") and not rule.get("disabled")
    ]


class Encryption:
    """Judges one schema by the registry's answer for it. Raises UnavailableError, which pauses the job."""

    def __init__(self, name: str, answer: Mapping[str, Any], layout: Layout) -> None:
        self._name = name
        self._layout = layout
        self._rules = encrypting_rules(answer)
        self._tags: dict[str, list[str]] = (answer.get("metadata") or {}).get("tags") or {}
        if any(rule["type"] == "ENCRYPT_PAYLOAD" for rule in self._rules):
            raise self._refusal("the whole value")

    def check(self, root: Any, members: Members) -> None:
        for path in self._paths() if self._rules else ():
            kinds, steps = [root], _steps(path)
            while steps:
                inside = [member for kind in kinds for member in members(kind)]
                found = [each for each in inside if _steps(each.name) == steps[: len(_steps(each.name))]]
                for member in found:
                    if self._is_tagged(member) and not any(members(member.kind)):
                        raise self._refusal(f"the field {quote(member.name, 100)}")
                if not found and kinds[0] is root:
                    break
                # A step that names no field is an index or a map's key.
                kinds = [member.kind for member in found] or kinds
                steps = steps[len(_steps(found[0].name)) if found else 1 :]

    def _paths(self) -> Iterator[str]:
        """Every path that the mapping may read."""
        mapping = self._layout.parser.mapping
        inside = f"{mapping.unwrap.text}." if mapping.unwrap else ""
        yield from mapping.where
        for index, (field, path) in enumerate(zip(mapping.fields, mapping.paths, strict=True)):
            aliases = () if index in mapping.own_names else field.aliases
            for text in (*path.text.split("+"), *aliases):
                yield inside + text
        mapped = {field.name for field in mapping.fields}
        for field in self._layout.schema.further:
            if field.name not in mapped:
                yield from (inside + alias for alias in field.aliases)

    def _is_tagged(self, member: Member) -> bool:
        tags = set(member.tags)
        for pattern, more in self._tags.items():
            if _matches(member.full_name, pattern):
                tags.update(more)
        return any(not rule.get("tags") or tags.intersection(rule["tags"]) for rule in self._rules)

    def _refusal(self, what: str) -> UnavailableError:
        return UnavailableError(
            f"an ENCRYPT rule of {self._name} covers {what}, which adflow reads and cannot decrypt; "
            "map a field that is not encrypted, or read a decrypted copy of the topic"
        )


def json_members(documents: Mapping[str, Any]) -> Members:
    """For a JSON Schema, which is the document "". A type is a document's name, a part of it, and a path."""

    def members(kind: Any, seen: frozenset[str] = frozenset()) -> Iterator[Member]:
        document, part, path = kind
        if not isinstance(part, dict):
            return
        for name, inner in part.get("properties", {}).items():
            tags = inner.get("confluent:tags", ()) if isinstance(inner, dict) else ()
            yield Member(name, f"{path}.{name}", tags, (document, inner, f"{path}.{name}"))
        choices = [choice for key in ("allOf", "anyOf", "oneOf") for choice in part.get(key, ())]
        for inner in (*choices, part.get("items"), part.get("additionalProperties")):
            yield from members((document, inner, path), seen)
        if (reference := part.get("$ref")) and reference not in seen:
            other, _, pointer = reference.partition("#")
            target = documents.get(other or document, {})
            for key in pointer.split("/")[1:]:
                target = target.get(key, {})
            yield from members((other or document, target, path), seen | {reference})

    return members


def _steps(path: str) -> list[str]:
    return [fold(step) for step in path.partition("?")[0].split(".")]


def _matches(name: str, pattern: str) -> bool:
    """Confluent's wildcards: * and ? stay within one part of a dotted name, and ** does not."""
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**.*", "**"))
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)
