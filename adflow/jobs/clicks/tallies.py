"""Counts each ad's clicks by reason and by publisher, and each rule's marks by user, IP and publisher."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from adflow.engine.batch import Batch
from adflow.engine.state.shard import Shard
from adflow.jobs.clicks.channels import Tally
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.tables import AD_DAYS, PUBLISHER_ADS, RULE_TOPS
from adflow.jobs.clicks.verdict import BLACKLISTED, VALID


def add_tallies(shard: Shard, day: str, tallies: Sequence[Tally]) -> None:
    keys = [f"{day}\t{publisher}\t{ad}" for ad, publisher, _, _, _, _ in tallies]
    publishers = shard.rows(PUBLISHER_ADS).load(dict.fromkeys(keys))
    by_ad: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
    for key, (ad, _, reason, clicks, priced, micros) in zip(keys, tallies, strict=True):
        reasons = publishers.setdefault(key, {})
        if count := reasons.pop(reason, 0) + clicks:
            reasons[reason] = count
        total = by_ad[ad, reason]
        total[0] += clicks
        total[1] += priced
        total[2] += int(micros)
    shard.rows(PUBLISHER_ADS).update(publishers)
    ads = shard.rows(AD_DAYS).load({f"{day}\t{ad}" for ad, _ in by_ad})
    for (ad, reason), (clicks, priced, cost) in by_ad.items():
        reasons = ads.setdefault(f"{day}\t{ad}", {})
        old_clicks, old_priced, old_cost = reasons.pop(reason, (0, 0, "0"))
        if (row := [old_clicks + clicks, old_priced + priced, str(int(old_cost) + cost)]) != [0, 0, "0"]:
            reasons[reason] = row
    shard.rows(AD_DAYS).update(ads)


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
