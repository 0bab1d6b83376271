"""Polars and NumPy, imported when they are first used, so that a command that only asks a worker is quick.

A module that takes them from here needs `from __future__ import annotations`, and uses neither on import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["np", "pl"]


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    import numpy as np
    import polars as pl
else:
    np, pl = _Module("numpy"), _Module("polars")
