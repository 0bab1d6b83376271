"""The former names of what is now in `filters`."""

from adflow.jobs.clicks.queries.filters import areas_of

__all__ = ["areas_of"]
