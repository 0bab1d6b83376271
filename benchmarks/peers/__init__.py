"""The click job on other stream processors: `jvm` and `python` hold the jobs, and the rest runs them."""
