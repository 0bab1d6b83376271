"""Turns the results into the tables and the chart of docs/reference/performance.md."""
