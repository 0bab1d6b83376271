"""The functions that the click job's answers run on shards."""

from adflow.jobs.clicks.ledger import ledger_part

PROBES = (ledger_part,)
