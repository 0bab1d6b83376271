"""The four jobs. `registry.py` says what a job's folder declares."""
