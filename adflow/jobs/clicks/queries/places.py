"""The former names of what is now in `filters`."""

__all__ = ["areas_of"]
