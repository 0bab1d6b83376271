"""What a worker serves on its port: the API, the dashboard, the health probes and the metrics."""
