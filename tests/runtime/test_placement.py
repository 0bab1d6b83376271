"""Who owns each shard and who keeps a copy, over seeded groups of workers."""

from collections import Counter
from random import Random

from adflow.runtime.plan import WARM_OFFSETS, Candidate, Held, Member, make_plan, place

WARM, COLD = 100, 10_000


def random_group(random):
    shards, names = random.randint(1, 9), "abcde"[: random.randint(1, 5)]
    owners = [random.choice(names + "?") for _ in range(shards)]
    lags = (0, 7, WARM, WARM + 1, 3 * WARM, COLD, COLD, COLD)
    return shards, {
        name: Candidate(random.choices(lags, k=shards), [s for s in range(shards) if owners[s] == name])
        for name in names
    }


def caught_up(workers, placement, shards):
    """The group once every owner has restored and every copy is level."""
    result = {}
    for name, worker in workers.items():
        owned = [shard for shard, owner in placement.owners.items() if owner == name]
        copies = [shard for shard, holders in placement.copies.items() if name in holders]
        lags = [0 if shard in owned + copies else worker.lags[shard] for shard in range(shards)]
        result[name] = Candidate(lags, owned, copies)
    return result


def test_a_shard_goes_only_to_a_folder_that_is_about_the_furthest_along_or_else_waits():
    for seed in range(1000):
        random = Random(seed)
        shards, workers = random_group(random)
        standbys, awaited = random.randint(0, 2), random.sample(range(shards), random.randint(0, 1))
        placement = place(workers, shards, warm=WARM, standbys=standbys, awaited=awaited)
        for shard in range(shards):
            least = min(worker.lags[shard] for worker in workers.values())
            owner, heir = placement.owners.get(shard), placement.heirs.get(shard)
            holders = placement.copies[shard]
            assert (owner is None) == (shard in awaited and least > WARM), seed
            assert owner is None or workers[owner].lags[shard] <= least + WARM, seed
            assert owner not in holders, seed
            assert heir is None or heir in holders, seed
            assert min(standbys, len(workers) - 1) <= len(set(holders)) == len(holders), seed
            assert len(set(holders) - {heir}) <= standbys, seed


def test_warm_ups_end_in_even_shares_that_stay_put():
    for seed in range(1000):
        random = Random(seed)
        (shards, workers), standbys = random_group(random), random.randint(0, 1)
        for _ in range(3):
            placement = place(workers, shards, warm=WARM, standbys=standbys)
            workers = caught_up(workers, placement, shards)
        load = Counter(placement.owners.values())
        assert max(load.values()) - min(load[name] for name in workers) <= 1, seed
        assert not placement.heirs, seed
        assert place(workers, shards, warm=WARM, standbys=standbys) == placement, seed


END = 10 * WARM_OFFSETS


def member(url, shards=(), plan=None, **fields):
    held = {shard: Held(offset=END) for shard in shards}
    values = {"url": url, "settings": {}, "started": 1, "key": "", "restart_wait": 30, "held": held}
    return Member(**values | ({"plan": plan, "last_id": url} if plan else {}) | fields)


def test_shards_wait_for_their_worker_until_it_is_back_or_the_time_is_up():
    def plan_at(now_s, *members):
        return make_plan({each.url: each for each in members}, [END] * 4, now_s)

    both = plan_at(1, member("a", [1, 2]), member("b", [0, 3]))
    assert (both.shards_of("b"), both.heirs) == ([0, 3], {})
    alone = plan_at(10, member("a", [1, 2], both))
    assert (alone.shards_of("a"), alone.copies_of("a")) == ([1, 2], [])
    assert "partition(s) 0, 3, which wait up to 30 s for the worker b" in alone.why_waiting()
    survivor = member("a", [1, 2], alone)
    assert plan_at(39, survivor).waits == {0: ("b", 40), 3: ("b", 40)}
    assert plan_at(40, survivor).shards_of("a") == [0, 1, 2, 3]
    for folder in ([0, 3], []):
        assert plan_at(20, survivor, member("b", folder)).owners == both.owners

    changed = plan_at(20, survivor, member("b", [0, 3], settings={"top": "5"}, started=2))
    assert (changed.shards_of("a"), changed.copies_of("b")) == ([0, 1, 2, 3], [0, 3])

    for held, is_warm in (
        (Held(offset=END - 9), True),
        (Held(offset=END - 9, expired=True), False),
        (Held(offset=END // 2), False),
        (Held(offset=END // 2, level=True), True),
    ):
        assert (0 in plan_at(10, member("a", plan=both, held={0: held})).owners) == is_warm
