"""The metrics of invalid clicks and resends, on the demo's traffic."""

from collections import Counter

from adflow.jobs.clicks.rules.file import parse_rules, starting_rules
from adflow.jobs.clicks.rules.rulebook import apply_messages
from adflow.local.click_traffic import CLICK_FIELDS, ClickTraffic
from adflow.web.metrics import _shard_samples
from tests.jobs.clicks.world import NOON


def test_invalid_clicks_by_reason_follow_the_rules_in_force(make_world):
    world, start_s = make_world(click_fields=CLICK_FIELDS), NOON // 1000 - 180
    driver, traffic = world.driver, ClickTraffic(0, start_s + 100, 100)
    clicks = [click for time_s in range(start_s, start_s + 180) for _, click in traffic.second(time_s)]
    world.feed_values([click.line() for click in clicks])
    for click in clicks:
        further = dict(list(click._asdict().items())[5:])
        world.recount.click(click.time, click.province, click.city, str(click.user), str(click.ad), further)

    def total(metric):
        """By the metric's last label."""
        sums = Counter()
        for shard in driver.shards:
            for name, value, *labels in _shard_samples(driver.topology, driver.view(shard)):
                sums[labels[-1]] += value * (name == metric)
        return {label: value for label, value in sums.items() if value}

    all_enforced = starting_rules().replace('"shadow"', '"enforce"')
    for text, reasons in [(starting_rules(), 4), (all_enforced, 7), ("", 1)]:
        for message in apply_messages(parse_rules(text, None), f"id{reasons}", "a test", NOON, None):
            driver.send(*message)
        driver.settle()
        expected = Counter(reason for _, _, reason in world.recount.apply(text).marks() if reason)
        assert total("adflow_invalid_clicks_by_reason") == expected
        assert len(expected) == reasons
    assert total("adflow_records_duplicate_total") == {"clicks": 120}
