"""What can be asked of the click job. A subject's answers, routes, queries and local queries share a file."""

from adflow.jobs.clicks.api import adjust, clicks, counts, operators, shared, suspects, trend, what_if, why

# Importing a subject lists its routes and local queries. These import all the others.
__all__ = ["LOCAL_QUERIES", "adjust", "clicks", "counts", "operators", "suspects", "trend", "what_if", "why"]

LOCAL_QUERIES = tuple(shared.LOCAL_QUERIES)
