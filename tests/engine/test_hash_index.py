"""The index names exactly the blocks that have an entry with the same hash, less its last bits."""

import numpy as np
import pytest

from adflow.engine.state.hash_index import HashIndex


@pytest.mark.parametrize("seed", range(5))
def test_the_index_equals_a_dictionary(seed):
    rng, index, blocks = np.random.default_rng(seed), HashIndex(8), {}

    def draw(count):
        return rng.integers(-500, 500, count) << 8 | rng.integers(0, 256, count)

    for _ in range(30):
        hashes, asked = draw(rng.integers(0, 40)), draw(20)
        numbers = rng.integers(0, 256, len(hashes))
        index.add(hashes, numbers)
        for each, number in zip(hashes.tolist(), numbers.tolist(), strict=True):
            blocks.setdefault(each >> 8, set()).add(number)
        known, named = index.find(asked)
        assert set(known.tolist()) == {each for each in asked.tolist() if each >> 8 in blocks}
        assert named == {number for each in asked.tolist() for number in blocks.get(each >> 8, ())}
