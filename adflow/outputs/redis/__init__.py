"""The Redis output."""
