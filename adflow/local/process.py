"""Deprecated: use adflow.supervisor.process."""

from adflow.supervisor.process import MissingProgramError, find_program, is_free

__all__ = ["MissingProgramError", "find_program", "is_free"]
