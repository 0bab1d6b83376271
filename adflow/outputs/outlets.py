"""Deprecated: use adflow.outputs.registry."""

from adflow.outputs.registry import sink_services

__all__ = ["sink_services"]
