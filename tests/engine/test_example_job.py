"""The job that the manual shows."""

import random
import re
from collections import Counter

from adflow.engine.driver import Driver
from adflow.engine.topology import Topology
from adflow.formats.records import Layout
from adflow.settings import Settings
from tests.docs.pages import ROOT

DAY_MS = 86_400_000
NOW_MS = 1_597_600_000_000


async def test_it_counts_and_expires():
    example = {}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/internals/adding-a-job.md").read_text(), re.DOTALL)[
            1
        ],
        example,
    )
    settings = Settings(_env_file=None, partitions=3)
    ads = random.Random(1).choices("abcdefg", k=500)
    lines = [f"2020-08-15 09:00,{ad}".encode() for ad in ads]
    with Driver(Topology(settings, [example["JOB"]]), NOW_MS) as driver:
        for partition, part in enumerate((lines[:1], lines[1:200], lines[200:])):
            layout = Layout(example["INSTALL"], settings)
            driver.feed("route_installs", layout.parse("installs", partition, range(len(part)), part, NOW_MS))
        driver.settle()
        parts = await driver.gather(example["installs_of"], "2020-08-15")
        assert sorted(item for part in parts for item in part.items()) == sorted(Counter(ads).items())
        driver.advance(91 * DAY_MS)
        assert await driver.gather(example["installs_of"], "2020-08-15") == [{}, {}, {}]
