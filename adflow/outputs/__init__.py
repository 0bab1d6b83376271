"""Keeps Redis and MySQL equal to the result tables. `registry.py` lists the outputs, one a folder."""
