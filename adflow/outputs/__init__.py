"""Keeps Redis and MySQL equal to the result tables, and checks and repairs them."""
