"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    # A worker runs despite a warning, but a failure stops it, a job or an output.
    level: Literal["ok", "warning", "failure"]
    subject: str
    # What was found and, unless all is well, what to do.
    text: str
