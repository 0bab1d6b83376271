"""Turns the results into the tables of docs/reference/performance.md."""
