"""Which area a province belongs to."""

from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256
from weakref import WeakValueDictionary

import orjson

from adflow.engine.state.shard import View
from adflow.errors import UnavailableError
from adflow.jobs.clicks.tables import JUDGED_BY

# A map may be too large for a row, so the tables hold its digest, and queries find the map here.
_by_digest: WeakValueDictionary[str, "Areas"] = WeakValueDictionary()


class Areas:
    """A province with no entry is an area of its own name."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.entries = dict(entries)
        self.digest = sha256(orjson.dumps(self.entries, option=orjson.OPT_SORT_KEYS)).hexdigest()
        self._members = defaultdict(list)
        for province, area in sorted(entries.items()):
            self._members[area].append(province)
        # The map that was registered first is kept alive for as long as any equal one is in use.
        self._registered = _by_digest.setdefault(self.digest, self)

    def area_of(self, province: str) -> str:
        return self.entries.get(province, province)

    def provinces_of(self, area: str) -> list[str]:
        return self._members.get(area, []) + ([] if area in self.entries else [area])


def areas_of(view: View) -> Areas:
    """The map that the open days are ranked by."""
    digest = view.rows(JUDGED_BY).get("count", {}).get("areas_digest")
    if areas := _by_digest.get(digest):
        return areas
    raise UnavailableError("the worker is taking up its map of areas; ask again soon")
