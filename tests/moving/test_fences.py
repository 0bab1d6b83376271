"""Redpanda's unserved offset before each transaction is no sign of compaction, and any other gap still is.

The logs are laid out as Redpanda's source describes. No Redpanda runs here.
"""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from adflow.admin.moving import capture
from adflow.admin.moving.capture import Cut


@pytest.mark.parametrize(
    ("cluster", "log", "is_whole"),
    [
        # B begins a batch, r is a further record of it, M is a marker, and _ is not served.
        ("redpanda.1", "_BrrM_BBrM", True),
        ("redpanda.1", "BrM_BM", True),
        ("redpanda.1", "_BrM__BM", False),
        ("redpanda.1", "_B_rM", False),
        ("redpanda.1", "_BM__M", False),
        ("redpanda.1", "_B_BM", False),
        ("kafka", "BrrMBM", True),
        ("kafka", "_BrM", False),
    ],
)
async def test_only_redpandas_fences_may_be_missing(monkeypatch, cluster, log, is_whole):
    start, headers = 100, capture._Headers()
    for offset, kind in enumerate(log, start):
        if kind in "BM":
            headers.note(
                "log", SimpleNamespace(base_offset=offset, is_control_batch=kind == "M", producer_id=1)
            )

    @asynccontextmanager
    async def watching(app):
        yield None, headers

    async def read_logs(*arguments):
        return log.count("B") + log.count("r")

    async def describe_cluster():
        return {"cluster_id": cluster}

    monkeypatch.setattr(capture, "_watching", watching)
    monkeypatch.setattr(capture, "_read_logs", read_logs)
    app = SimpleNamespace(admin=SimpleNamespace(describe_cluster=describe_cluster))
    cut = Cut(0, {"log": start + len(log)}, {})
    assert await capture._read_to_cut(app, None, {"log": start}, cut) == is_whole
