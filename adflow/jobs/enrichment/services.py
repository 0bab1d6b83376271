"""What a worker runs for the enrichment job beside its agents."""

from adflow.jobs.enrichment.resources.watch import watchers

SERVICES = watchers
