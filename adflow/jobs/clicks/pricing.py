"""The ads in force on a shard, and pricing the open days again when another version comes.

A day's sums hold each ad's clicks beside its terms. So pricing again only replaces terms, and reads no click.
`rules/rulebook.py` numbers the versions, and `services.py` sends those that come from ADFLOW_ADS.
"""

from collections.abc import Mapping
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import open_days
from adflow.engine.repartition import total
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.errors import UnavailableError
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.ads import NO_ADS, Ads
from adflow.jobs.clicks.bills import Repriced, Tally, add_to_ads, as_money
from adflow.jobs.clicks.click import MICROS
from adflow.jobs.clicks.rules.model import from_stored, to_stored
from adflow.jobs.clicks.rules.rulebook import ADS, Filing, version_key
from adflow.jobs.clicks.tables import AD_DAYS, AD_VERSIONS, ADS_IN_FORCE, JUDGED_BY, MOVED_BY_ADS

_PASS_KEY = "ads"
_WATCHED_KEY = "watched"

# A file can be large, so the shards and the queries of one worker share it. The key is its digest.
_unpacked: WeakValueDictionary[str, Ads] = WeakValueDictionary()


def file_ads(ads: Ads) -> Filing:
    return Filing(ADS, to_stored(ads.pack()), {"text": ads.text}, {"digest": ads.digest, "ads": len(ads)})


def apply_given_ads(batch: Batch, ads: Ads) -> None:
    """The driver has no watcher of ADFLOW_ADS. So its job is given the ads, and applies them as it starts."""
    has_applied = batch.remember("given ads", list[bool])
    if batch.shard.index == 0 and not has_applied:
        has_applied.append(True)
        look = {"file": None, "host": "", "stamp": "", "content": ads.digest}
        id_ = f"{ads.digest} after {ads_version(batch)}"
        for message in file_ads(ads).messages(id_, "The job's file", batch.now_ms, None, look=look):
            batch.send(*message)


def ads_version(view: View) -> int:
    return ADS.number(view)


def ads_of(view: View) -> Ads:
    """The ads in force on this shard. Only the first call for a version costs much."""
    if not (number := ads_version(view)):
        return NO_ADS
    digest = view.rows(AD_VERSIONS).get(version_key(number))["digest"]
    if (ads := _unpacked.get(digest)) is None:
        packed = ADS.packed(view, number)
        if ads_version(view) != number:
            raise UnavailableError("The ads changed while they were read; try again")
        ads = _unpacked[digest] = Ads(from_stored(packed))
    # This keeps the file in `_unpacked` for as long as a shard has it in force.
    view.shard.memory["count", "ads"] = ads
    return ads


def follow_ads(batch: Batch) -> None:
    """Take any new version, and price the open days by it, a page in each batch."""
    for watched in batch.received(channels.ADS_WATCHED).get("", ()):
        batch.rows(ADS_IN_FORCE).put(_WATCHED_KEY, watched)
    old = ads_of(batch)
    if ADS.take_versions(batch) and batch.shard.index == 0:
        _add_to_moved(batch, ads_of(batch).changes_since(old))
    if is_priced(batch):
        return
    state, ads = batch.rows(JUDGED_BY).get(_PASS_KEY, {}), ads_of(batch)
    after = state["after"] if state.get("version") == ads_version(batch) else ""
    rows = (row for day in open_days(batch) for row in batch.rows(AD_DAYS).scan(day, after=after))
    page = list(islice(rows, batch.page_rows))
    # Adding no clicks to an ad's day is enough to put it under the new terms.
    changed: dict[str, list[Tally]] = {}
    for key, (_, terms) in page:
        day, ad = split_key(key)
        if terms != ads.terms_of(ad, day):
            changed.setdefault(day, []).append((ad, "", "", 0, 0, 0))
    for day, of_day in changed.items():
        note_repriced(batch, add_to_ads(batch, ads, day, of_day))
    is_done = len(page) < batch.page_rows
    state = {"version": ads_version(batch), "after": None if is_done else page[-1][0]}
    batch.rows(JUDGED_BY).put(_PASS_KEY, state)
    batch.wake_at(batch.now_ms)


def is_priced(view: View) -> bool:
    """Whether the open days follow this shard's version. Under version 0 they keep their terms."""
    number = ads_version(view)
    return not number or view.rows(JUDGED_BY).get(_PASS_KEY) == {"version": number, "after": None}


# What a version has moved.


def note_repriced(view: View, repriced: Repriced) -> None:
    # Millionths may not fit into JSON's numbers, so the whole units are summed apart.
    units, micros = divmod(repriced.micros, MICROS)
    if repriced.clicks:
        _add_to_moved(view, {"clicks": repriced.clicks, "units": units, "micros": micros})


def _add_to_moved(view: View, figures: Mapping[str, int]) -> None:
    table, key = view.rows(MOVED_BY_ADS), version_key(ads_version(view))
    table.put(key, total([table.get(key, {}), figures]))


def moved_by_ads(view: View, number: int) -> dict[str, Any]:
    """This shard's share of the `clicks` and `amount` that a version moved, and of the ads that differ."""
    row = view.rows(MOVED_BY_ADS).get(version_key(number), {})
    figures = {name: row.get(name, 0) for name in ("added", "changed", "removed", "clicks")}
    return figures | {"amount": as_money(row.get("units", 0) * MICROS + row.get("micros", 0))}


# Closing a day. A look is one check by a worker that what its ADFLOW_ADS holds has been applied.


def last_watched(view: View) -> dict[str, Any]:
    """The `content` that ADFLOW_ADS last had, and the newest `looks` at it as [host, stamp, id]."""
    watched: dict[str, Any] = view.rows(ADS_IN_FORCE).get(_WATCHED_KEY, {"content": None, "looks": []})
    return watched


def _is_watched(batch: Batch) -> bool:
    # Only a worker's shards have a clock, and only a worker watches the file.
    return batch.shard.has_clock and batch.settings.ads is not None


def take_looks(batch: Batch) -> None:
    batch.remember("looked", set[str]).update(batch.received(channels.ADS_LOOKED).get("", ()))


def has_looked(batch: Batch, day: str) -> bool:
    """Whether this worker has found its ADFLOW_ADS in force since the day became due to close."""
    return not _is_watched(batch) or day in batch.remember("looked", set[str])


def may_close(batch: Batch, day: str) -> bool:
    """A day that an upgrade finds half closed has had no look, so it waits here for the first version."""
    return is_priced(batch) and bool(ads_version(batch) or not _is_watched(batch))
