"""What `verify`, `resync` and `reset` do. They talk to the servers themselves, and ask no worker."""
