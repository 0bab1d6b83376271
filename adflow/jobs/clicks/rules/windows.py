"""What a `repeat` or a `limit` remembers between batches. No row grows with the clicks of a window."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

from adflow.engine.batch import Batch
from adflow.engine.days.dates import DAY_MS, start_of
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.click import backwards
from adflow.jobs.clicks.rules.model import Rule
from adflow.jobs.clicks.tables import RELEASED_WINDOWS, RULE_WINDOWS

# A click as a rule sees it: (its group, its time, its reference, a detail). A group is two parts of a key,
# made of the `by` values. The detail is the value of `distinct`, or the click's place in the order of clicks.
Sighting = tuple[str, int, str, str]

# A window's row is [its count, the references of its newest clicks, the pages that hold the older ones].
_PAGE_CLICKS = 32


class Counting(NamedTuple):
    """The part of a rule that counts. It travels with the clicks, so any shard can count by it."""

    number: int
    kind: str
    # `within`, or `per`, where 0 is the whole day.
    length_ms: int
    over: int
    is_distinct: bool
    void: str

    @classmethod
    def of(cls, number: int, rule: Rule) -> Self:
        length_ms = rule.within_ms if rule.kind == "repeat" else rule.per_ms
        return cls(number, rule.kind, length_ms, rule.over, rule.distinct is not None, rule.void)


class Marks(NamedTuple):
    day: str
    rule: int
    # The version whose coming has led to these marks, or 0 if new clicks have.
    cause: int
    references: Sequence[str]


@dataclass(slots=True)
class Slot:
    """One group's clicks in one stretch of time, for a `repeat`."""

    first_ms: int
    first_order: str
    # The reference of the first click, until it is marked.
    unmarked: str | None
    last_ms: int


class Windows:
    """One rule's windows on one day, for one batch."""

    def __init__(self, batch: Batch, day: str, rule: Counting, cause: int) -> None:
        self._batch, self._day, self._rule, self._cause = batch, day, rule, cause
        self._table = batch.rows(RULE_WINDOWS)
        self._rows: dict[str, Any] = {}
        self._changed: dict[str, Any] = {}

    def keys_of(self, seen: Sequence[Sighting], shift: int = 0) -> list[str]:
        """The key of each click's window, or of the window `shift` after it."""
        day, rule = self._day, self._rule
        # A day can have more than 24 hours.
        length_ms = rule.length_ms or (1 if rule.kind == "repeat" else 2 * DAY_MS)
        start_ms, number = start_of(day, self._batch.settings.zone) - shift * length_ms, str(rule.number)
        return [f"{day}\t{group}\t{number}\t{(ms - start_ms) // length_ms}" for group, ms, _, _ in seen]

    def slots(self, keys: Collection[str]) -> dict[str, Slot]:
        self._rows = self._table.load(keys)
        return {key: Slot(*row) for key, row in self._rows.items()}

    def store_slots(self, slots: Mapping[str, Slot]) -> None:
        rows = {key: [s.first_ms, s.first_order, s.unmarked, s.last_ms] for key, s in slots.items()}
        self._table.update_frozen({key: row for key, row in rows.items() if row != self._rows.get(key)})

    def counts(self, keys: Collection[str]) -> dict[str, int]:
        """Each window's count so far. Call it before `hold` or `release`, and `store_counts` after them."""
        self._rows = self._table.load(keys)
        return dict.fromkeys(keys, 0) | {key: count for key, (count, _, _) in self._rows.items()}

    def add_values(self, by_window: Mapping[str, list[Sighting]]) -> Counter[str]:
        """Note the clicks' values of `distinct`. Gives how many are new to each window."""
        window_of = {f"{key}\t={value}": key for key, seen in by_window.items() for _, _, _, value in seen}
        new = window_of.keys() - self._table.load(window_of)
        self._table.update(dict.fromkeys(new, True))
        return Counter(map(window_of.__getitem__, new))

    def hold(self, key: str, count: int, seen: Sequence[Sighting]) -> None:
        """Keep unmarked clicks, in case their window passes the limit later."""
        _, held, pages = self._rows.get(key) or (0, list[str](), 0)
        for _, _, reference, _ in seen:
            held.append(reference)
            if len(held) == _PAGE_CLICKS:
                self._changed[f"{key}\t{pages}"] = held
                held, pages = [], pages + 1
        self._changed[key] = [count, held, pages]

    def release(self, key: str, count: int, seen: Sequence[Sighting]) -> list[str]:
        """Gives these clicks and the newest that were held. `released_marks` gives the rest."""
        _, held, pages = self._rows.get(key) or (0, [], 0)
        self._changed[key] = [count, [], 0]
        if pages:
            _set_released(self._batch, join_key(self._batch.stage, key), [pages, self._cause])
        return [*held, *(reference for _, _, reference, _ in seen)]

    def store_counts(self) -> None:
        self._table.update_frozen(self._changed)

    def keep_earliest(self, room: int, by_window: Mapping[str, list[Sighting]]) -> list[str]:
        """Add the clicks to their windows, and give those that are then not among the earliest `room`.

        Each kept click is a row, and the latest has the least key. A window's row is [the clicks kept, the
        key of the last that had to go], from where a scan need not step over deleted rows.
        """
        rows, changes, dropped = self._table.load(by_window), dict[str, Any](), []
        for key, seen in by_window.items():
            count, after = rows.get(key, (0, ""))
            new = {f"{key}\t{backwards(order)}": ref for _, _, ref, order in seen}
            surplus = max(0, count + len(new) - room)
            changes[key] = [count + len(new) - surplus, after]
            kept = dict(islice(self._table.scan(key, after=after), surplus)) if count and surplus else {}
            for latest in sorted([*new, *kept])[:surplus]:
                dropped.append(new.pop(latest, None) or kept[latest])
                changes[key][1] = max(after, latest)
                if latest in kept:
                    changes[latest] = None
            changes |= new
        # These are written last, because a scan that follows many writes has to sort them.
        self._table.update(changes)
        return dropped


def released_marks(batch: Batch) -> Iterator[Marks]:
    """A page's worth of the clicks that were held in windows which have since passed their limit."""
    budget = batch.page_rows
    for key, (pages, cause) in list(islice(_released(batch).items(), budget)):
        window = key.partition("\t")[2]
        day, _, _, rule, _ = split_key(window)
        left = max(0, pages - max(1, budget // _PAGE_CLICKS))
        held = batch.rows(RULE_WINDOWS).load([f"{window}\t{page}" for page in range(left, pages)])
        batch.rows(RULE_WINDOWS).update(dict.fromkeys(held))
        _set_released(batch, key, [left, cause] if left else None)
        yield Marks(day, int(rule), cause, [reference for page in held.values() for reference in page])
        if (budget := budget - len(held) * _PAGE_CLICKS) <= 0:
            break
    if _released(batch):
        batch.wake_at(batch.now_ms)


def is_released(batch: Batch, day: str) -> bool:
    """Whether this agent has marked every held click of the day that it should."""
    return all(split_key(key)[1] != day for key in _released(batch))


def _released(batch: Batch) -> dict[str, list[int]]:
    """This agent's rows of `released_windows`. They are kept in memory, as most rounds need to know."""
    return batch.remember("released", lambda: dict(batch.rows(RELEASED_WINDOWS).scan(batch.stage)))


def _set_released(batch: Batch, key: str, row: list[int] | None) -> None:
    _released(batch).pop(key, None)
    if row:
        _released(batch)[key] = row
    batch.rows(RELEASED_WINDOWS).put(key, row)
