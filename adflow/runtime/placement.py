"""Decides which worker owns each shard, and which workers keep a copy of it. It has no clock and no I/O.

No decision here can make a number wrong, because every owner fences and then restores whatever its folder
lacks. The decisions only keep that restore short.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field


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
