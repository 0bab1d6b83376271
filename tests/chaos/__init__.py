"""The fault harness: `python -m tests.chaos --help`."""
