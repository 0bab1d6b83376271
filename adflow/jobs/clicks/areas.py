"""Which area a province belongs to."""

from collections import defaultdict
from collections.abc import Mapping


class Areas:
    """A province with no entry is an area of its own name."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.entries = dict(entries)
        self._members = defaultdict(list)
        for province, area in sorted(entries.items()):
            self._members[area].append(province)

    def area_of(self, province: str) -> str:
        return self.entries.get(province, province)

    def provinces_of(self, area: str) -> list[str]:
        return self._members.get(area, []) + ([] if area in self.entries else [area])
