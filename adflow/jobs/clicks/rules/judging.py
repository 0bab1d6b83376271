"""Shows stored clicks to the rules.

A `match` and a rule that is keyed by user are judged at once, on the user's shard. Any other rule is judged
by the `judge` agent on the shard of its key, which sends the marks back.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from operator import itemgetter
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.state.table import shard_of
from adflow.jobs.clicks import blacklist, channels
from adflow.jobs.clicks.changes import Changes
from adflow.jobs.clicks.click import AD, EXTRAS, TIME, USER, Click, column, id_of, order_key
from adflow.jobs.clicks.rules.kinds import count_clicks
from adflow.jobs.clicks.rules.marks import apply_marks
from adflow.jobs.clicks.rules.model import Rule
from adflow.jobs.clicks.rules.versions import RESENT_RULE, ActiveRule
from adflow.jobs.clicks.rules.windows import Counting, Marks, Sighting, Windows, released_marks
from adflow.jobs.clicks.tables import RULE_MESSAGES, add_to_sums
from adflow.jobs.clicks.user_ads import MINUTE_ONLY

# The sightings or marks in one item of a message. With the longest fields, more would not fit in a record.
_ITEM_CLICKS = 16
# The row of `rule_messages` that counts only the sightings and marks which a new version has led to.
FOR_NEW_RULES = "for new rules"
_FIELDS_OF_FORMAT_1 = {"user", "ad", "province", "city", None}


@dataclass
class Unseen:
    """Stored clicks that some rules have yet to see."""

    clicks: list[Click] = field(default_factory=list)
    # Each click's number among its user's clicks on its ad that day, from 1.
    numbers: list[int] = field(default_factory=list)
    # A user's only click on an ad cannot break a rule by user and ad, so such a rule sees it only once there
    # is a second. These are the first clicks that have a second by now.
    firsts: list[Click] = field(default_factory=list)

    def for_rule(self, rule: Rule) -> tuple[list[Click], list[int]]:
        if not ({"user", "ad"} <= set(rule.by) and (rule.kind == "repeat" or rule.over)):
            return self.clicks, self.numbers
        is_later = [number > 1 for number in self.numbers]
        return (
            [*compress(self.clicks, is_later), *self.firsts],
            [*compress(self.numbers, is_later), *repeat(1, len(self.firsts))],
        )


def show_to_rules(
    changes: Changes, day: str, rules: Iterable[ActiveRule], unseen: Unseen, cause: int = 0
) -> None:
    """`cause` is the version whose coming is the reason for it, or 0 for new clicks."""
    batch, marks = changes.batch, []
    for active in rules:
        rule, counting = active.rule, Counting.of(active.number, active.rule)
        if rule is RESENT_RULE and not any(map(itemgetter(EXTRAS), chain(unseen.clicks, unseen.firsts))):
            continue
        clicks, numbers = _seen_by(active, day, unseen)
        if rule.kind == "match":
            marks.append(Marks(day, active.number, cause, _references(clicks, numbers)))
        elif "user" in rule.by:
            found = count_clicks(
                counting, Windows(batch, day, counting, cause), _sight(rule, clicks, numbers)
            )
            marks.append(Marks(day, active.number, cause, found.marks))
            for group, time_ms, _, _ in found.passed if rule.bans else ():
                blacklist.add_rule_offence(batch, day, group.partition("\t")[0], active, time_ms, cause)
        else:
            sightings = _sight(rule, clicks, numbers)
            owners = [group[:-1] for group, _, _, _ in sightings]
            _send(batch, channels.SIGHTINGS, day, (counting, cause), sightings, owners)
    apply_marks(changes, marks)


def judge_sightings(batch: Batch) -> None:
    """The `judge` agent's work."""
    marks = []
    for day, counted in _received(batch, channels.SIGHTINGS).items():
        for (rule, cause), seen in counted.items():
            counting = Counting(*rule)
            found = count_clicks(counting, Windows(batch, day, counting, cause), seen)
            marks.append(Marks(day, counting.number, cause, found.marks))
    for day, number, cause, references in chain(marks, released_marks(batch)):
        users = [reference.partition("\t")[0] for reference in references]
        _send(batch, channels.MARKS, day, ((number,), cause), references, users)


def received_marks(batch: Batch) -> list[Marks]:
    return [
        Marks(day, number, cause, references)
        for day, marks in _received(batch, channels.MARKS).items()
        for ((number,), cause), references in marks.items()
    ]


def sees_format_1(rule: Rule) -> bool:
    """Whether the rule needs no more of a click than format 1 stored: its minute, place, user and ad."""
    fields = {*rule.by, rule.distinct, *(test.field for test in (*rule.where, *rule.unless))}
    needs_order = rule.kind == "repeat" or rule.void == "excess"
    return fields <= _FIELDS_OF_FORMAT_1 and not needs_order and rule.per_ms % MINUTE_MS == 0


def _seen_by(active: ActiveRule, day: str, unseen: Unseen) -> tuple[list[Click], list[int]]:
    """The clicks that lie within the rule's days and pass its tests, and their numbers."""
    rule = active.rule
    if not (rule.first_day or day) <= day <= (rule.last_day or day):
        return [], []
    clicks, numbers = unseen.for_rule(rule)
    chosen = active.select(clicks) if rule.where or rule.unless else range(len(clicks))
    if not sees_format_1(rule):
        chosen = [index for index in chosen if clicks[index][EXTRAS] is not MINUTE_ONLY]
    if len(chosen) == len(clicks):
        return clicks, numbers
    return [clicks[index] for index in chosen], [numbers[index] for index in chosen]


def _references(clicks: Sequence[Click], numbers: Sequence[int]) -> list[str]:
    return [f"{click[USER]}\t{click[AD]}\t{number}" for click, number in zip(clicks, numbers, strict=True)]


def _sight(rule: Rule, clicks: Sequence[Click], numbers: Sequence[int]) -> list[Sighting]:
    """Leaves out the clicks that lack a value of `by` or of `distinct`."""
    details: Sequence[str | None]
    if rule.distinct:
        details = column(clicks, rule.distinct)
    elif rule.kind == "repeat" or rule.void == "excess":
        # The number decides which of two equal clicks is the earlier.
        details = [f"{order_key(click)}\x01{n:012}" for click, n in zip(clicks, numbers, strict=True)]
    else:
        details = [""] * len(clicks)
    # The group's first part chooses the shard: the user if the rule is by user, and else all the values.
    others = _joined([column(clicks, name) for name in rule.by if name != "user"], len(clicks))
    owners, rests = (column(clicks, "user"), others) if "user" in rule.by else (others, [""] * len(clicks))
    if rule is RESENT_RULE:
        # A click's id tells its copies even where its user's id stands for many people.
        owners = [click[USER] for click in clicks]
        rests = [rest if id_of(click) else None for click, rest in zip(clicks, rests, strict=True)]
    parts = zip(owners, rests, clicks, _references(clicks, numbers), details, strict=True)
    return [
        (f"{owner}\t{rest}", click[TIME], reference, detail)
        for owner, rest, click, reference, detail in parts
        if owner is not None and rest is not None and detail is not None
    ]


def _joined(columns: Sequence[Sequence[Any]], size: int) -> Sequence[str | None]:
    if len(columns) <= 1:
        return columns[0] if columns else [""] * size
    return [None if None in values else "\x1f".join(values) for values in zip(*columns, strict=True)]


def _send(
    batch: Batch, channel: Channel[Any], day: str, head: tuple[Any, int], items: Sequence[Any], ids: list[str]
) -> None:
    """Send each item to the shard of its id, and count it as being on its way."""
    parts: defaultdict[int, list[Any]] = defaultdict(list)
    shards = batch.settings.partitions
    for item, id_ in zip(items, ids, strict=True):
        parts[shard_of(id_, shards)].append(item)
    for shard, part in parts.items():
        runs = [(*head, part[first : first + _ITEM_CLICKS]) for first in range(0, len(part), _ITEM_CLICKS)]
        batch.send(channel, shard, [(list(rule), cause, run) for rule, cause, run in runs], day)
    sent = (len(items), 0)
    add_to_sums(batch, RULE_MESSAGES, {channel.kind: sent, FOR_NEW_RULES: sent if head[1] else (0, 0)})


def _received(batch: Batch, channel: Channel[Any]) -> Mapping[str, Mapping[tuple[Any, int], list[Any]]]:
    """What `_send` sent: by day, and by rule and cause."""
    by_day: defaultdict[str, defaultdict[tuple[Any, int], list[Any]]] = defaultdict(lambda: defaultdict(list))
    count = for_new_rules = 0
    for day, items in batch.received(channel).items():
        for rule, cause, run in items:
            by_day[day][tuple(rule), cause] += run
            count += len(run)
            for_new_rules += len(run) if cause else 0
    add_to_sums(batch, RULE_MESSAGES, {channel.kind: (0, count), FOR_NEW_RULES: (0, for_new_rules)})
    return by_day
