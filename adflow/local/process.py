"""Deprecated: use adflow.supervisor.process."""

from adflow.supervisor.process import HOST, MissingProgramError, Server, find_program, is_free

__all__ = ["HOST", "MissingProgramError", "Server", "find_program", "is_free"]
