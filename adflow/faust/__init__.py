"""The Faust app, its tables and its worker process."""
