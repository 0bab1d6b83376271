"""What every job is built from: tables, batches, the calendar, and a driver that needs no server."""
