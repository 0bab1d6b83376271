"""An index in memory from hashes to the blocks that may hold them. It takes 8 bytes for each entry."""

from __future__ import annotations

from adflow.lazy import np


class HashIndex:
    """An entry is a hash with its block's number in the last bits, so a hit must be checked in the block.

    The entries lie in a few sorted arrays, each of which is over twice as long as the next.
    """

    def __init__(self, number_bits: int) -> None:
        self._mask = (1 << number_bits) - 1
        self._levels: list[np.ndarray] = []

    def add(self, hashes: np.ndarray, block_numbers: np.ndarray) -> None:
        if not len(hashes):
            return
        level = np.sort(hashes & ~self._mask | block_numbers)
        while self._levels and len(self._levels[-1]) <= 2 * len(level):
            level = np.concatenate([self._levels.pop(), level])
            level.sort(kind="stable")  # This kind merges two sorted runs in one pass.
        self._levels.append(level)

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, set[int]]:
        """Those of the hashes that are in the index, and their blocks. Sorted hashes are found faster."""
        starts, found, numbers = hashes & ~self._mask, [hashes[:0]], set[int]()
        for level in self._levels:
            places = level.searchsorted(starts)
            is_hit = level.take(places, mode="clip") & ~self._mask == starts
            found.append(hashes[is_hit])
            # Several entries may share a hash, and they are neighbours.
            places, ends = places[is_hit], level.searchsorted(starts[is_hit] | self._mask, "right")
            while len(places):
                numbers.update(np.unique(level[places] & self._mask).tolist())
                places, ends = places[places + 1 < ends] + 1, ends[places + 1 < ends]
        return np.concatenate(found), numbers
