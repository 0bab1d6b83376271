"""Measures adflow and its peers. docs/reference/performance.md has the method and the figures."""
