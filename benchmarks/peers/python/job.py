"""What the benchmark tells a job, and the parts of the rules that the three jobs share.

These files run in each peer's own virtual environment, and can import nothing else of this repository.
"""

import os
from collections.abc import Sequence
from typing import Any

KAFKA, INPUT, ID, FOLDER = (os.environ[f"PEER_{name}"] for name in ("KAFKA", "INPUT", "ID", "FOLDER"))
THRESHOLD = int(os.environ["PEER_THRESHOLD"])
COMMIT_S = int(os.environ["PEER_PACE"]) / 1000

# [ad, valid clicks], best first.
Podium = Sequence[Sequence[Any]]


def parse(line: bytes) -> tuple[str, tuple[int, int, str, str, str]]:
    """The user, and the day, minute, province, city and ad. A day and a minute count from the epoch."""
    time_ms, province, city, user, ad = line.decode().split(",")
    minute = int(time_ms) // 60_000
    return user, (minute // 1440, minute, province, city, ad)


def climb(podium: Podium, ad: str, clicks: int) -> Podium:
    """The same object if nothing changes. No click is taken back, so only this ad can have moved."""
    if len(podium) == 3 and podium[2][1] >= clicks:
        return podium
    return sorted((dict(podium) | {ad: clicks}).items(), key=lambda step: step[1], reverse=True)[:3]
