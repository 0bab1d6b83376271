"""Kafka, Redis, MariaDB and workers as child processes on this machine, with no Docker."""
