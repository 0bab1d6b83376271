"""What each worker tells the group's leader, and the plan that the leader makes of it for all.

No decision here can make a number wrong, because every owner fences and then restores whatever its folder
lacks. The decisions only keep that restore short.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel

# A restore reads this many offsets in about a second. Each shard has an equal part of them.
WARM_OFFSETS = 400_000
# A store that is up to date stops short of the last marker in each of its two logs.
_MARKERS = 2


@dataclass(frozen=True)
class Candidate:
    # By shard: how many offsets of the logs its folder lacks.
    lags: Sequence[int]
    # What the last assignment gave it.
    owned: Collection[int] = ()
    copies: Collection[int] = ()


@dataclass
class Placement:
    # A shard that waits for its worker has no entry.
    owners: dict[int, str]
    # By shard: the worker that is to have it as soon as its copy has caught up.
    heirs: dict[int, str] = field(default_factory=dict)
    # By shard: the workers that follow its logs, among them its heir.
    copies: dict[int, list[str]] = field(default_factory=dict)


def place(
    workers: Mapping[str, Candidate], shards: int, *, warm: int, standbys: int, awaited: Collection[int] = ()
) -> Placement:
    """A folder that lacks at most `warm` offsets of a shard is warm. `awaited` shards go to no other."""
    least = [min(worker.lags[shard] for worker in workers.values()) for shard in range(shards)]
    # By worker and shard: 0 for the folders that are about as far along as any, and more for the others.
    ranks = {
        name: [(lag - best) // (warm + 1) for lag, best in zip(worker.lags, least, strict=True)]
        for name, worker in sorted(workers.items())
    }
    ready = [shard for shard in range(shards) if shard not in awaited or least[shard] <= warm]
    placement = Placement(_furthest(workers, ranks, ready))
    # The worker that is awaited will take its share again, so nothing is evened out before then.
    if len(ready) == shards:
        for shard, name in _balanced(workers, placement.owners).items():
            (placement.heirs if ranks[name][shard] else placement.owners)[shard] = name
    _add_copies(placement, workers, ranks, shards, standbys)
    return placement


def _furthest(
    workers: Mapping[str, Candidate], ranks: Mapping[str, Sequence[int]], shards: Sequence[int]
) -> dict[int, str]:
    """Each shard stays with its owner, unless another folder is much further along."""
    owners = {s: name for name in ranks for s in shards if s in workers[name].owned and not ranks[name][s]}
    load = Counter(owners.values())
    for shard in shards:
        if shard not in owners:
            *_, owners[shard] = min((workers[name].lags[shard], load[name], name) for name in workers)
            load[owners[shard]] += 1
    return owners


def _balanced(workers: Mapping[str, Candidate], owners: Mapping[int, str]) -> dict[int, str]:
    """Even out the counts, by the moves that leave the least to read."""
    targets, load = dict(owners), Counter(owners.values())
    while moves := [
        (worker.lags[shard], load[name] - load[giver], -shard, name)
        for name, worker in workers.items()
        for shard, giver in targets.items()
        if load[giver] > load[name] + 1
    ]:
        *_, negated, name = min(moves)
        load[targets[-negated]] -= 1
        load[name] += 1
        targets[-negated] = name
    return targets


def _add_copies(
    placement: Placement,
    workers: Mapping[str, Candidate],
    ranks: Mapping[str, Sequence[int]],
    shards: int,
    standbys: int,
) -> None:
    load: Counter[str] = Counter()
    for shard in range(shards):
        owner, heir = placement.owners.get(shard), placement.heirs.get(shard)
        others = sorted(
            (ranks[name][shard], name != heir, shard not in worker.copies, load[name], name)
            for name, worker in workers.items()
            if name != owner
        )
        chosen = [name for *_, name in others[:standbys]]
        if chosen and owner is None:
            placement.heirs[shard] = chosen[0]
        elif heir and heir not in chosen:
            chosen.append(heir)
        placement.copies[shard] = chosen
        load.update(chosen)


class Plan(BaseModel):
    """Workers are named by their member ids. Times are by the leader's clock."""

    made_s: float = 0
    urls: dict[str, str] = {}
    owners: dict[int, str] = {}
    heirs: dict[int, str] = {}
    copies: dict[int, list[str]] = {}
    # By shard with no owner: the address of the worker that it waits for, and until when.
    waits: dict[int, tuple[str, float]] = {}
    # A sentence for each worker that stands by because of its settings.
    disagreements: dict[str, str] = {}
    key_hashes: list[str] = []

    def shards_of(self, member_id: str) -> list[int]:
        return sorted(shard for shard, owner in self.owners.items() if owner == member_id)

    def copies_of(self, member_id: str) -> list[int]:
        return sorted(shard for shard, holders in self.copies.items() if member_id in holders)

    def why_waiting(self) -> str:
        """Empty if every shard has an owner."""
        if not self.waits:
            return ""
        urls = " and ".join(sorted({url for url, _ in self.waits.values()}))
        longest_s = max(until_s for _, until_s in self.waits.values()) - self.made_s
        return (
            f"nothing is counted in partition(s) {', '.join(map(str, sorted(self.waits)))}, which wait up "
            f"to {longest_s:.0f} s for the worker {urls} to come back"
        )


class Held(BaseModel):
    """One shard in a worker's folder."""

    # The offsets of both logs, added up.
    offset: int
    # Whether it must be rebuilt if it has missed anything.
    expired: bool = False
    # Whether it is a copy that kept up with its logs until a moment ago.
    level: bool = False


class Member(BaseModel):
    url: str
    settings: dict[str, str]
    started: float
    key: str
    standbys: int = 0
    restart_wait: float = 0
    held: dict[int, Held] = {}
    # The last plan that it was given, and its id in that one.
    plan: Plan = Plan()
    last_id: str = ""
    # Kafka starts no rebalance for a member that joins again with the same message.
    joined: float = 0


def make_plan(members: Mapping[str, Member], ends: Sequence[int], now_s: float) -> Plan:
    """`ends` has, for each shard, the end offsets of both logs added up."""
    in_force = min(members.values(), key=lambda member: member.started).settings
    disagreements = {
        name: f"the worker {member.url} stands by until those with other settings stop: {found}"
        for name, member in members.items()
        if (found := _differences(member.settings, in_force))
    }
    agreeing = {name: member for name, member in members.items() if name not in disagreements}
    last = max((member.plan for member in members.values()), key=lambda plan: plan.made_s)
    waits = _waits(last, members, now_s)
    placement = place(
        {name: _candidate(member, last, ends) for name, member in agreeing.items()},
        len(ends),
        warm=WARM_OFFSETS // len(ends),
        standbys=max(member.standbys for member in members.values()),
        awaited=waits,
    )
    # A worker with other settings keeps its folder warm for the moment when they take hold.
    for shard, holders in placement.copies.items():
        holders += [name for name in disagreements if shard in members[name].held]
    return Plan(
        made_s=now_s,
        urls={name: member.url for name, member in members.items()},
        owners=placement.owners,
        heirs=placement.heirs,
        copies=placement.copies,
        waits={shard: wait for shard, wait in waits.items() if shard not in placement.owners},
        disagreements=disagreements,
        key_hashes=[member.key for member in members.values()],
    )


def _waits(last: Plan, members: Mapping[str, Member], now_s: float) -> dict[int, tuple[str, float]]:
    """The shards whose worker has gone, and may still come back."""
    latest_s = now_s + max(member.restart_wait for member in members.values())
    present = {member.url for member in members.values()}
    waits = {shard: (last.urls[owner], latest_s) for shard, owner in last.owners.items()} | last.waits
    return {
        shard: (url, min(until_s, latest_s))
        for shard, (url, until_s) in waits.items()
        if url not in present and min(until_s, latest_s) > now_s
    }


def _candidate(member: Member, last: Plan, ends: Sequence[int]) -> Candidate:
    lags = [_lag(member.held.get(shard), end) for shard, end in enumerate(ends)]
    return Candidate(lags, last.shards_of(member.last_id), last.copies_of(member.last_id))


def _lag(held: Held | None, end: int) -> int:
    if held is None or (held.expired and held.offset + _MARKERS < end):
        return end
    return 0 if held.level else max(0, end - held.offset)


def _differences(theirs: Mapping[str, str], in_force: Mapping[str, str]) -> str:
    return "; ".join(
        f"ADFLOW_{name.upper()} is {theirs.get(name, 'unset')}, not {in_force.get(name, 'unset')}"
        for name in sorted({*theirs, *in_force})
        if theirs.get(name) != in_force.get(name)
    )
