"""Counts each ad's clicks by reason and by publisher, and each rule's marks by user, IP and publisher."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from adflow.engine.batch import Batch
from adflow.engine.state.rows import Rows
from adflow.engine.state.shard import Shard
from adflow.jobs.clicks.bills.ads import Ads
from adflow.jobs.clicks.bills.pricing import Reasons, add_to_ads
from adflow.jobs.clicks.channels import Tally
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.tables import AD_PUBLISHERS, PUBLISHER_DAYS, RULE_TOPS
from adflow.jobs.clicks.verdict import BLACKLISTED, VALID


def add_tallies(shard: Shard, ads: Ads, day: str, tallies: Sequence[Tally]) -> None:
    by_ad: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
    by_publisher: Counter[tuple[str, str]] = Counter()
    for ad, publisher, reason, clicks, priced, micros in tallies:
        total = by_ad[ad, reason]
        total[0] += clicks
        total[1] += priced
        total[2] += int(micros)
        by_publisher[publisher, reason] += clicks
    added: defaultdict[str, Reasons] = defaultdict(dict)
    for (ad, reason), total in by_ad.items():
        added[ad][reason] = total
    add_to_ads(shard, ads, day, added)
    by_both = [(f"{day}\t{ad}\t{publisher}", reason, n) for ad, publisher, reason, n, _, _ in tallies]
    _add_by_reason(shard.rows(AD_PUBLISHERS), by_both)
    sums = [(f"{day}\t{publisher}", reason, n) for (publisher, reason), n in by_publisher.items()]
    _add_by_reason(shard.rows(PUBLISHER_DAYS), sums)


def _add_by_reason(table: Rows, sums: Sequence[tuple[str, str, int]]) -> None:
    rows = table.load({key for key, _, _ in sums})
    for key, reason, clicks in sums:
        reasons = rows.setdefault(key, {})
        if total := reasons.pop(reason, 0) + clicks:
            reasons[reason] = total
    table.update(rows)


def tallies_of_format_1(ad: str, gross: int, invalid: int) -> list[Tally]:
    """Format 1 knew no publisher and no cost, and one reason."""
    return [
        (ad, UNKNOWN, VALID.reason, gross - invalid, 0, "0"),
        (ad, UNKNOWN, BLACKLISTED.reason, invalid, 0, "0"),
    ]


def add_marked(batch: Batch, day: str, marked: Sequence[tuple[str, str, str, int]]) -> None:
    sums: Counter[str] = Counter()
    for value, rule, field, clicks in marked:
        sums[f"{day}\t{rule}\t{field}\t{value}"] += clicks
    old = batch.rows(RULE_TOPS).load(sums)
    batch.rows(RULE_TOPS).update({key: old.get(key, 0) + clicks or None for key, clicks in sums.items()})
