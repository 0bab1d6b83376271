"""Runs workers and servers as child processes, and starts them again when they stop."""
