"""What each kind of rule marks.

match    Every click that the rule sees.
repeat   A click that has an earlier one, with the same `by` values, at most `within` before it.
limit    The clicks of a window in which the same `by` values have more than `over` clicks, or more than
         `over` different values of `distinct`. With void = "excess", only those after the earliest `over`.

Clicks come in any order, so a new click may mark one that came long ago. It never unmarks one. That is why
the marks depend only on the day's set of clicks.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from adflow.jobs.clicks.rules.windows import Counting, Sighting, Slot, Windows


@dataclass
class Found:
    # The references of the clicks that have just been marked.
    marks: list[str] = field(default_factory=list)
    # For each window that has just passed its limit, the click that was the last to enter it.
    passed: list[Sighting] = field(default_factory=list)


def count_clicks(rule: Counting, windows: Windows, seen: Sequence[Sighting]) -> Found:
    """Show new clicks to a `repeat` or a `limit`. A `match` has nothing to count."""
    if rule.kind == "repeat":
        return _repeat(rule, windows, seen)
    by_window: defaultdict[str, list[Sighting]] = defaultdict(list)
    for window, click in zip(windows.keys_of(seen), seen, strict=True):
        by_window[window].append(click)
    return (_limit_excess if rule.void == "excess" else _limit)(rule, windows, by_window)


def _repeat(rule: Counting, windows: Windows, seen: Sequence[Sighting]) -> Found:
    """Time is cut into slots as long as `within`.

    So every click of a slot but the first is a repeat. The first is one if the slot before ends close enough.
    """
    marks: list[str | None] = []
    neighbours = list(zip(*(windows.keys_of(seen, shift) for shift in (-1, 0, 1)), strict=True))
    slots = windows.slots({key for keys in neighbours for key in keys})
    for (before, here, after), (_, time_ms, click, order) in zip(neighbours, seen, strict=True):
        slot = slots.setdefault(here, Slot(time_ms, order, click, time_ms))
        if order < slot.first_order:
            marks.append(slot.unmarked)
            slot.first_ms, slot.first_order, slot.unmarked = time_ms, order, click
        elif order > slot.first_order:
            marks.append(click)
        slot.last_ms = max(slot.last_ms, time_ms)
        for earlier, later in ((slots.get(before), slot), (slot, slots.get(after))):
            if earlier and later and later.first_ms - earlier.last_ms <= rule.length_ms:
                marks.append(later.unmarked)
                later.unmarked = None
    windows.store_slots(slots)
    return Found(list(filter(None, marks)))


def _limit(rule: Counting, windows: Windows, by_window: dict[str, list[Sighting]]) -> Found:
    """A window's clicks wait until its count is over the limit. Then they, and all later ones, are marked."""
    found, counts = Found(), windows.counts(by_window)
    for window, clicks in by_window.items():
        if counts[window] > rule.over:
            found.marks += [click for _, _, click, _ in clicks]
    under = {window: clicks for window, clicks in by_window.items() if counts[window] <= rule.over}
    added = windows.add_values(under) if rule.is_distinct else {w: len(clicks) for w, clicks in under.items()}
    for window, clicks in under.items():
        count = counts[window] + added[window]
        if count > rule.over:
            found.marks += windows.release(window, count, clicks)
            found.passed.append(clicks[-1])
        else:
            windows.hold(window, count, clicks)
    windows.store_counts()
    return found


def _limit_excess(rule: Counting, windows: Windows, by_window: dict[str, list[Sighting]]) -> Found:
    """A window keeps its earliest `over` clicks. A click that it has no room for, new or kept, is marked."""
    return Found(windows.keep_earliest(rule.over, by_window))
