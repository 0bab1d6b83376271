"""The HTTP views on a worker's port: the API, the dashboard, the probes and the metrics."""
